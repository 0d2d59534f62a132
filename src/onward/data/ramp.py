"""A step size that changes at given steps."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, Self


class Ramp:
    """Steps count from 0 here, so a change after 1000 steps begins with the step 1000."""

    def __init__(self, size: int, changes: Iterable[tuple[int, int]] = ()) -> None:
        sizes = dict(sorted({0: size, **dict(changes)}.items()))
        self._steps, self._sizes, self._totals = [*sizes], [*sizes.values()], [0]
        self.largest = max(self._sizes)
        for first, end in pairwise(sizes):
            self._totals.append(self._totals[-1] + (end - first) * sizes[first])

    @classmethod
    def of(cls, identity: Mapping[str, Any]) -> Self:
        """The step sizes of a saved run, in examples."""
        return cls(identity["step_size"], identity.get("later_step_sizes", ()))

    def size(self, step: int) -> int:
        return self._sizes[bisect_right(self._steps, step) - 1]

    def total(self, step: int) -> int:
        """The sum of the sizes of the steps before `step`."""
        stage = bisect_right(self._steps, step) - 1
        return self._totals[stage] + (step - self._steps[stage]) * self._sizes[stage]

    def changes_after(self, step: int) -> list[tuple[int, int]]:
        """Each later step that begins a new size, and that size."""
        return [*zip(self._steps, self._sizes, strict=True)][bisect_right(self._steps, step) :]
