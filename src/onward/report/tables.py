"""The tables that have a column for each run."""

from collections.abc import Iterable, Sequence
from typing import Any

from onward.report.curves import MAX_KEYS, SKIPPED
from onward.status.run import Status, format_value
from onward.status.sweep import differing_keys, spell, without_repeats
from onward.text.formatting import format_duration

Rows = dict[str, list[str]]
"""For each label, the cells of its row."""


def differences(settings: Sequence[dict[str, Any]]) -> Rows:
    rows = _side_by_side(map(_spelled, settings))
    return {key: rows[key] for key in without_repeats(differing_keys(settings), settings)}


def details(statuses: Sequence[Status], settings: Sequence[dict[str, Any]]) -> dict[str, Rows]:
    return {
        "last": _side_by_side(map(_last_figures, statuses)),
        "record": _side_by_side(map(_record, statuses)),
        "time": _side_by_side(map(_history, statuses)),
        "config": _side_by_side(map(_spelled, settings)),
    }


def _side_by_side(by_run: Iterable[dict[str, str]]) -> Rows:
    """A row for each label that any of the runs has."""
    columns = [*by_run]
    labels = dict.fromkeys(label for column in columns for label in column)
    return {label: [column.get(label, "–") for column in columns] for label in labels}


def _spelled(settings: dict[str, Any]) -> dict[str, str]:
    return {key: spell(value) for key, value in settings.items()}


def _last_figures(status: Status) -> dict[str, str]:
    return {
        key: format_value(found["value"])
        for key, found in [*status.last.items()][:MAX_KEYS]
        if key != SKIPPED
    }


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
