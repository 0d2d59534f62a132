"""What the page shows, handed to the templates, which escape it."""

import hashlib
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from itertools import groupby
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from onward import __version__
from onward.report import tables
from onward.report.chart import DOTTED_UP_TO, FRAME, MARKS, Chart, Trace, lay_out
from onward.report.curves import MAX_KEYS, Curve
from onward.report.marks import list_steps, spread_out
from onward.report.results import Series
from onward.report.ridges import lay_out_ridges
from onward.runfolder.media import SUFFIXES, Kind
from onward.status import Status
from onward.status.sweep import in_natural_order
from onward.text.formatting import format_duration, format_number

_POINTS_ON_THE_PAGE, _FEWEST_POINTS, _MOST_POINTS = 60_000, 20, 700
_WHOLE_POINTS_ON_THE_PAGE, _MOST_WHOLE_POINTS = 200_000, 16_000
_SCRIPTS = ("axis.js", "charts.js", "page.js")
_MAX_CELL_CHARACTERS = 2000
_FIRST_GROUPS, _LAST_GROUP = ("train", "validation"), "performance"


@dataclass
class RunView:
    index: int
    name: str
    status: Status
    settings: dict[str, Any]
    curves: dict[str, Curve]
    skipped: Sequence[int]
    results: dict[Kind, list[Series]]

    @cached_property
    def marks(self) -> dict[str, list[int]]:
        """The steps to mark on its curves, by kind. Checkpoints that were pruned since count."""
        status = self.status
        saved = {step for attempt in status.attempts for step in attempt.checkpoints}
        steps = {
            "restart": [attempt.first_step for attempt in status.attempts[1:]],
            "fork": [fork.step for fork in status.lineage],
            "skipped": self.skipped,
            "checkpoint": [step for step in saved | {*status.checkpoints} if step <= status.step],
        }
        return {kind: spread_out(found) for kind, found in steps.items()}


def render(runs: Sequence[RunView]) -> str:
    templates = files(__package__).joinpath("templates")
    script = "".join(templates.joinpath(name).read_text("utf-8") for name in _SCRIPTS)
    logged = [*dict.fromkeys(key for run in runs for key in run.curves)]
    settings = [run.settings for run in runs]
    page = _templates().get_template("page.html")
    return page.render(
        runs=runs,
        differences=tables.differences(settings),
        charts=_charts(runs, logged[:MAX_KEYS]),
        marked={kind for run in runs for kind, steps in run.marks.items() if steps},
        drawing={
            "frame": vars(FRAME),
            "shapes": MARKS,
            "dottedUpTo": DOTTED_UP_TO,
            "marks": [run.marks for run in runs],
        },
        logged_keys=len(logged),
        max_keys=MAX_KEYS,
        results={kind: _series(runs, kind) for kind in SUFFIXES},
        details=tables.details([run.status for run in runs], settings),
        version=__version__,
        script=script,
        script_digest=_base64(hashlib.sha256(script.encode()).digest()),
    )


def _series(runs: Sequence[RunView], kind: Kind) -> list[tuple[RunView, Series]]:
    """Those of one title are side by side."""
    found = [(run, series) for run in runs for series in run.results[kind]]
    return sorted(found, key=lambda pair: in_natural_order(pair[1].title))


def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.globals["frame"] = FRAME
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters.update(
        base64=_base64,
        cut=_cut,
        duration=format_duration,
        list_steps=list_steps,
        number=format_number,
        ridges=lay_out_ridges,
        thousands="{:,}".format,
    )
    return templates


def _base64(data: bytes) -> str:
    return b64encode(data).decode()


def _cut(value: object) -> str:
    text = str(value)
    return text if len(text) <= _MAX_CELL_CHARACTERS else f"{text[:_MAX_CELL_CHARACTERS]}…"


def _charts(runs: Sequence[RunView], keys: list[str]) -> list[tuple[str, list[Chart]]]:
    """A chart for each key, under the headings of their groups."""
    curves = [run.curves[key] for run in runs for key in keys if key in run.curves]
    count = len(curves) or 1
    points = min(max(_POINTS_ON_THE_PAGE // count, _FEWEST_POINTS), _MOST_POINTS)
    whole_up_to = min(_WHOLE_POINTS_ON_THE_PAGE // count, _MOST_WHOLE_POINTS)
    ends = [max(curve.steps, default=0) for curve in curves]
    last_step = max(1, *ends, *(run.status.step for run in runs))

    def trace(run: RunView, curve: Curve) -> Trace:
        drawn = curve.thinned(points)
        is_whole = len(curve.steps) <= whole_up_to and not curve.counts
        return Trace(run.index, drawn, curve if is_whole else drawn, run.marks)

    def chart(key: str) -> Chart:
        traces = [trace(run, run.curves[key]) for run in runs if key in run.curves]
        return lay_out(key, traces, last_step)

    groups = groupby(sorted(keys, key=_place), _group)
    return [(heading, [*map(chart, members)]) for (_, heading), members in groups]


def _group(key: str) -> tuple[int, str]:
    group = key.partition("/")[0] if "/" in key else ""
    if group in _FIRST_GROUPS:  # Together, so that the two losses are seen side by side.
        return 0, "Curves"
    return (2, group) if group == _LAST_GROUP else (1, group or "other")


def _place(key: str) -> tuple[object, ...]:
    name = key.partition("/")[2]
    return _group(key), name != "loss", name, key
