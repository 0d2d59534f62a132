"""Which stretch of which epoch a step covers. The unit is examples, or a sampler's batches."""

from bisect import bisect_right
from collections.abc import Mapping
from typing import Any, NamedTuple

from onward.data.ramp import Ramp
from onward.errors import InputError


class Origin(NamedTuple):
    """Where a fork or a new step size began: `step` starts at `start` of `epoch`. That epoch lasts
    until `end`, and all later ones are as in any run."""

    step: int
    epoch: int
    start: int
    end: int


class Epochs:
    """Cuts epochs of `length` into steps, whose sizes follow `ramp`."""

    def __init__(
        self, length: int, ramp: Ramp, *, drop_last: bool = False, origin: Origin | None = None
    ) -> None:
        self._length, self._ramp, self._drop_last = length, ramp, drop_last
        self._stages = [self._stage(origin or self.origin_at(0, 0, 0))]
        for step, _ in ramp.changes_after(self._stages[0].origin.step):
            epoch, start, _, _ = self._stages[-1].locate(step)
            self._stages.append(self._stage(self.origin_at(step, epoch, start)))
        self._changes = [stage.origin.step for stage in self._stages[1:]]
        self.steps_each = None if self._changes else self._stages[0].steps_each

    def _end(self, step: int, start: int) -> int:
        left_out = (self._length - start) % self._ramp.size(step) if self._drop_last else 0
        return self._length - left_out

    def _stage(self, origin: Origin) -> "_Stage":
        return _Stage(self._end(origin.step, 0), self._ramp.size(origin.step), origin)

    def origin_at(self, step: int, epoch: int, start: int) -> Origin:
        """The origin at which `step` begins there, or with the next epoch if nothing is left."""
        if start >= self._end(step, start):
            epoch, start = epoch + 1, 0
        return Origin(step, epoch, start, self._end(step, start))

    def locate(self, step: int) -> tuple[int, int, int, bool]:
        """A step's epoch, where in that it starts, its size, and whether it ends the epoch."""
        if not self._changes:
            return self._stages[0].locate(step)
        stage = bisect_right(self._changes, step)
        epoch, start, size, ends_epoch = self._stages[stage].locate(step)
        if self._changes[stage : stage + 1] == [step + 1]:  # What is left may be too little then.
            ends_epoch = self._stages[stage + 1].origin.epoch > epoch
        return epoch, start, size, ends_epoch

    def steps_for(self, epochs: int) -> int:
        """How many steps a run has taken when that many epochs are complete."""
        for stage, change in zip(self._stages, self._changes, strict=False):
            if (steps := stage.steps_for(epochs)) <= change:
                return steps
        return self._stages[-1].steps_for(epochs)


def check_a_step_fits(length: int, step_size: int, unit: str) -> None:
    if length < step_size:
        raise InputError(
            f"drop_last leaves nothing of {length} {unit}, because a step takes {step_size}. Lower "
            "batch_size or grad_agg_freq, or keep the last step."
        )


def place_of_parent(parent: Mapping[str, Any], step: int, position: Any) -> tuple[int, int]:
    """The epoch, and the examples used of it, at `step` of a run with the identity `parent`."""
    if "epoch_length" not in parent:
        return (position["epoch"], position.get("start", 0)) if position else (0, 0)
    origin = parent.get("origin") and Origin(*parent["origin"])
    drop_last = parent.get("drop_last", False)
    epochs = Epochs(parent["epoch_length"], Ramp.of(parent), drop_last=drop_last, origin=origin)
    return epochs.locate(step)[:2]


class _Stage:
    """Steps of one size."""

    def __init__(self, length: int, step_size: int, origin: Origin) -> None:
        self._length, self._step_size, self.origin = length, step_size, origin
        self.steps_each = -(-length // step_size)
        self._first_regular_step = origin.step - (origin.start - origin.end) // step_size
        # How many steps later each epoch ends than in a run that had this size from its start.
        self._extra_steps = self._first_regular_step - (origin.epoch + 1) * self.steps_each

    def locate(self, step: int) -> tuple[int, int, int, bool]:
        if step < self._first_regular_step:
            first, epoch, start, end = self.origin
            start += (step - first) * self._step_size
        else:
            epoch, within = divmod(step - self._extra_steps, self.steps_each)
            start, end = within * self._step_size, self._length
        size = min(self._step_size, end - start)
        return epoch, start, size, start + size == end

    def steps_for(self, epochs: int) -> int:
        return epochs * self.steps_each + self._extra_steps
