"""What the page shows, handed to the templates, which escape it."""

import hashlib
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import groupby
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from onward import __version__
from onward.report import tables
from onward.report.chart import FRAME, Chart, Trace, lay_out
from onward.report.curves import MAX_KEYS, Curve
from onward.report.pictures import Series
from onward.status import Status
from onward.text.formatting import format_duration, format_number

_POINTS_ON_THE_PAGE, _FEWEST_POINTS, _MOST_POINTS = 60_000, 20, 700
_MAX_CELL_CHARACTERS = 2000
_FIRST_GROUPS, _LAST_GROUP = ("train", "validation"), "performance"


@dataclass
class RunView:
    index: int
    name: str
    status: Status
    settings: dict[str, Any]
    curves: dict[str, Curve]
    pictures: dict[str, Series]

    @property
    def restarts(self) -> list[int]:
        return [attempt.first_step for attempt in self.status.attempts[1:]]

    @property
    def saves(self) -> list[int]:
        """The steps of its checkpoints, those pruned since included."""
        saved = {step for attempt in self.status.attempts for step in attempt.checkpoints}
        return sorted(
            step for step in saved | {*self.status.checkpoints} if step <= self.status.step
        )


def render(runs: Sequence[RunView]) -> str:
    script = files(__package__).joinpath("templates/page.js").read_text("utf-8")
    logged = [*dict.fromkeys(key for run in runs for key in run.curves)]
    titles = sorted({title for run in runs for title in run.pictures})
    pictures = [(t, run, run.pictures[t]) for t in titles for run in runs if t in run.pictures]
    settings = [run.settings for run in runs]
    page = _templates().get_template("page.html")
    return page.render(
        runs=runs,
        differences=tables.differences(settings),
        charts=_charts(runs, logged[:MAX_KEYS]),
        logged_keys=len(logged),
        max_keys=MAX_KEYS,
        pictures=pictures,
        pictures_left_out=sum(len(series.files) - len(series.shown) for *_, series in pictures),
        details=tables.details([run.status for run in runs], settings),
        version=__version__,
        script=script,
        script_digest=_base64(hashlib.sha256(script.encode()).digest()),
    )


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
        number=format_number,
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
    for curve in curves:
        curve.thin(min(max(_POINTS_ON_THE_PAGE // len(curves), _FEWEST_POINTS), _MOST_POINTS))
    ends = [max(curve.steps, default=0) for curve in curves]
    last_step = max(1, *ends, *(run.status.step for run in runs))
    marks = [(run.restarts, run.saves) for run in runs]

    def chart(key: str) -> Chart:
        having = [run for run in runs if key in run.curves]
        traces = [Trace(run.index, run.curves[key], *marks[run.index]) for run in having]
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
