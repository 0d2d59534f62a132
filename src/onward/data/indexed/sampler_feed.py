"""The steps of a dataset with a batch sampler. Its epochs may differ in length, so a step's place
is found by going through those before it, or else from a saved position."""

from collections.abc import Mapping
from contextlib import closing
from itertools import pairwise
from typing import Any

from onward.data.batching import Batching, Steps
from onward.data.indexed.batch_sampler import GIVE_ALL_BATCHES, epochs_of
from onward.data.indexed.contents import files_of
from onward.data.indexed.epochs import Epochs, check_a_step_fits, place_of_parent
from onward.data.indexed.feed import IndexedFeed, Passes
from onward.data.shuffle import Indices
from onward.data.spec import Data
from onward.distributed.mesh import with_sharers
from onward.errors import DivergenceWarning, InputError, warn

# A run's length is counted in advance only if that takes seconds. An epoch costs about as much as
# a thousand indices.
_MOST_INDICES_COUNTED, _COST_OF_AN_EPOCH = 20_000_000, 1000


class SamplerFeed(IndexedFeed):
    def __init__(self, data: Data, batching: Batching) -> None:
        super().__init__(data, data.dataset, batching)
        self._sampler = epochs_of(data, batching.seed, training=batching.training)
        if len(set(with_sharers(batching.world).gather(self._sampler.first.digest))) > 1:
            raise InputError(f"The batch sampler gives each rank other batches. {GIVE_ALL_BATCHES}")
        self._drop_last = data.drop_last and batching.training
        self._counted: dict[int, int] = {}
        self._origin = batching.origin or (0, 0, 0)
        self._steps = range(0)
        """The steps of the epoch that was entered last."""
        if self._sampler.fixed_length is not None:
            self._enter(*self._origin)
            self.steps_per_epoch = self._epochs.steps_each

    def _enter(self, step: int, epoch: int, start: int) -> None:
        """Have `step` begin with the first batch of `epoch` from the example `start` on."""
        batching, length = self._batching, self._sampler.fixed_length or len(self._sampler[epoch])
        if self._counted.get(epoch, length) != length:
            raise InputError(
                f"The batch sampler gave {self._counted[epoch]} batches for epoch {epoch} when the "
                f"steps of max_epochs were counted, and now {length}. Set max_steps instead."
            )
        if self._drop_last:
            check_a_step_fits(length, batching.batch_counts.largest, "batches")
        first = int(self._sampler[epoch].bounds.searchsorted(start)) if start else 0
        regular = Epochs(length, batching.batch_counts, drop_last=self._drop_last)
        origin = regular.origin_at(step, epoch, first)
        if origin.epoch > epoch:
            return self._enter(step, epoch + 1, 0)
        self._epochs = Epochs(
            length, batching.batch_counts, drop_last=self._drop_last, origin=origin
        )
        self._epoch, self._length = epoch, length
        self._steps = range(step, self._epochs.steps_for(epoch + 1))

    def _locate(self, step: int) -> tuple[int, list[int], bool]:
        """A step's epoch, the bounds of its batches in that, and whether it ends the epoch."""
        if not self._steps or step < self._steps.start:
            self._enter(*self._origin)
        while step >= self._steps.stop:
            self._enter(self._steps.stop, self._epoch + 1, 0)
        epoch, first, batches, ends_epoch = self._epochs.locate(step)
        return epoch, self._sampler[epoch].bounds[first : first + batches + 1].tolist(), ends_epoch

    def _select(self, step: int) -> tuple[int, int, int, bool]:
        epoch, bounds, ends_epoch = self._locate(step)
        return epoch, bounds[0], bounds[-1] - bounds[0], ends_epoch

    def _divide(self, step: int, examples: int) -> tuple[int, Passes]:
        _, bounds, _ = self._locate(step)
        batches = [(start - bounds[0], stop - start) for start, stop in pairwise(bounds)]
        return len(batches), self._batching.at(step).passes(batches)

    def _indices(self, epoch: int, start: int, stop: int) -> Indices:
        return self._sampler[epoch].indices[start:stop]

    def first_position(self, step: int = 0) -> dict[str, int]:
        epoch, start, _, _ = self._select(step)
        return {"epoch": epoch, "start": start}

    def steps(self, first: int, last: int | None, position: Any = None) -> Steps:
        if position:
            self._enter(first, position["epoch"], position["start"])
            self._check_epoch(position, first)
        with closing(super().steps(first, last)) as steps:
            for data in steps:
                data.position = {"epoch": data.epoch + 1, "start": 0}
                if not data.ends_epoch:
                    start, known = data.start + data.examples, self._sampler[data.epoch].digest
                    data.position = {"epoch": data.epoch, "start": start, "digest": known}
                yield data

    def _check_epoch(self, position: Mapping[str, Any], step: int) -> None:
        """Compare the whole epoch, since the next batch alone may be the same by design."""
        epoch, is_forks_first = position["epoch"], step == self._origin[0]
        if (
            "digest" in position
            and not is_forks_first
            and position["digest"] != self._sampler[epoch].digest
        ):
            warn(
                f"The batch sampler gives other batches for epoch {epoch} than before step {step}, "
                "so this run skips or repeats examples. Let them follow from the epoch's number.",
                DivergenceWarning,
            )

    def steps_for(self, epochs: int) -> int | None:
        if self._sampler.fixed_length is not None:
            self._enter(*self._origin)
            return self._epochs.steps_for(epochs)
        cost = epochs * (len(self._sampler.first.indices) + _COST_OF_AN_EPOCH)
        if cost > _MOST_INDICES_COUNTED or not self._sampler.memory.can_undo:
            return None
        self._enter(*self._origin)
        while True:
            self._counted[self._epoch] = self._length
            if self._epoch + 1 >= epochs:
                return self._epochs.steps_for(epochs)
            self._enter(self._steps.stop, self._epoch + 1, 0)

    def identity(self) -> dict[str, Any]:
        files = files_of(self._data.dataset)
        return {
            "order": "batches",
            "dataset_length": len(self._data.dataset),
            "first_epoch_batches": len(self._sampler.first),
            "drop_last": self._drop_last,
        } | ({"files": files} if files else {})

    def has_the_examples_of(self, parent: Mapping[str, Any], step: int) -> bool:
        mine = self.identity()
        return all(parent.get(key) == mine.get(key) for key in ("order", "dataset_length", "files"))

    def origin_of_fork(self, parent: Mapping[str, Any], step: int, position: Any) -> Any:
        epoch, start = place_of_parent(parent, step, position)
        return [step, epoch, start if self.has_the_examples_of(parent, step) else 0]
