"""Many runs as a table, with a row for each."""

import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePath
from typing import Any

from rich.cells import cell_len

from onward.errors import InputError, OnwardError, some, suggest
from onward.location import Given, Location
from onward.runfolder.reading import read_settings, reading_run
from onward.status.run import STATUS, Status, format_value, status_of
from onward.status.sweep import (
    differing_keys,
    find_runs,
    in_natural_order,
    short_names,
    spell,
    without_repeats,
)
from onward.storage.copies import local_run
from onward.text.formatting import format_duration, printable

MAX_RUNS = 10_000
_MOST_SETTINGS, _MOST_LOSSES, _WIDEST_SETTING = 8, 4, 32
_OWN_COLUMNS = ("run", "state", "step", "best", "restarts", "time")
_LOSS = re.compile(r"(train|validation)/([^/]+/)?loss")
_NOTHING = "-"


@dataclass
class Row:
    name: str
    path: Location
    status: Status | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    error: str = ""
    """Why its status, or else its config, could not be read."""

    def value(self, key: str) -> Any:
        """What it is sorted by: one of the table's own columns, a logged key or a setting."""
        if key == "run":
            return self.name
        if (status := self.status) is None:
            return None
        own = {
            "state": status.state,
            "step": status.step,
            "best": status.best and status.best["value"],
            "restarts": status.restarts,
            "time": sum(status.seconds.values()),
        }
        if key in own:
            return own[key]
        return status.last[key]["value"] if key in status.last else self.settings.get(key)


@dataclass
class Table:
    rows: list[Row]
    sorted_by: str | None = None

    @property
    def _statuses(self) -> list[Status]:
        return [row.status for row in self.rows if row.status is not None]

    @property
    def _settings(self) -> list[dict[str, Any]]:
        return [row.settings for row in self.rows if not row.error]

    def to_json(self) -> str:
        keys = differing_keys(self._settings)
        return json.dumps([_as_object(row, keys) for row in self.rows])

    def __str__(self) -> str:
        settings = without_repeats(differing_keys(self._settings), self._settings)
        columns = self._columns(settings[:_MOST_SETTINGS])
        cells = [[printable(cell) for cell in (title, *rest)] for title, rest in columns]
        widths = [max(map(cell_len, column)) for column in cells]
        lines = [
            "  ".join(c + " " * (w - cell_len(c)) for c, w in zip(line, widths, strict=True))
            for line in zip(*cells, strict=True)
        ]
        notes = [f"{row.name}: {' '.join(row.error.split())}" for row in self.rows if row.error]
        if left_out := [key for key in settings[_MOST_SETTINGS:] if key != self.sorted_by]:
            notes.append(f"They also differ in {some(left_out)}. --json has them all.")
        if self.sorted_by and all(row.value(self.sorted_by) is None for row in self.rows):
            notes.append(f"No run has a value for {self.sorted_by}, so they aren't sorted.")
        return "\n".join([*map(str.rstrip, lines), *[""] * bool(notes), *map(printable, notes)])

    def _columns(self, settings: list[str]) -> list[tuple[str, list[str]]]:
        statuses, rows = self._statuses, self.rows
        logged = sorted({key for status in statuses for key in status.last})
        figures = [*filter(_LOSS.fullmatch, logged)][:_MOST_LOSSES]
        if (key := self.sorted_by) and key not in (*_OWN_COLUMNS, *figures, *settings):
            (figures if key in logged else settings).append(key)
        metrics = {status.best["metric"] for status in statuses if status.best}

        def column(title: str, cell: Callable[[Status], str]) -> tuple[str, list[str]]:
            return title, [(row.status and cell(row.status)) or _NOTHING for row in rows]

        columns = [
            ("run", [row.name for row in rows]),
            ("state", [row.status.state if row.status else "unreadable" for row in rows]),
            column("step", _progress),
            *(column(key, partial(_last, key)) for key in figures),
        ]
        if len(metrics) == 1:
            columns.append(column(f"best {min(metrics)}", lambda status: _figure(status.best)))
        elif metrics:
            columns.append(column("best", _named_best))
        columns += [(key, [_setting(row, key) for row in rows]) for key in settings]
        if any(status.lineage for status in statuses):
            columns.append(column("forked from", _origin))
        if self.sorted_by == "restarts" or any(status.restarts for status in statuses):
            columns.append(column("restarts", lambda status: str(status.restarts)))
        return [*columns, column("time", _time)]


