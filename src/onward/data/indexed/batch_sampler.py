"""The batches that a batch sampler gives in each epoch."""

from collections.abc import Iterable, Sized
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch.utils.data import BatchSampler

from onward.data.indexed import samplers
from onward.data.indexed.sampler_memory import SamplerMemory, samplers_in
from onward.data.shuffle import Indices
from onward.data.spec import Data
from onward.errors import InputError
from onward.torchutil import rng
from onward.torchutil.tree import digest

# An epoch is read whole. A sampler counts as endless once it is past its len(), and has given
# _MOST_PASSES times the dataset and _SPARE_INDICES more.
_SPARE_INDICES, _MOST_PASSES = 2**22, 10

GIVE_ALL_BATCHES = (
    "Onward divides each step between the ranks itself, so every rank needs all batches. Build the "
    "sampler as for one rank, with one seed, and make grad_agg_freq a multiple of the ranks."
)


@dataclass(frozen=True)
class Batches:
    indices: Indices
    bounds: Indices
    """Where each batch begins in `indices`, and where the last one ends."""
    digest: str

    def __len__(self) -> int:
        return len(self.bounds) - 1


class SamplerEpochs:
    """A batch sampler's batches, indexed by the epoch. One epoch is held at a time."""

    def __init__(self, data: Data, seed: int) -> None:
        self._sampler, self._size, self.seed = data.batches, len(data.dataset), seed
        self._parts = samplers_in(self._sampler, data.dataset)
        if shared := [part for part in self._parts if samplers.gives_a_share(part)]:
            raise InputError(
                f"The {type(shared[0]).__name__} gives each rank its own share. {GIVE_ALL_BATCHES}"
            )
        self.memory = SamplerMemory(self._sampler, data.dataset)
        self._epoch, self._batches = 0, self._read(0)
        self.first = self._batches
        self.fixed_length = len(self.first) if _has_a_fixed_length(self._sampler) else None

    def __getitem__(self, epoch: int) -> Batches:
        if epoch < self._epoch:
            if not self.memory.can_undo:
                raise InputError(
                    f"The batch sampler keeps an iterator, so it can't go back to epoch {epoch}. "
                    "Build it again."
                )
            self.memory.undo()
            self._epoch, self._batches = 0, self._read(0)
        while self._epoch < epoch:
            following = self._epoch + 1 if self.memory else epoch
            self._epoch, self._batches = following, self._read(following)
        return self._batches

    def _read(self, epoch: int) -> Batches:
        sampler: Any = self._sampler
        rng.seed_all(rng.derive(self.seed, rng.Purpose.SHUFFLE, epoch))
        with self.memory.watching():
            for part in reversed(self._parts):
                if hasattr(part, "set_epoch"):
                    part.set_epoch(epoch)
            given = sampler if isinstance(sampler, Iterable) else sampler(epoch)
            batches = self._listed(given, epoch)
        if not batches:
            raise InputError(f"The batch sampler gave no batch for epoch {epoch}.")
        indices = np.concatenate(batches, dtype=np.int64, casting="same_kind")
        samplers.check_range(indices, self._size, "The batch sampler", epoch)
        bounds = np.cumsum([0, *map(len, batches)])
        return Batches(indices, bounds, digest([indices, bounds]))

    def _listed(self, given: Iterable[Any], epoch: int) -> list[Indices]:
        batches: list[Indices] = []
        room = _SPARE_INDICES + _MOST_PASSES * self._size
        for batch in given:
            indices = np.array(batch.tolist() if hasattr(batch, "tolist") else batch)
            if indices.ndim != 1 or not indices.size or indices.dtype.kind not in "iu":
                raise InputError(
                    "A batch sampler must give non-empty lists of integer indices, but batch "
                    f"{len(batches)} of epoch {epoch} is {batch!r:.80}."
                )
            batches.append(indices)
            room -= indices.size
            if room < 0 and len(batches) > _stated_length(given):
                raise InputError(
                    f"The sampler seems endless: it has given {len(batches):,} batches of a "
                    f"dataset of {self._size:,}. Let it end after one epoch, and set max_steps."
                )
        return batches


_in_training: WeakKeyDictionary[Data, SamplerEpochs] = WeakKeyDictionary()


def epochs_of(data: Data, seed: int, *, training: bool) -> SamplerEpochs:
    """A further fit goes on with the sampler where it is. Every validation finds it as built."""
    if not training:
        epochs = SamplerEpochs(data, seed)
        epochs.memory.undo()
        return epochs
    if data in _in_training and _in_training[data].seed != seed:
        _in_training.pop(data).memory.undo()
    if data not in _in_training:
        _in_training[data] = SamplerEpochs(data, seed)
    return _in_training[data]


def _stated_length(sampler: Any) -> int:
    inner = sampler.sampler if _is_torchs(sampler) else sampler
    return len(sampler) if isinstance(inner, Sized) else 0


def _is_torchs(sampler: Any) -> bool:
    return type(sampler) is BatchSampler or type(sampler).__module__.startswith("torchdata.")


def _has_a_fixed_length(sampler: Any) -> bool:
    """Only lists and torch's samplers count: another's len() is often only an estimate."""
    inner = getattr(sampler, "sampler", None)
    of_torch = type(inner).__module__.startswith(("torch.", "torchdata."))
    return isinstance(sampler, list | tuple) or (_is_torchs(sampler) and of_torch)
