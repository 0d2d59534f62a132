"""The log as a table."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from onward.loggers.base import Logger
from onward.loggers.source import Source
from onward.runfolder.stepfile import Cut
from onward.runfolder.table import Table

if TYPE_CHECKING:
    from onward.callbacks.run import Run

# Where the decimal mark is a comma, a spreadsheet also starts a cell after a semicolon.
_FORMULA = re.compile(r"^(?=[\t\r])|(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[=+\-@＝＋－＠])")


class CSVLogger(Logger):
    """Copies the log to a CSV file, with a row for each logged step and a column for each key.

    Args:
        path: the file, by default RUN/metrics.csv. One that doesn't agree with the log is set
            aside, and written anew.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._given = None if path is None else Path(path)

    def start(self, run: "Run") -> None:
        source = Source(run)
        self._table = table = Table(source.place(self._given, "metrics.csv"))
        self._names: dict[str, str] = {}
        self._taken: set[str] = set()
        cut = self._find_cut(source, run.step)
        if cut is None or cut.last is None:
            table.clear()
        else:
            table.rewind(cut)
        missing = source.lines_after(-1 if cut is None else cut.last_step)
        table.add((step, self._cells(values)) for step, values in missing)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._table.add([(step, self._cells(values))])

    def _find_cut(self, source: Source, step: int) -> Cut | None:
        """Where the table can be continued, or None if the log gives a better one. First the file
        is set aside, if it has anything that is not just the log's."""
        table = self._table
        if not (source.has_past() and table.read_header()):
            source.set_aside(table.path)
            return None
        cut = table.find_cut(step)
        if not table.is_ended(cut) and source.line_at(cut.last_step)[1] is not None:
            cut = table.find_cut(cut.last_step)  # A power cut may have taken its last digits.
        rows, (lines, values) = table.count_before(cut), source.line_at(cut.last_step)
        if values is None:  # With more rows than the log has lines, it is the only copy of some.
            agrees = cut.last is None or rows > lines
        else:
            agrees = cut.last == table.row(cut.last_step, self._cells(values))
        if cut.foreign or not agrees or source.is_in_doubt():
            source.set_aside(table.path)
        return cut if agrees and rows >= lines else None

    def _cells(self, values: Mapping[str, float]) -> dict[str, str]:
        # The log keeps no infinities, and a spreadsheet would take -inf for a formula.
        return {
            self._names.get(key) or self._name(key): str(value) if math.isfinite(value) else "NaN"
            for key, value in values.items()
        }

    def _name(self, key: str) -> str:
        """The name of a key's column, which no other key has."""
        if key not in self._names:
            name = _FORMULA.sub("'", key).encode(errors="backslashreplace").decode()
            while name in self._taken:
                name = "'" + name
            self._names[key] = name
            self._taken.add(name)
        return self._names[key]
