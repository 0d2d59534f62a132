"""Which stretch of which epoch a step of an indexed dataset covers."""

from typing import NamedTuple


class Origin(NamedTuple):
    """Where a fork with other steps or other data began: `step` starts at `start` of `epoch`. That
    epoch lasts until `end`, and all later ones are as in any run."""

    step: int
    epoch: int
    start: int
    end: int


class Epochs:
    def __init__(self, length: int, step_size: int, origin: Origin | None = None) -> None:
        self.length, self._step_size = length, step_size
        self.steps_each = -(-length // step_size)
        self._origin = step, epoch, start, end = origin or Origin(0, 0, 0, length)
        self._first_regular_step = step - (start - end) // step_size
        self.extra_steps = self._first_regular_step - (epoch + 1) * self.steps_each
        """How many steps later than in a run without an origin each epoch ends."""

    def locate(self, step: int) -> tuple[int, int, int, bool]:
        """A step's epoch, where in that it starts, its number of examples, and whether it ends
        the epoch."""
        if step < self._first_regular_step:
            first, epoch, start, end = self._origin
            start += (step - first) * self._step_size
        else:
            epoch, within = divmod(step - self.extra_steps, self.steps_each)
            start, end = within * self._step_size, self.length
        examples = min(self._step_size, end - start)
        return epoch, start, examples, start + examples == end
