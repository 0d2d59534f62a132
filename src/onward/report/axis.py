"""An axis: from values to places in a chart, and its ticks at round numbers."""

import math
from collections.abc import Iterable
from typing import Self

LARGEST = 1e300  # Beyond it, the span of an axis would overflow.


class Axis:
    def __init__(self, values: Iterable[float], start: int, end: int, *, log: bool = False) -> None:
        self._start, self._end, self._log = start, end, log
        scaled = [*map(self._scale, values)] or [0]
        self._low, self._high = min(scaled), max(scaled)
        if self._high - self._low <= max(abs(self._high) * 1e-7, 1 / LARGEST):
            margin = abs(self._high) / 10 if abs(self._high) > 1 / LARGEST and not log else 1
            self._low, self._high = self._low - margin, self._high + margin

    def widened(self) -> Self:
        """Out to the next round numbers, so that the grid encloses the curve."""
        for _ in range(2):  # The first time may change which numbers are round enough.
            gap = _round_gap(self._high - self._low)
            self._low = gap * math.floor(self._low / gap + 1e-6)
            self._high = gap * math.ceil(self._high / gap - 1e-6)
        return self

    def _scale(self, value: float) -> float:
        value = max(-LARGEST, min(LARGEST, value))
        return math.log10(max(value, 1 / LARGEST)) if self._log else value

    def place(self, value: float) -> float:
        share = (self._scale(value) - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 1)

    def ticks(self, *, whole: bool = False) -> list[tuple[float, str]]:
        """The place and the label of each."""
        return [(self.place(tick), _label(tick)) for tick in self._tick_values(whole)]

    def _tick_values(self, whole: bool) -> list[float]:
        low, high = self._low, self._high
        if not self._log:
            return _round_numbers(low, high, whole=whole)
        if high - low >= 2.5:
            return [10.0**power for power in _round_numbers(low, high, whole=True)]
        if high - low < 1:
            return _round_numbers(10**low, 10**high)
        powers = range(math.floor(low), math.ceil(high))
        ticks = (factor * 10.0**power for power in powers for factor in (1, 2, 5))
        return [tick for tick in ticks if 10**low <= tick <= 10**high]


def _round_gap(span: float) -> float:
    unit = 10.0 ** math.floor(math.log10(span / 7))
    return next(factor * unit for factor in (1, 2, 5, 10, 20) if factor * unit >= span / 7)


def _round_numbers(low: float, high: float, *, whole: bool = False) -> list[float]:
    gap = max(_round_gap(high - low), int(whole))
    first, last = math.ceil(low / gap - 1e-6), math.floor(high / gap + 1e-6)
    return [n * gap for n in range(first, last + 1)]


def _label(tick: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if 1e4 <= abs(tick) < 1e12 and abs(tick) >= size:
            return f"{tick / size:.10g}{suffix}"
    return f"{tick:.10g}".replace("e-0", "e-")
