"""Naming the source or the file in which two runs' data differ."""

from collections.abc import Callable, Mapping
from typing import Any

from onward.errors import some


def _files(saved: Mapping[str, str], now: Mapping[str, str], where: str = "") -> list[str]:
    fates = {
        "changed": [name for name in saved if now.get(name, saved[name]) != saved[name]],
        "missing": [name for name in saved if name not in now],
        "new": [name for name in now if name not in saved],
    }
    return [
        f"the token file{'s' * (len(names) > 1)} {some(names)}{where} "
        f"{'are' if len(names) > 1 else 'is'} {fate}"
        for fate, names in fates.items()
        if names
    ]


def _files_by_source(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [
        change
        for path in {**saved, **now}
        for change in _files(saved.get(path, {}), now.get(path, {}), f" of the source {path!r}")
    ]


def _lengths(saved: Mapping[str, int], now: Mapping[str, int]) -> list[str]:
    def change(path: str) -> str:
        if path in saved and path in now:
            return f"had {saved[path]} examples and now has {now[path]}"
        return "is missing" if path in saved else "is new"

    changed = [path for path in {**saved, **now} if saved.get(path) != now.get(path)]
    return [f"the source {path!r} {change(path)}" for path in changed]


def _weights(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    def shown(stages: Any) -> str:
        return f"{stages[0][1] if len(stages) == 1 else dict(stages)!s:.300}"

    return [
        f"the weights of the mixture{f' {path!r}' if path else ''} were {shown(saved[path])} and "
        f"are now {shown(now[path])}"
        for path in saved
        if path in now and saved[path] != now[path]
    ]


DESCRIBED_BY_PART: dict[str, Callable[[Any, Any], list[str]]] = {
    "files": _files,
    "source_files": _files_by_source,
    "source_lengths": _lengths,
    "weights": _weights,
}
"""By a key of a run's identity, the function that says how its saved and present values differ."""
