"""The recorders' pictures: as many as fit in a budget, spread over the run."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from onward.checkpoint.naming import STEP_NAME

_STEP = re.compile(rf"[-_.]?{STEP_NAME.pattern}")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


@dataclass
class Series:
    """The pictures whose paths differ only in their step."""

    files: dict[int, Path] = field(default_factory=dict)
    shown: dict[int, bytes] = field(default_factory=dict)


def gather_pictures(results: Path, budget: int) -> dict[str, Series]:
    found: dict[str, Series] = {}
    for path in sorted(results.rglob("*.png")):
        name = path.relative_to(results).as_posix().removesuffix(".png")
        # A page gets passed around, so a link must not pull in a file from elsewhere.
        if (match := _STEP.search(name)) and path.resolve().is_relative_to(results.resolve()):
            parts = (part.strip("-_.") for part in _STEP.sub("", name).split("/"))
            title = "/".join(filter(None, parts)) or "results"
            found.setdefault(title, Series()).files[int(match[1])] = path
    # Every series gets its newest picture before any gets a second.
    wishes = [
        (turn, series, step)
        for series in found.values()
        for turn, step in enumerate(_spread(sorted(series.files)))
    ]
    for _, series, step in sorted(wishes, key=lambda wish: wish[0]):
        path = series.files[step]
        with suppress(OSError):  # A resume may have deleted it meanwhile.
            fits = path.is_file() and path.stat().st_size <= budget
            if fits and (data := path.read_bytes()).startswith(_PNG_SIGNATURE):
                series.shown[step] = data
                budget -= len(data)
    return found


def _spread(steps: list[int]) -> list[int]:
    """The last, the first, the middle one, and so on into the gaps."""
    eighths = (8, 0, 4, 2, 6, 1, 3, 5, 7)
    return [*dict.fromkeys(steps[round(n * (len(steps) - 1) / 8)] for n in eighths)]
