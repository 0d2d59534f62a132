"""Reading the sections of a checkpoint, on any number of ranks."""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from onward import stand_ins
from onward.checkpoint import codec, frozen_files, shards
from onward.checkpoint.contents import MODEL
from onward.checkpoint.limits import MAX_STATE_BYTES
from onward.checkpoint.manifest import (
    MODEL_FILE,
    check_file,
    read_json,
    read_manifest,
    reading,
    state_file,
)
from onward.checkpoint.migrations import migrate
from onward.checkpoint.stats import TrainingStats
from onward.checkpoint.strides import Allocator
from onward.checkpoint.tensorfile import RefusedFile, is_dense, restore_dtype
from onward.distributed import is_sharded
from onward.torchutil.placements import Box, overlapping

_HOST = torch.device("cpu")


class Checkpoint:
    """A checkpoint folder whose checksums the caller has verified."""

    def __init__(self, path: Path, device: torch.device = _HOST) -> None:
        self.path, self._device = path, device
        self.manifest = read_manifest(path)
        with reading(path):
            self.record = TrainingStats(**self.manifest.record)
        self._skeletons: dict[int, Any] = {}
        self._files: dict[str, Any] = {}

    def sections(self, rank: int = 0) -> dict[str, codec.Node]:
        with reading(self.path):
            return dict(self._skeleton(rank)["sections"])

    def read(self, section: str, *, rank: int = 0, like: Any = None, borrow: bool = False) -> Any:
        """A section as `rank` saved it. Where `like` has a sharded tensor of the same shape, only
        this rank's part is read. Other tensors have the strides that they were saved with. With
        `borrow`, they may be dense views of the mapped file instead: cheaper for a caller that
        copies them anyway."""
        allocator = Allocator()

        def get(node: codec.Node, template: Any) -> torch.Tensor:
            return self._tensor(node, rank, template, None if borrow else allocator)

        with reading(self.path):
            saved = codec.decode(self._skeleton(rank)["sections"][section], get, like)
            return migrate(section, saved, self.manifest.format)

    def model_layout(self, section: str = MODEL) -> dict[str, tuple[str, list[int]] | None]:
        """The dtype and shape of each entry of the model; None for one that is no tensor."""
        with reading(self.path):
            model = self._skeleton(0)["sections"][section]
            entries = model["v"] if "$" in model else model.items()
            return {
                codec.decode(key, lambda *_: None): codec.described(node) for key, node in entries
            }

    def hold_open(self) -> None:
        """For the checkpoint of another job, which may prune it while this one is still reading."""
        with reading(self.path):
            for rank in range(self.manifest.ranks):
                self._skeleton(rank)
            for file in (*self.manifest.files, *self.manifest.frozen):
                if file.endswith(".safetensors") and not stand_ins.is_stand_in(self._find(file)):
                    self._files[file] = self._open(file)

    def frozen_places(self, rank: int) -> dict[str, dict[str, list[str]]] | None:
        """By file and name, the frozen file and the name there of each tensor that `rank` left
        out. None if it was saved without `save_frozen_once`."""
        return self._skeleton(rank).get("frozen_places")  # type: ignore[no-any-return]

    def _skeleton(self, rank: int) -> Any:
        if rank not in self._skeletons:
            self._skeletons[rank] = read_json(self.path / state_file(rank, "json"), MAX_STATE_BYTES)
        return self._skeletons[rank]

    def _mapped(self, rank: int, file: str, name: str, dtype: torch.dtype) -> torch.Tensor:
        file, name = (self.frozen_places(rank) or {}).get(file, {}).get(name, (file, name))
        if file not in self._files:
            self._files[file] = self._open(file)
        return restore_dtype(self._files[file].get_tensor(name), dtype)

    def _find(self, file: str) -> Path:
        if file in self.manifest.frozen:
            return frozen_files.find(self.path, file)
        if file not in self.manifest.files:
            raise ValueError(f"its manifest doesn't list {file}")
        return self.path / file

    def _open(self, file: str) -> Any:
        path, manifest = self._find(file), self.manifest
        if stand_ins.is_stand_in(path):
            check_file(path, (manifest.files | manifest.frozen)[file], manifest.format)
        try:
            return safe_open(path, framework="pt")
        except SafetensorError:
            if self.manifest.format > 1:
                raise
            return RefusedFile(path)

    def _tensor(
        self, node: codec.Node, rank: int, like: Any, allocator: Allocator | None
    ) -> torch.Tensor:
        name, shape, dtype = node["name"], node["shape"], codec.dtype_named(node["dtype"])
        origin, as_like = [0] * len(shape), is_sharded(like) and list(like.shape) == shape
        if in_shards := node.get("in") == "shards":
            parts = self._shards(node, rank, shards.box_of(like) if as_like else Box.whole(shape))
        else:
            file = MODEL_FILE if node.get("in") == "model" else state_file(rank, "safetensors")
            parts = [(origin, self._mapped(rank, file, name, dtype).view(shape))]
        if as_like:
            return shards.sharded_like(like, dtype, parts)
        # Checked before anything is allocated: a claimed size must be backed by bytes on disk.
        if sum(part.numel() for _, part in parts) != math.prod(shape):
            raise ValueError(f"{name} doesn't have the size that is recorded for it")
        if allocator is None and not in_shards:
            return parts[0][1]
        device = self._device if node.get("on_device") else _HOST
        if allocator is not None and not in_shards and self.manifest.format > 1:
            return allocator.restore(parts[0][1], node, device)
        if isinstance(like, torch.Tensor) and is_dense(like) and list(like.shape) == shape:
            # No strides were saved. The best guess for an optimizer's state is its parameter's.
            whole = torch.empty_like(like.detach(), dtype=dtype, device=device)
        else:
            whole = torch.empty(shape, dtype=dtype, device=device)
        shards.fill(whole, origin, parts)
        return whole

    def _shards(
        self, node: codec.Node, rank: int, wanted: Box
    ) -> list[tuple[list[int], torch.Tensor]]:
        """The saved parts that have some of `wanted`, each with its corner. The cuts tell which
        ranks saved them, so that no other's file is opened."""
        name, dtype = node["name"], codec.dtype_named(node["dtype"])
        if "cuts" in node:
            holders = self._skeleton(rank)["holders"][node["holders"]]
            found = overlapping(Box.whole(node["shape"]), node["cuts"], wanted)
            corners = [(holders[number], box.corner) for number, box in found]
        else:  # as in format 1
            corners = [
                (holder, corner)
                for holder in range(self.manifest.ranks)
                if (corner := self._skeleton(holder)["shards"].get(name)) is not None
            ]
        if len(dict(corners)) < len(corners):
            raise ValueError(f"it gives one rank several parts of {name}")
        return [
            (corner, self._mapped(holder, state_file(holder, "safetensors"), name, dtype))
            for holder, corner in corners
        ]
