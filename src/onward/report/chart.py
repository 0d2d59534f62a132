"""Where a chart's lines go. They are SVG, so that the page shows them where scripts don't run."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace

from onward.report.axis import LARGEST, Axis
from onward.report.curves import Curve

FRAME = SimpleNamespace(width=420, height=230, left=56, right=402, top=25, bottom=194)
DOTTED_UP_TO = 30
_EXACT = re.compile(r"train/([^/]+/)?(lr|loss_scale|skipped_steps)([/_].*)?")
MARKS = {
    "restart": f"{FRAME.top}V{FRAME.bottom}",
    "fork": f"{FRAME.bottom}V{FRAME.top}l3.5-4-3.5-4-3.5 4 3.5 4",
    "skipped": "3h0",  # Above the curves, which would hide them.
    "checkpoint": f"{FRAME.bottom}m0 5l3 5h-6z",
    "nonfinite": f"{FRAME.top}m-4-4l8 8m0-8l-8 8",
}
"""Each kind's SVG path data, as it goes on after "M" and the mark's x."""


@dataclass
class Trace:
    """One run's part of a chart."""

    run: int
    curve: Curve
    """As it is drawn at first."""
    detail: Curve
    """With the points that the script has for a zoom."""
    marks: Mapping[str, Sequence[int]]


@dataclass
class Plot:
    """A chart on one scale. `paths` has each run's SVG path data, by the path's CSS class."""

    scale: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    paths: dict[int, dict[str, str]]


@dataclass
class Chart:
    key: str
    traces: Sequence[Trace]
    last_step: int
    plots: list[Plot]
    log_first: bool

    @property
    def is_exact(self) -> bool:
        """Whether it is a schedule or a count, which smoothing could only make wrong."""
        return bool(_EXACT.fullmatch(self.key))

    @property
    def readout(self) -> list[dict[str, object]]:
        """The numbers that the page's script draws from, and shows under the pointer."""
        return [
            {
                "run": trace.run,
                "steps": trace.detail.steps,
                "values": _rounded(trace.detail.values),
                "means": _rounded(trace.detail.means),
                "nonfinite": trace.detail.first_nonfinite,
            }
            for trace in self.traces
        ]


def _rounded(values: Iterable[float]) -> list[float]:
    return [float(f"{max(-LARGEST, min(value, LARGEST)):.5g}") for value in values]


def lay_out(key: str, traces: Sequence[Trace], last_step: int) -> Chart:
    values = [value for trace in traces for value in trace.curve.values]
    x = Axis([0, last_step], FRAME.left, FRAME.right)
    plots = [_plot("linear", traces, x, Axis(values, FRAME.bottom, FRAME.top).widened())]
    log_first = False
    if values and 0 < min(values) < max(values) / 2:
        plots.append(_plot("log", traces, x, Axis(values, FRAME.bottom, FRAME.top, log=True)))
        # A falling loss is all floor on a linear axis. A rate that decays to 0 is all cliff on
        # a logarithmic one, and the median tells the two apart.
        log_first = sorted(values)[len(values) // 2] < max(values) / 10
    return Chart(key, traces, last_step, plots, log_first)


def _plot(scale: str, traces: Sequence[Trace], x: Axis, y: Axis) -> Plot:
    # A parent is drawn over its forks, so that what they have in common has its colour.
    forks_first = sorted(traces, key=lambda trace: -len(trace.marks["fork"]))
    paths = {trace.run: _paths(trace, x, y) for trace in forks_first}
    return Plot(scale, x.ticks(whole=True), y.ticks(), paths)


def _paths(trace: Trace, x: Axis, y: Axis) -> dict[str, str]:
    curve = trace.curve
    points = [f"{x.place(s)} {y.place(v)}" for s, v in zip(curve.steps, curve.values, strict=True)]
    nonfinite = [] if curve.first_nonfinite is None else [curve.first_nonfinite]
    marked = {**trace.marks, "nonfinite": nonfinite}
    shapes = {
        **{kind: [f"M{at} {MARKS[kind]}" for at in _columns(x, marked[kind])] for kind in MARKS},
        "curve": [f"M{'L'.join(points)}"] if points else [],
        "dots": [f"M{point}h0" for point in points] if len(points) <= DOTTED_UP_TO else [],
    }
    return {kind: "".join(parts) for kind, parts in shapes.items()}


def _columns(x: Axis, steps: Iterable[int]) -> list[float]:
    """Where to mark `steps`. Marks that would cover each other are drawn once."""
    return sorted({at // 4: at for at in map(x.place, steps)}.values())
