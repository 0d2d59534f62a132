"""The pictures, texts and histograms in results/: as many as fit a budget, spread over the run."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from onward.checkpoint.naming import STEP_NAME
from onward.errors import CheckpointError
from onward.runfolder.histogram import Histogram
from onward.runfolder.media import SUFFIXES, Kind, folder_of
from onward.stand_ins import bring

_STEP = re.compile(rf"[-_.]?{STEP_NAME.pattern}")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PICTURE_BYTES, _TEXT_BYTES = 8 * 2**20, 20_000


@dataclass
class Series:
    """The files whose paths differ only in their step."""

    title: str
    files: dict[int, Path] = field(default_factory=dict)
    shown: dict[int, Any] = field(default_factory=dict)

    @property
    def left_out(self) -> int:
        return len(self.files) - len(self.shown)


def _picture(content: bytes) -> bytes | None:
    return content if content.startswith(_PNG_SIGNATURE) else None


def _text(content: bytes) -> str:
    ending = "\n[The rest is in results/.]" if len(content) > _TEXT_BYTES else ""
    return content[:_TEXT_BYTES].decode(errors="replace") + ending


class _Reader(NamedTuple):
    below: str
    """Where in results/ to look. Any PNG is a picture, but not any JSON is a histogram."""
    bytes_on_the_page: int
    bytes_of_a_file: int
    """How much of one is read. A picture that would be cut is over the budget."""
    decode: Callable[[bytes], Any]


_READERS: dict[Kind, _Reader] = {
    "image": _Reader("", _PICTURE_BYTES, _PICTURE_BYTES + 1, _picture),
    "text": _Reader("", 2 * 2**20, _TEXT_BYTES + 1, _text),
    "histogram": _Reader(folder_of("histogram"), 2 * 2**20, 2**16, Histogram.decode),
}


def gather_results(results: Path, share: float) -> dict[Kind, list[Series]]:
    """`share` is this run's part of the page's budgets."""
    found = {kind: _find(results, kind) for kind in _READERS}
    for kind, reader in _READERS.items():
        _read(found[kind], reader, int(share * reader.bytes_on_the_page), results.resolve())
    return found


def _find(results: Path, kind: Kind) -> list[Series]:
    found: dict[str, Series] = {}
    for path in sorted((results / _READERS[kind].below).rglob(f"*{SUFFIXES[kind]}")):
        name = path.relative_to(results).as_posix().removesuffix(SUFFIXES[kind])
        if match := _STEP.search(name):
            parts = (
                _STEP.sub("", p).strip("-_.") if _STEP.search(p) else p for p in name.split("/")
            )
            stem = "/".join(filter(None, parts)) or "results"
            title = stem.removeprefix(f"{folder_of(kind)}/")
            found.setdefault(stem, Series(title)).files[int(match[1])] = path
    return [*found.values()]


def _read(found: list[Series], reader: _Reader, budget: int, results: Path) -> None:
    # Every series gets its newest file before any gets a second.
    wishes = [
        (turn, series, step)
        for series in found
        for turn, step in enumerate(_spread(sorted(series.files)))
    ]
    for _, series, step in sorted(wishes, key=lambda wish: wish[0]):
        path = series.files[step]
        with suppress(OSError, CheckpointError):  # A resume may have deleted it meanwhile.
            # A page gets passed around, so a link must not pull in a file from elsewhere.
            if not (path.is_file() and path.resolve().is_relative_to(results)):
                continue
            bring(path)
            if min(path.stat().st_size, reader.bytes_of_a_file) > budget:
                continue
            with path.open("rb") as file:
                content = file.read(reader.bytes_of_a_file)
            if (decoded := reader.decode(content)) is not None:
                series.shown[step] = decoded
                budget -= len(content)


def _spread(steps: list[int]) -> list[int]:
    """The last, the first, the middle one, and so on into the gaps."""
    eighths = (8, 0, 4, 2, 6, 1, 3, 5, 7)
    return [*dict.fromkeys(steps[round(n * (len(steps) - 1) / 8)] for n in eighths)]
