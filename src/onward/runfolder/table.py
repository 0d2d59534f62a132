"""A CSV file with a row for each step and a column for each name."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from onward.files import replace_file
from onward.runfolder.stepfile import MAX_LINE_BYTES, LineFile

_ROW = re.compile(rb'"?([0-9]{1,18})"?,')
_ROWS_AT_ONCE = 1000


class Table(LineFile):
    """Its cells are numbers, so a row is a line. Only the header may need quotes."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._columns: dict[str, None] = {}

    def read_header(self) -> bool:
        """Whether the file is there, and is such a table."""
        if not self.path.exists():
            return False
        with self.path.open("rb") as file:
            try:
                names = next(csv.reader(_text_lines(file)), [])
            except (csv.Error, UnicodeDecodeError):
                return False
            if names[:1] != ["step"] or len(set(names[1:])) < len(names[1:]):
                return False
            self._columns, self.start = dict.fromkeys(names[1:]), file.tell()
        return True

    def clear(self) -> None:
        self._replace({}, [])

    def _parse(self, line: bytes) -> tuple[int, bytes] | None:
        match = _ROW.match(line)
        return (int(match[1]), line.rstrip(b"\r\n")) if match else None

    def row(self, step: int, cells: Mapping[str, str]) -> bytes:
        return f"{step},{','.join([cells.get(name, '') for name in self._columns])}".encode()

    def add(self, rows: Iterable[tuple[int, Mapping[str, str]]], *, flush: bool = False) -> None:
        pending: list[bytes] = []
        for step, cells in rows:
            is_wider = not cells.keys() <= self._columns.keys()
            if is_wider or len(pending) == _ROWS_AT_ONCE:
                self.append(b"".join(pending))
                pending.clear()
            if is_wider:
                self._widen(self._columns | dict.fromkeys(cells))
            pending.append(self.row(step, cells) + b"\n")
        self.append(b"".join(pending), flush=flush)

    def _widen(self, columns: dict[str, None]) -> None:
        ending = b"," * (len(columns) - len(self._columns)) + b"\n"

        def rows() -> Iterator[bytes]:
            with self.path.open("rb") as old:
                old.seek(self.start)
                yield from (row.rstrip(b"\r\n") + ending for row in old)

        self._replace(columns, rows())

    def _replace(self, columns: dict[str, None], rows: Iterable[bytes]) -> None:
        """If this fails, the old table stands."""
        text = io.StringIO()
        csv.writer(text).writerow(["step", *columns])
        header = text.getvalue().removesuffix("\r\n").encode() + b"\n"
        replace_file(self.path, chain([header], rows))
        self._columns, self.start = columns, len(header)


def _text_lines(file: BinaryIO) -> Iterator[str]:
    return (line.decode("utf-8-sig") for line in iter(partial(file.readline, MAX_LINE_BYTES), b""))
