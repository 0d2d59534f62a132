"""Reading the sections of a checkpoint, on any number of ranks."""

import math
from collections.abc import Iterable, Mapping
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
    Manifest,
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
from onward.torchutil.placements import Box, Cut, overlapping

_HOST = torch.device("cpu")


class Checkpoint:
    """A checkpoint folder whose checksums the caller has verified."""

    def __init__(
        self, path: Path, device: torch.device = _HOST, manifest: Manifest | None = None
    ) -> None:
        self.path, self._device = path, device
        self.manifest = manifest or read_manifest(path)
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
            return {key: codec.described(node) for key, node in self._entries(section).items()}

    def cuts(self, section: str) -> dict[str, list[Cut]]:
        """How each sharded entry of a module was cut, by its name in the files."""
        with reading(self.path):
            return {node["name"]: node.get("cuts") for node in self._sharded(section).values()}

    def savers_of(self, section: str, like: Mapping[str, Any]) -> set[int]:
        """The ranks whose shards this one needs for a module that has the state dict `like`."""
        with reading(self.path):
            nodes = self._sharded(section).items()
            return {rank for key, node in nodes for rank in self._corners(node, 0, like.get(key))}

    def hold_open(self, ranks: Iterable[int] | None = None) -> None:
        """Open now the files that those `ranks` saved, by default all. If the checkpoint is another
        job's, that job may prune it while this one is still reading."""
        with reading(self.path):
            files = {MODEL_FILE}
            for rank in range(self.manifest.ranks) if ranks is None else ranks:
                files.add(state_file(rank, "safetensors"))
                for places in (self.frozen_places(rank) or {}).values():
                    files.update(file for file, _ in places.values())
            for file in files & {*self.manifest.files, *self.manifest.frozen}:
                if not stand_ins.is_stand_in(self._find(file)):
                    self._files[file] = self._open(file)

    def frozen_places(self, rank: int) -> dict[str, dict[str, list[str]]] | None:
        """By file and name, the frozen file and the name there of each tensor that `rank` left
        out. None if it was saved without `save_frozen_once`."""
        return self._skeleton(rank).get("frozen_places")  # type: ignore[no-any-return]

    def _entries(self, section: str) -> dict[str, codec.Node]:
        module = self._skeleton(0)["sections"][section]
        entries = module["v"] if "$" in module else module.items()
        return {codec.decode(key, lambda *_: None): node for key, node in entries}

    def _sharded(self, section: str) -> dict[str, codec.Node]:
        entries = self._entries(section) if section in self.sections() else {}
        return {k: n for k, n in entries.items() if isinstance(n, dict) and n.get("in") == "shards"}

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
        origin = [0] * len(shape)
        if in_shards := node.get("in") == "shards":
            parts = [
                (corner, self._mapped(holder, state_file(holder, "safetensors"), name, dtype))
                for holder, corner in self._corners(node, rank, like).items()
            ]
        else:
            file = MODEL_FILE if node.get("in") == "model" else state_file(rank, "safetensors")
            parts = [(origin, self._mapped(rank, file, name, dtype).view(shape))]
        if _is_shard_of(like, shape):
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

    def _corners(self, node: codec.Node, rank: int, like: Any) -> dict[int, list[int]]:
        """By the rank that saved it, where each part begins that has some of what `like` needs.
        The cuts tell, so that no other rank's file is opened."""
        name, whole = node["name"], Box.whole(node["shape"])
        if "cuts" not in node:  # as in format 1
            saved = ((r, self._skeleton(r)["shards"]) for r in range(self.manifest.ranks))
            return {holder: corners[name] for holder, corners in saved if name in corners}
        wanted = shards.box_of(like) if _is_shard_of(like, whole.shape) else whole
        holders, corners = self._skeleton(rank)["holders"][node["holders"]], {}
        for number, box in overlapping(whole, node["cuts"], wanted):
            if holders[number] in corners:
                raise ValueError(f"it gives one rank several parts of {name}")
            corners[holders[number]] = box.corner
        return corners


def _is_shard_of(like: Any, shape: list[int]) -> bool:
    return is_sharded(like) and list(like.shape) == shape
