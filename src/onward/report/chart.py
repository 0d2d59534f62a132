"""Where a chart's lines go. They are SVG, so that the page shows them where scripts don't run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace

from onward.report.axis import Axis
from onward.report.curves import Curve

FRAME = SimpleNamespace(width=420, height=230, left=56, right=402, top=12, bottom=194)
_DOTTED_UP_TO = 30


@dataclass
class Trace:
    """One run's part of a chart."""

    run: int
    curve: Curve
    restarts: Sequence[int]
    checkpoints: Sequence[int]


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
    def readout(self) -> list[dict[str, object]]:
        """The numbers that the page's script shows under the pointer."""
        return [
            {
                "run": trace.run,
                "steps": trace.curve.steps,
                "values": [float(f"{value:.5g}") for value in trace.curve.values],
            }
            for trace in self.traces
        ]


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
    paths = {trace.run: _paths(trace, row, x, y) for row, trace in enumerate(traces)}
    return Plot(scale, x.ticks(whole=True), y.ticks(), paths)


def _paths(trace: Trace, row: int, x: Axis, y: Axis) -> dict[str, str]:
    curve, marks = trace.curve, FRAME.bottom + 5 + 6 * (row % 3)
    points = [f"{x.place(s)} {y.place(v)}" for s, v in zip(curve.steps, curve.values, strict=True)]
    nonfinite = [] if curve.first_nonfinite is None else [curve.first_nonfinite]
    shapes = {
        "restart": [f"M{at} {FRAME.top}V{FRAME.bottom}" for at in _columns(x, trace.restarts)],
        "checkpoint": [f"M{at} {marks}l3 5h-6z" for at in _columns(x, trace.checkpoints)],
        "nonfinite": [f"M{at - 4} {FRAME.top - 4}l8 8m0-8l-8 8" for at in _columns(x, nonfinite)],
        "curve": [f"M{'L'.join(points)}"] if points else [],
        "dots": [f"M{point}h0" for point in points] if len(points) <= _DOTTED_UP_TO else [],
    }
    return {kind: "".join(parts) for kind, parts in shapes.items()}


def _columns(x: Axis, steps: Iterable[int]) -> list[float]:
    """Where to mark `steps`. Marks that would cover each other are drawn once."""
    return sorted({at // 4: at for at in map(x.place, steps)}.values())
