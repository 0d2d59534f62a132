"""The page itself. Whatever comes from a run folder passes through `escape`."""

import hashlib
import json
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from importlib.resources import files
from itertools import groupby
from typing import Any

from onward import __version__
from onward.report.chart import Trace, draw, run_class
from onward.report.curves import MAX_KEYS, Curve
from onward.report.pictures import Series
from onward.status import Status
from onward.text.formatting import format_duration, format_number

_POINTS_ON_THE_PAGE, _FEWEST_POINTS, _MOST_POINTS = 60_000, 20, 700
_MAX_CELL_CHARACTERS = 2000
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_FIRST_GROUPS, _LAST_GROUP = ("train", "validation"), "performance"


@dataclass
class RunView:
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
    style, script = (
        files(__package__).joinpath(n).read_text("utf-8") for n in ("page.css", "page.js")
    )
    # The page may load nothing, and run no script but this one.
    digest = b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"{_POLICY}; script-src 'sha256-{digest}'"
    title = escape(", ".join(run.name for run in runs) if len(runs) <= 3 else f"{len(runs)} runs")
    return "\n".join(
        [
            '<!doctype html><html lang="en"><head><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{title} · Onward</title><style>{style}</style></head><body>",
            f"<h1>{title}</h1>",
            *_overview(runs),
            *_differences(runs),
            *_charts(runs),
            *_pictures(runs),
            *_details(runs),
            f"<footer>Written by Onward {__version__}</footer>",
            f'<div id="readout" hidden></div><script>{script}</script></body></html>\n',
        ]
    )


def _cell(value: object) -> str:
    text = str(value)
    return escape(text if len(text) <= _MAX_CELL_CHARACTERS else f"{text[:_MAX_CELL_CHARACTERS]}…")


def _name(index: int, run: RunView) -> str:
    return f'<i class="{run_class(index)}"></i>{escape(run.name)}'


