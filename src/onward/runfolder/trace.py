"""RUN/trace.bin: what each step computed, for a resume to compare its redone steps with."""

import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import starmap
from pathlib import Path
from typing import BinaryIO, NamedTuple

_NAME = "trace.bin"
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


def read_row(run_dir: Path, step: int) -> Row | None:
    """That step's row, if the trace has it. This only reads, so the run may be live."""
    with suppress(OSError, struct.error), (run_dir / _NAME).open("rb") as file:
        file.seek((step - 1) * _ROW.size)
        row = Row._make(_ROW.unpack(file.read(_ROW.size)))
        return row if row.conditions else None
    return None


class TraceFile:
    """Step N is row N − 1. Unlike a StepFile it isn't rewound: redone steps overwrite theirs.

    No result depends on it, so it is never flushed to disk, and failing to write it is no error.
    """

    def __init__(self, run_dir: Path, stack: ExitStack) -> None:
        """It stays open until `stack` closes, since opening it costs a fifth of a small step."""
        self._path = run_dir / _NAME
        self._file: BinaryIO | None = None
        with suppress(OSError):
            self._path.touch()
            self._file = stack.enter_context(self._path.open("r+b", buffering=0))

    def rows_after(self, step: int) -> Iterator[Row]:
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(step * _ROW.size)
            while data := file.read(_ROWS_A_READ * _ROW.size):
                whole = data[: len(data) - len(data) % _ROW.size]
                yield from map(Row._make, _ROW.iter_unpack(whole))

    def write_after(self, step: int, rows: Iterable[tuple[float, float, float, int]]) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.seek(step * _ROW.size)
                self._file.write(b"".join(starmap(_ROW.pack, rows)))

    def end_at(self, step: int) -> None:
        if self._file is not None:
            with suppress(OSError):
                self._file.truncate(min(self._file.seek(0, os.SEEK_END), step * _ROW.size))
