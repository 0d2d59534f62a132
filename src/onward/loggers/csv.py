"""The log as a table."""

import csv
import io
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from onward.files import replace_file
from onward.loggers.base import Logger
from onward.loggers.source import Source

if TYPE_CHECKING:
    from onward.callbacks.run import Run

# Where the decimal mark is a comma, a spreadsheet also starts a cell after a semicolon.
_FORMULA = re.compile(r"^(?=[\t\r])|(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[=+\-@＝＋－＠])")


class CSVLogger(Logger):
    """Writes a row for each logged step and a column for each key.

    Args:
        path: the file, by default RUN/metrics.csv. Each start writes it anew from the log.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._given = None if path is None else Path(path)
        self._file: BinaryIO | None = None

    def start(self, run: "Run") -> None:
        source = Source(run)
        self._path = source.place(self._given, "metrics.csv")
        self._columns: dict[str, None] = {}
        self._replace(iter([self._header()]))
        for step, values in source.lines_after(-1):
            self._add_row(step, values)
        self._flush()

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._add_row(step, values)
        self._flush()

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _add_row(self, step: int, values: Mapping[str, float]) -> None:
        if not values.keys() <= self._columns.keys():
            self._widen(self._columns | dict.fromkeys(values))
        cells = [_cell(values[key]) if key in values else "" for key in self._columns]
        assert self._file is not None
        self._file.write(f"{step},{','.join(cells)}\n".encode())

    def _widen(self, columns: dict[str, None]) -> None:
        before, rows_start = self._columns, len(self._header())
        ending = b"," * (len(columns) - len(before)) + b"\n"

        def lines() -> Iterator[bytes]:
            yield self._header()
            with self._path.open("rb") as old:
                old.seek(rows_start)
                yield from (row[:-1] + ending for row in old)

        self._columns = columns
        try:
            self._replace(lines())
        except OSError:  # The old table stands, and the next row with these keys tries again.
            self._columns, self._file = before, self._path.open("ab")
            raise

    def _replace(self, lines: Iterator[bytes]) -> None:
        self.close()
        replace_file(self._path, lines, flush=False)
        self._file = self._path.open("ab")

    def _flush(self) -> None:
        assert self._file is not None
        self._file.flush()

    def _header(self) -> bytes:
        text = io.StringIO()
        csv.writer(text).writerow(["step", *(_FORMULA.sub("'", key) for key in self._columns)])
        return text.getvalue().removesuffix("\r\n").encode(errors="backslashreplace") + b"\n"


def _cell(value: float) -> str:
    # The log keeps no infinities, and a spreadsheet would take -inf for a formula.
    return str(value) if math.isfinite(value) else "NaN"