def _table(name: str, head: Iterable[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML already. Each row's first is its heading."""
    top = "".join(f"<th>{cell}</th>" for cell in head)
    body = "".join(
        f"<tr><th>{first}</th>{''.join(f'<td>{cell}</td>' for cell in rest)}</tr>"
        for first, *rest in rows
    )
    return (
        f'<div class="scroll"><table id="{name}"><thead><tr>{top}</tr></thead>'
        f"<tbody>{body}</tbody></table></div>"
    )


def _by_run(name: str, runs: Sequence[RunView], columns: Sequence[dict[str, str]]) -> str:
    """A table with a column for each run, and a row for each label that any of them has."""
    labels = dict.fromkeys(label for column in columns for label in column)
    rows = [[_cell(key), *(_cell(column.get(key, "–")) for column in columns)] for key in labels]
    return _table(name, ["", *(_name(*entry) for entry in enumerate(runs))], rows)


def _overview(runs: Sequence[RunView]) -> Iterator[str]:
    rows = []
    for index, run in enumerate(runs):
        status, best = run.status, "–"
        if found := status.best:
            best = f"{found['metric']} {format_number(found['value'])} at step {found['step']}"
        facts = (
            status.headline(),
            best,
            status.restarts,
            format_duration(sum(status.seconds.values())),
        )
        switch = f'<input type="checkbox" checked data-shows="{index}">' * (len(runs) > 1)
        rows.append([f"<label>{switch}{_name(index, run)}</label>", *map(_cell, facts)])
    yield _table("runs", ["Run", "State", "Best", "Restarts", "Time"], rows)


def _settings(run: RunView) -> dict[str, str]:
    """As YAML would spell them, so that the text "1" and the number 1 differ on the page too."""
    return {
        key: json.dumps(value, ensure_ascii=False, default=str)
        for key, value in run.settings.items()
    }


def _differences(runs: Sequence[RunView]) -> Iterator[str]:
    if len(runs) == 1:
        return
    columns = [_settings(run) for run in runs]
    keys = {key for column in columns for key in column} - {"run_dir"}
    differing = {key for key in keys if len({column.get(key) for column in columns}) > 1}
    yield "<h2>Config differences</h2>"
    if differing:
        shown = [{key: column[key] for key in column if key in differing} for column in columns]
        yield _by_run("differences", runs, shown)
    else:
        yield '<p class="note">None, apart from the run folder.</p>'


def _group(key: str) -> tuple[int, str]:
    group = key.partition("/")[0] if "/" in key else ""
    if group in _FIRST_GROUPS:  # Together, so that the two losses are seen side by side.
        return 0, "Curves"
    return (2, group) if group == _LAST_GROUP else (1, group or "other")


def _place(key: str) -> tuple[object, ...]:
    name = key.partition("/")[2]
    return _group(key), name != "loss", name, key


def _charts(runs: Sequence[RunView]) -> Iterator[str]:
    logged = dict.fromkeys(key for run in runs for key in run.curves)
    keys = sorted([*logged][:MAX_KEYS], key=_place)
    if not keys:
        yield '<h2>Curves</h2><p class="note">Nothing has been logged yet.</p>'
        return
    curves = [run.curves[key] for run in runs for key in keys if key in run.curves]
    points = min(max(_POINTS_ON_THE_PAGE // len(curves), _FEWEST_POINTS), _MOST_POINTS)
    for curve in curves:
        curve.thin(points)
    ends = [max(curve.steps, default=0) for curve in curves]
    last_step = max(*ends, *(run.status.step for run in runs))
    marks = [(run.restarts, run.saves) for run in runs]
    legend = '<span class="note">┆ restart &nbsp; ▲ checkpoint</span>'
    for (_, group), members in groupby(keys, _group):
        yield f'<h2>{escape(group)}{legend}</h2><div class="cards">'
        legend = ""
        for key in members:
            having = [(index, run) for index, run in enumerate(runs) if key in run.curves]
            yield draw(key, [Trace(i, run.curves[key], *marks[i]) for i, run in having], last_step)
        yield "</div>"
    if len(logged) > MAX_KEYS:
        yield f'<p class="note">Only the first {MAX_KEYS:,} keys are drawn.</p>'


def _pictures(runs: Sequence[RunView]) -> Iterator[str]:
    titles = sorted({title for run in runs for title in run.pictures})
    if not titles:
        return
    yield '<h2>Pictures</h2><div class="cards wide">'
    left_out = 0
    for title in titles:
        for index, run in enumerate(runs):
            series = run.pictures.get(title, Series())
            left_out += len(series.files) - len(series.shown)
            if series.shown:
                yield _picture(title, _name(index, run) if len(runs) > 1 else "", series)
    yield "</div>"
    if left_out:
        yield f'<p class="note">{left_out:,} more in results/ are not shown.</p>'


def _picture(title: str, owner: str, series: Series) -> str:
    steps = sorted(series.shown)
    images = "".join(
        f'<img alt="{escape(title)} at step {step}" data-step="{step}"'
        f"{' hidden' * (step != steps[-1])} "
        f'src="data:image/png;base64,{b64encode(series.shown[step]).decode()}">'
        for step in steps
    )
    last = len(steps) - 1
    slider = f'<input type="range" aria-label="step" max="{last}" value="{last}">' * (last > 0)
    return (
        f'<figure class="picture"><figcaption><span>{escape(title)}</span><label>{owner}</label>'
        f"</figcaption>{images}<p><output>step {steps[-1]}</output>{slider}</p></figure>"
    )


def _details(runs: Sequence[RunView]) -> Iterator[str]:
    statuses = [run.status for run in runs]
    last = [
        {
            key: "not finite" if found["value"] is None else format_number(found["value"])
            for key, found in [*status.last.items()][:MAX_KEYS]
        }
        for status in statuses
    ]
    for title, name, columns in (
        ("Last figures", "last", last),
        ("Training record", "record", [*map(_record, statuses)]),
        ("Restarts and time", "time", [*map(_history, statuses)]),
        ("Config", "config", [*map(_settings, runs)]),
    ):
        if any(columns):
            yield f"<h2>{title}</h2>{_by_run(name, runs, columns)}"


def _record(status: Status) -> dict[str, str]:
    return {
        key.replace("_", " "): f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
        for key, value in (status.record or {}).items()
    }


def _history(status: Status) -> dict[str, str]:
    facts = status.facts()
    return {
        "checkpoints kept": facts["checkpoints"][0],
        "restarts": facts["restarts"][0],
        "work redone": facts.get("work redone", ["none"])[0],
        **{f"time: {name}": format_duration(spent) for name, spent in status.seconds.items()},
    }
