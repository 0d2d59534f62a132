"""RUN/trace.bin: what each step computed, for a resume to compare its redone steps with."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import starmap
from pathlib import Path
from typing import NamedTuple

from onward.runfolder.lock import Lock

_ROW = struct.Struct("<dddQ")
_ROWS_A_READ = 4096
NO_NORM = -1.0


class Row(NamedTuple):
    loss: float
    """The step's loss times its weight."""
    norm: float
    rate: float
    conditions: int
    """Only rows with the same number promise the same bits. 0 marks a step that is missing."""


class TraceFile:
    """Step N is row N − 1. Unlike a StepFile it isn't rewound: redone steps overwrite theirs.

    No result depends on it, so it is never flushed to disk, and failing to write it is no error.
    """

    def __init__(self, run_dir: Path) -> None:
        self._path, self._lock = run_dir / "trace.bin", Lock(run_dir)

    def rows_after(self, step: int) -> Iterator[Row]:
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(step * _ROW.size)
            while data := file.read(_ROWS_A_READ * _ROW.size):
                whole = data[: len(data) - len(data) % _ROW.size]
                yield from map(Row._make, _ROW.iter_unpack(whole))

    def write_after(self, step: int, rows: Iterable[tuple[float, float, float, int]]) -> None:
        with suppress(OSError), self._path.open("r+b", buffering=0) as file:
            self._lock.check()
            file.seek(step * _ROW.size)
            file.write(b"".join(starmap(_ROW.pack, rows)))

    def end_at(self, step: int) -> None:
        with suppress(OSError), self._path.open("ab") as file:
            file.truncate(min(file.tell(), step * _ROW.size))
