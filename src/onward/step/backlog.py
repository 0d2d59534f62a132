"""The steps' figures for the log and the trace, which wait here until a GPU has sent them."""

import math
import time
from collections import deque
from collections.abc import Iterator

from onward.metrics.deferred import Deferred
from onward.metrics.scalars import Means, Scalar
from onward.step.tally import Tally, Verdict

# Each look costs a copy from the GPU, which a small model's step would feel.
_SECONDS_BETWEEN_LOOKS = 0.1


class StepFigures:
    """One step's figures, which are complete once the Backlog has handed them on. `means` are this
    rank's, and the others cover all ranks."""

    loss = 0.0
    """The weighted losses of all turns."""
    norm: float | None = None
    rate: Scalar = 0.0
    """The norm and the learning rate are the first turn's."""

    def __init__(self, step: int) -> None:
        self.step = step
        self.means: list[Means] = []
        self.turns: list[tuple[int, Tally, str | None]] = []
        """Each one's place, its tally, and the key under which its norm is logged, if it is."""
        self.awaited: list[Deferred] = []


class Backlog:
    def __init__(self) -> None:
        self._waiting: deque[StepFigures] = deque()
        self._next_look = 0.0
        self.first_nonfinite: int | None = None
        """The first step whose update was applied although it wasn't finite."""

    def add(self, figures: StepFigures) -> None:
        self._waiting.append(figures)

    def take(self, *, wait: bool) -> Iterator[StepFigures]:
        """In the order of the steps. Without `wait`, only as far as they have arrived."""
        waiting = self._waiting
        if not wait and waiting and waiting[0].awaited:
            if (now := time.monotonic()) < self._next_look:
                return
            self._next_look = now + _SECONDS_BETWEEN_LOOKS
        while waiting and (wait or all(map(Deferred.has_arrived, waiting[0].awaited))):
            yield self._read(waiting.popleft())

    def _read(self, figures: StepFigures) -> StepFigures:
        figures.rate = float(figures.rate)
        for turn, tally, norm_key in figures.turns:
            tally.read()
            figures.loss += tally.total
            if turn == 0:
                figures.norm = tally.norm
            finite_norm = tally.norm is None or math.isfinite(tally.norm)
            if math.isfinite(tally.total):
                if norm_key is not None and tally.norm is not None and finite_norm:
                    tally.means.add(norm_key, tally.norm, 1)
                figures.means.append(tally.means)
            missed = not (finite_norm and math.isfinite(tally.total))
            if missed and tally.verdict is Verdict.APPLY and self.first_nonfinite is None:
                self.first_nonfinite = figures.step
        return figures