def read_table(paths: Iterable[Given], sort: str | None = None, *, reverse: bool = False) -> Table:
    """The runs in or below `paths`. It is an error only if none of them can be read."""
    runs = find_runs(paths)
    if len(runs) > MAX_RUNS:
        raise InputError(f"A table takes up to {MAX_RUNS:,} runs, not {len(runs):,}.")
    rows = [*map(_read_row, short_names(runs), runs)]
    if not any(row.status for row in rows):
        raise InputError(" ".join(row.error for row in rows[:5]))
    if sort is not None:
        _check_key(sort, rows)
        return Table(_sorted(rows, sort, reverse), sort)
    return Table(rows[::-1] if reverse else rows)


def _read_row(name: str, path: Location) -> Row:
    row = Row(name, path)
    try:
        with local_run(path, STATUS) as folder:
            row.status = status_of(folder)
            with reading_run(folder):
                row.settings = read_settings(folder)
    except OnwardError as error:
        row.error = str(error)
    except Exception as error:  # Whatever was done to one folder, the others are still shown.
        row.error = f"Could not read {path} ({type(error).__name__}: {error})."
    return row


def _check_key(key: str, rows: Sequence[Row]) -> None:
    statuses = [row.status for row in rows if row.status]
    known = {*_OWN_COLUMNS, *(k for s in statuses for k in s.last)}
    known |= {k for row in rows for k in row.settings}
    # A live run may be yet to log it, as it is before its first validation.
    if key in known or any(status.state == "running" for status in statuses):
        return
    endings = sorted(name for name in known if name.endswith((f".{key}", f"/{key}")))
    hint = f"Did you mean {some(map(repr, endings))}?" if endings else suggest(key, known)
    raise InputError(f"--sort takes a column, a logged key or a setting, not {key!r}. {hint}")


def _sorted(rows: Sequence[Row], key: str, reverse: bool) -> list[Row]:
    """Those without a value come last, in either direction."""

    def has_value(row: Row) -> bool:
        value = row.value(key)
        return value is not None and not (isinstance(value, float) and math.isnan(value))

    ranked = sorted(filter(has_value, rows), key=lambda r: _order(r.value(key)), reverse=reverse)
    return ranked + [row for row in rows if not has_value(row)]


def _order(value: Any) -> tuple[int, Any]:
    """Any two can be compared: numbers come first, then lists, then texts."""
    if isinstance(value, int | float):
        return 0, value
    if isinstance(value, list):
        return 1, [*map(_order, value)]
    return 2, in_natural_order(str(value))


def _as_object(row: Row, keys: Sequence[str]) -> dict[str, Any]:
    unreadable = {"run_dir": str(row.path), "state": "unreadable"}
    found = json.loads(row.status.to_json()) if row.status else unreadable
    own = {key: row.settings[key] for key in keys if key in row.settings}
    settings = json.loads(spell(own), parse_constant=str)  # JSON has no NaN or infinity.
    return {"name": row.name, **found, "settings": settings, "error": row.error or None}


def _progress(status: Status) -> str:
    return f"{status.step}" + ("" if status.max_steps is None else f"/{status.max_steps}")


def _figure(found: dict[str, Any] | None) -> str:
    return "" if found is None else format_value(found["value"])


def _last(key: str, status: Status) -> str:
    return _figure(status.last.get(key))


def _named_best(status: Status) -> str:
    return f"{_figure(status.best)} {status.best['metric']}" if status.best else ""


def _setting(row: Row, key: str) -> str:
    if key not in row.settings:
        return _NOTHING
    text = spell(value := row.settings[key])
    if isinstance(value, str) and re.fullmatch(r"(?!true$|false$|null$)[A-Za-z_/][\w./-]*", value):
        text = value  # It can't be taken for anything but a text.
    half = _WIDEST_SETTING // 2 - 1
    return text if len(text) <= _WIDEST_SETTING else f"{text[:half]}..{text[-half:]}"


def _origin(status: Status) -> str:
    return "".join(f"{PurePath(fork.parent).name} at {fork.step}" for fork in status.lineage[-1:])


def _time(status: Status) -> str:
    left = "" if status.seconds_left is None else f", {format_duration(status.seconds_left)} left"
    return format_duration(sum(status.seconds.values())) + left
