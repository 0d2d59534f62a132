"""A log of any length, read in bounded memory as a few points for each key."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from onward.runfolder.folder import RunFolder
from onward.runfolder.reading import figures_of

MAX_KEYS = 1000
SKIPPED = "train/skipped"
_KEPT_POINTS, _BUFFERED_POINTS = 4000, 16_000


@dataclass
class Curve:
    """Finite values by step. Where it has been thinned, every peak and dip is still there."""

    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    nonfinite: int = 0
    first_nonfinite: int | None = None
    means: list[float] = field(default_factory=list)
    counts: list[float] = field(default_factory=list)
    """For the points that thinning has left, which come first: the mean and the number of the
    values that each stands for. To smooth the peaks and dips alone would give another curve."""

    def add(self, step: int, value: float) -> None:
        if math.isfinite(value):
            self.steps.append(step)
            self.values.append(value)
            if len(self.steps) > _BUFFERED_POINTS:
                self._thin(_KEPT_POINTS)
        else:
            self.nonfinite += 1
            if self.first_nonfinite is None:
                self.first_nonfinite = step

    def thinned(self, points: int) -> Self:
        copy = replace(self)
        copy._thin(points)
        return copy

    def _thin(self, points: int) -> None:
        """Keep both ends, and the lowest and highest value of each equal stretch of steps."""
        if len(self.steps) <= points:
            return
        steps, values = np.array(self.steps, dtype=float), np.array(self.values, dtype=float)
        stretch = ((steps - steps.min()) * (points // 2 - 1) / (np.ptp(steps) + 1)).astype(int)
        order = np.lexsort((values, stretch))
        starts = np.flatnonzero(np.diff(stretch[order], prepend=-1))
        lowest, highest = order[starts], order[np.append(starts[1:], len(order)) - 1]
        kept = np.unique([0, *lowest, *highest, len(order) - 1]).tolist()
        self.steps, self.values = [self.steps[i] for i in kept], [self.values[i] for i in kept]

        means = np.concatenate([self.means, values[len(self.means) :]])
        counts = np.concatenate([self.counts, np.ones(len(values) - len(self.counts))])
        totals, own = np.bincount(stretch, counts), stretch[kept]
        averages = np.bincount(stretch, means * (counts / totals[stretch]))
        self.means = averages[own].clip(values.min(), values.max()).tolist()
        self.counts = (totals[own] / np.bincount(own)[own]).tolist()


def read_curves(folder: RunFolder) -> tuple[dict[str, Curve], Sequence[int]]:
    """The curves, and the steps that were skipped.

    There is up to one more than MAX_KEYS, so that the page can tell that it leaves some out.
    """
    curves: dict[str, Curve] = {}
    skipped = array("q")
    for line in folder.lines():
        step, figures = line["step"], figures_of(line)
        if figures.pop(SKIPPED, 0) > 0 and 0 <= step < 2**63:
            skipped.append(step)
        for key, value in figures.items():
            if key not in curves:
                if len(curves) > MAX_KEYS:
                    continue
                curves[key] = Curve()
            curves[key].add(step, value)
    return curves, skipped
