"""What one rank contributes to a checkpoint, laid out by file but not yet written."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from onward.checkpoint import codec, shards, strides
from onward.checkpoint.manifest import MODEL_FILE, state_file
from onward.checkpoint.stats import TrainingStats
from onward.checkpoint.tensorfile import Names, tensor_node
from onward.distributed import is_sharded
from onward.distributed.shards import local
from onward.errors import NonFiniteError, some
from onward.torchutil.private import shard_corner

MODEL = "model"
# Only the skeleton refers to a name in a state file, so a long key need not fill the header.
_NAME_LENGTH = 200


class Contents:
    """A state in named sections. `shared` ones are alike on all ranks, so rank 0 saves them, but
    for their shards; each rank saves its `own`. The tensors are still the live ones."""

    def __init__(
        self,
        step: int,
        record: TrainingStats,
        shared: Mapping[str, Any],
        own: Mapping[str, Any],
        rank: int = 0,
    ) -> None:
        self.step, self.record, self.rank = step, record, rank
        self.best: dict[str, Any] | None = None
        self.files: dict[str, dict[str, torch.Tensor]] = {state_file(rank, "safetensors"): {}}
        self._shards: dict[str, list[int]] = {}
        self._names, self._model_names = Names(), Names()
        self._weights: dict[tuple[str, str], str] = {}
        self._whole_model = not any(map(is_sharded, shared[MODEL].values()))
        sections = {}
        for is_shared, states in ((True, shared), (False, own)):
            for name, state in states.items():
                keep = rank == 0 or not is_shared
                node = codec.encode(state, name, partial(self._put, keep=keep))
                if keep:
                    sections[name] = node
        self.skeleton: dict[str, Any] = {"sections": sections, "shards": self._shards}

    def add_plain(self, section: str, state: Any) -> None:
        """One more section of this rank's own. It must hold only what JSON can."""
        self.skeleton["sections"][section] = state

    def _put(self, path: str, tensor: torch.Tensor, *, keep: bool) -> codec.Node:
        node = tensor_node(path, tensor)
        section, _, key = path.partition("/")
        file, sharded = state_file(self.rank, "safetensors"), is_sharded(tensor)
        if section == MODEL and self._whole_model and not sharded:
            node["in"] = "model"
            file, name = MODEL_FILE, self._model_names.unique(key)
        else:
            name = self._names.unique(path[:_NAME_LENGTH])
        if sharded:
            node["in"] = "shards"
            keep = shards.is_first_replica(tensor)
            if keep:
                self._shards[name] = shard_corner(tensor)
        else:
            node |= strides.marks(tensor)
        if keep:
            self.files.setdefault(file, {})[name] = local(tensor)
            if section == MODEL:
                self._weights[file, name] = key
        return {**node, "name": name} | ({} if tensor.is_cpu else {"on_device": True})

    def nonfinite_weights(self, but: frozenset[str]) -> list[str]:
        return [
            key
            for (file, name), key in self._weights.items()
            if key not in but and not _is_finite(self.files[file][name])
        ]

    def refuse_nonfinite(self, exempt: frozenset[str]) -> None:
        if bad := self.nonfinite_weights(but=exempt):
            raise NonFiniteError(
                f"At step {self.step} the model has non-finite values in {some(bad)}, so it was "
                "not saved. Older checkpoints are untouched. Try a lower learning rate."
            )


def _is_finite(tensor: torch.Tensor) -> bool:
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.element_size() == 1:
        return True
    if tensor.dtype == torch.complex32:  # It has no sum.
        tensor = tensor.to(torch.complex64)
    # A sum needs no memory and settles nearly every case; it may overflow, though.
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())
