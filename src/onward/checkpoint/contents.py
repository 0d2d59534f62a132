"""What one rank contributes to a checkpoint, laid out by file but not yet written."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from onward.checkpoint import codec, strides
from onward.checkpoint.manifest import MODEL_FILE, state_file
from onward.checkpoint.stats import TrainingStats
from onward.checkpoint.tensorfile import Names, tensor_node
from onward.distributed import is_sharded
from onward.distributed.shards import local
from onward.errors import NonFiniteError, some
from onward.torchutil.placements import Cut, sharding_of

MODEL = "model"
EXTRAS = "extras/"
"""The section of each of the TrainState's extras is named by this and the extra's name."""
FROZEN = "frozen"
"""The section that lists, for each module's section, the parameters that don't train."""
INITIAL = "initial"
"""The section with the fingerprints of what didn't train when the run began."""
DATA_RANKS = "data_ranks"
"""The section with the ranks that divided the data with rank 0, if those weren't all."""
# Only the skeleton refers to a name in a state file, so a long key need not fill the header.
_NAME_LENGTH = 200

Place = tuple[str, str]
"""A file of a checkpoint, and a tensor's name in it."""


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
        self.cuts: dict[str, list[Cut]] = {}
        """How each sharded tensor is cut, by its name in the files."""
        self._holders: dict[tuple[int, ...], int] = {}
        self._names, self._model_names = Names(), Names()
        self._weights: dict[Place, str] = {}
        self.frozen: dict[Place, tuple[str, str]] = {}
        """The section and the key of each frozen parameter that this rank saves."""
        self.frozen_files: dict[str, dict[str, Any]] = {}
        """The manifest's entries for the frozen files that this refers to."""
        self._frozen_paths = {
            f"{section}/{key}": (section, key)
            for section, keys in shared.get(FROZEN, {}).items()
            for key in keys
        }
        self._whole_model = not any(map(is_sharded, shared[MODEL].values()))
        sections = {}
        for is_shared, states in ((True, shared), (False, own)):
            for name, state in states.items():
                node = codec.encode(state, name, partial(self._put, is_shared=is_shared))
                if rank == 0 or not is_shared:
                    sections[name] = node
        self.skeleton: dict[str, Any] = {"sections": sections, "shards": self._shards}
        if self._holders:
            self.skeleton["holders"] = [*map(list, self._holders)]

    def add_plain(self, section: str, state: Any) -> None:
        """One more section of this rank's own. It must hold only what JSON can."""
        self.skeleton["sections"][section] = state

    def holds(self, place: Place) -> bool:
        return place[1] in self.files[place[0]]

    def tensor(self, place: Place) -> torch.Tensor:
        return self.files[place[0]][place[1]]

    def expect_frozen_files(self) -> None:
        """Call this before `refer`. It tells a resume that the frozen files were up to date."""
        self.skeleton.setdefault("frozen_places", {})

    def refer(self, place: Place, frozen_file: str, stored_as: str, listing: Any) -> None:
        """Leave a tensor out, since a frozen file has it."""
        file, name = place
        del self.files[file][name]
        self._weights.pop(place, None)
        self.skeleton["frozen_places"].setdefault(file, {})[name] = [frozen_file, stored_as]
        self.frozen_files[frozen_file] = listing

    def _put(self, path: str, tensor: torch.Tensor, *, is_shared: bool) -> codec.Node:
        node = tensor_node(path, tensor)
        section, _, key = path.partition("/")
        file, sharded = state_file(self.rank, "safetensors"), is_sharded(tensor)
        if section == MODEL and self._whole_model and not sharded:
            node["in"] = "model"
            file, name = MODEL_FILE, self._model_names.unique(key)
        else:
            name = self._names.unique(path[:_NAME_LENGTH])
        if sharded:
            node |= self._place_shard(path, name, tensor, is_shared=is_shared)
            keep = name in self._shards
        else:
            node |= strides.marks(tensor)
            keep = self.rank == 0 or not is_shared
        if keep:
            self.files.setdefault(file, {})[name] = local(tensor)
            if section == MODEL:
                self._weights[file, name] = key
            if path in self._frozen_paths:
                self.frozen[file, name] = self._frozen_paths[path]
        return {**node, "name": name} | ({} if tensor.is_cpu else {"on_device": True})

    def _place_shard(self, path: str, name: str, tensor: Any, *, is_shared: bool) -> codec.Node:
        """Of the ranks that hold the same part, one saves it. A mesh may cover only some ranks, as
        a replica's tensor parallelism does, and then rank 0's mesh saves what is shared."""
        try:
            cuts, holders, box, meets_rank_0 = sharding_of(tensor)
        except ValueError as error:
            raise codec.refusal(path, str(error)) from None
        self.cuts[name] = cuts
        if self.rank in holders and (meets_rank_0 or not is_shared):
            self._shards[name] = box.corner
        if is_shared and self.rank != 0:
            return {}  # Only rank 0 saves the node.
        number = self._holders.setdefault(holders, len(self._holders))
        return {"in": "shards", "cuts": cuts, "holders": number}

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
