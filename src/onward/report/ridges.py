"""A histogram at several steps, as rows that share an axis. The newest is in front."""

from collections.abc import Mapping
from dataclasses import dataclass

from onward.report.axis import Axis
from onward.report.chart import FRAME
from onward.runfolder.histogram import Histogram

_OVERLAP = 1.2  # A row's height, in gaps between rows.


@dataclass
class Ridge:
    step: int
    base: float
    path: str


@dataclass
class Ridges:
    ticks: list[tuple[float, str]]
    ridges: list[Ridge]


def lay_out_ridges(by_step: Mapping[int, Histogram]) -> Ridges:
    edges = [edge for histogram in by_step.values() for edge in histogram.edges]
    x = Axis(edges, FRAME.left, FRAME.right)
    gap = (FRAME.bottom - FRAME.top) / (len(by_step) - 1 + _OVERLAP)
    ridges = []
    for row, step in enumerate(sorted(by_step)):
        base = round(FRAME.top + gap * (row + _OVERLAP))
        ridges.append(Ridge(step, base, _outline(by_step[step], x, base, gap * _OVERLAP)))
    return Ridges(x.ticks() if edges else [], ridges)


def _outline(histogram: Histogram, x: Axis, base: float, height: float) -> str:
    places, peak = [*map(x.place, histogram.edges)], max(histogram.counts, default=0)
    bars = "".join(
        f"H{left}V{round(base - height * (count / peak), 1)}"
        for left, count in zip(places, histogram.counts, strict=False)
    )
    closing = f"H{places[-1]}V{base}" if places else ""
    return f"M{FRAME.left} {base}{bars}{closing}H{FRAME.right}"
