"""A chart as SVG, drawn here so that the page shows it even where scripts don't run."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Self

from onward.report.curves import Curve

_WIDTH, _HEIGHT = 420, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, _WIDTH - 18, 12, _HEIGHT - 36
_LARGEST = 1e300  # Beyond it, the span of an axis would overflow.
_COLOURS = 8
_DOTTED_UP_TO = 30


@dataclass
class Trace:
    """One run's part of a chart."""

    run: int
    curve: Curve
    restarts: Sequence[int]
    checkpoints: Sequence[int]


def run_class(run: int) -> str:
    return f"run{run % _COLOURS} dash{run // _COLOURS % 3}"


class _Axis:
    def __init__(self, values: Iterable[float], start: int, end: int, *, log: bool = False) -> None:
        self._start, self._end, self._log = start, end, log
        scaled = [*map(self._scale, values)] or [0]
        self._low, self._high = min(scaled), max(scaled)
        if self._high - self._low <= max(abs(self._high) * 1e-7, 1 / _LARGEST):
            margin = abs(self._high) / 10 if abs(self._high) > 1 / _LARGEST and not log else 1
            self._low, self._high = self._low - margin, self._high + margin

    def widened(self) -> Self:
        """Out to the next round numbers, so that the grid encloses the curve."""
        for _ in range(2):  # The first time may change which numbers are round enough.
            gap = _round_gap(self._high - self._low)
            self._low = gap * math.floor(self._low / gap + 1e-6)
            self._high = gap * math.ceil(self._high / gap - 1e-6)
        return self

    def _scale(self, value: float) -> float:
        value = max(-_LARGEST, min(_LARGEST, value))
        return math.log10(max(value, 1 / _LARGEST)) if self._log else value

    def place(self, value: float) -> float:
        share = (self._scale(value) - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 1)

    def ticks(self, *, whole: bool = False) -> list[float]:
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


def draw(key: str, traces: Sequence[Trace], last_step: int) -> str:
    values = [value for trace in traces for value in trace.curve.values]
    x = _Axis([0, max(last_step, 1)], _LEFT, _RIGHT)
    plots, switch = [_plot(key, traces, x, _Axis(values, _BOTTOM, _TOP).widened(), "linear")], ""
    if values and 0 < min(values) < max(values) / 2:
        plots.append(_plot(key, traces, x, _Axis(values, _BOTTOM, _TOP, log=True), "log"))
        # A falling loss is all floor on a linear axis. A rate that decays to 0 is all cliff on
        # a logarithmic one, and the median tells the two apart.
        crowded = sorted(values)[len(values) // 2] < max(values) / 10
        switch = f'<label><input type="checkbox"{" checked" * crowded}> log</label>'
    readout = [
        {
            "run": t.run,
            "steps": t.curve.steps,
            "values": [float(f"{v:.5g}") for v in t.curve.values],
        }
        for t in traces
    ]
    notes = "".join(
        f'<p class="note"><i class="{run_class(t.run)}"></i>{t.curve.nonfinite:,} not finite, '
        f"the first at step {t.curve.first_nonfinite}</p>"
        for t in traces
        if t.curve.nonfinite
    )
    return (
        f'<figure class="chart" data-axis="{_LEFT} {_RIGHT} {max(last_step, 1)}" '
        f"data-points='{json.dumps(readout, separators=(',', ':'))}'>"
        f"<figcaption><span>{escape(key)}</span>{switch}</figcaption>"
        f"{''.join(plots)}{notes}</figure>"
    )


def _plot(key: str, traces: Sequence[Trace], x: _Axis, y: _Axis, kind: str) -> str:
    parts = [
        f'<svg class="{kind}" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{escape(key)} by step">'
    ]
    for tick in y.ticks():
        label = _label(tick)
        parts.append(f'<path class="grid" d="M{_LEFT} {y.place(tick)}H{_RIGHT}"/>')
        parts.append(f'<text class="y" x="{_LEFT - 6}" y="{y.place(tick) + 4:.1f}">{label}</text>')
    for tick in x.ticks(whole=True):
        label = _label(tick)
        parts.append(f'<text class="x" x="{x.place(tick)}" y="{_HEIGHT - 6}">{label}</text>')
    for row, trace in enumerate(traces):
        curve, marks = trace.curve, _BOTTOM + 5 + 6 * (row % 3)
        points = [
            f"{x.place(s)} {y.place(v)}" for s, v in zip(curve.steps, curve.values, strict=True)
        ]
        nonfinite = [] if curve.first_nonfinite is None else [curve.first_nonfinite]
        shapes = {
            "restart": [f"M{at} {_TOP}V{_BOTTOM}" for at in _columns(x, trace.restarts)],
            "checkpoint": [f"M{at} {marks}l3 5h-6z" for at in _columns(x, trace.checkpoints)],
            "nonfinite": [f"M{at - 4} {_TOP - 4}l8 8m0-8l-8 8" for at in _columns(x, nonfinite)],
            "curve": [f"M{'L'.join(points)}"] if points else [],
            "dots": [f"M{point}h0" for point in points] if len(points) <= _DOTTED_UP_TO else [],
        }
        parts.append(f'<g class="{run_class(trace.run)}" data-run="{trace.run}">')
        parts += [f'<path class="{name}" d="{"".join(d)}"/>' for name, d in shapes.items() if d]
        parts.append("</g>")
    parts.append(f'<path class="cursor" d="M0 {_TOP}V{_BOTTOM}"/></svg>')
    return "".join(parts)


def _columns(x: _Axis, steps: Iterable[int]) -> list[float]:
    """Where to mark `steps`. Marks that would cover each other are drawn once."""
    return sorted({at // 4: at for at in map(x.place, steps)}.values())
