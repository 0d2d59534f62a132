"""A file that grows by a record for each step, and that a resume takes back to an earlier step.

The log, the CSV tables and TensorBoard's event files are such files. Each kind only says how its
records are found.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from onward.files import flush_to_disk, writing

MAX_LINE_BYTES = 2**26
_BLOCK_BYTES = 2**18


class Entry(NamedTuple):
    step: int | None
    """None for something that is no record, and that no kill or power cut leaves either."""
    end: int
    """The offset just past it."""
    size: int = 0
    content: Any = None


@dataclass(frozen=True)
class Cut:
    """Where a file divides into the records before a step, and the rest."""

    end: int
    last_step: int = -1
    """The step of the last record before the cut. That record holds `last`."""
    last: Any = None
    reached: int = -1
    """The highest step in the rest."""
    own: Any = None
    """What the record of the step itself holds, if there is one."""
    foreign: bool = False
    """Whether the rest has anything that another program wrote."""


class StepFile(ABC):
    start = 0
    """The size of the header, which no rewind touches."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def _backwards(self, file: BinaryIO) -> Iterator[Entry]: ...

    def backwards(self) -> Iterator[Entry]:
        """The entries, newest first, without those that are torn."""
        if self.path.exists():
            with self.path.open("rb") as file:
                yield from self._backwards(file)

    def append(self, records: bytes, *, flush: bool = False) -> int:
        """Returns the size that the file had before."""
        with writing(self.path), self.path.open("ab") as file:
            size = file.tell()
            file.write(records)
        if flush:
            flush_to_disk(self.path)
        return size

    def find_cut(self, step: int) -> Cut:
        """Only looks, so that the caller can first put away what it can't explain."""
        reached, own, foreign = -1, None, False
        for entry in self.backwards():
            if entry.step is None:
                foreign = True
            elif entry.step < step:
                return Cut(entry.end, entry.step, entry.content, reached, own, foreign)
            else:
                reached = max(reached, entry.step)
                own = entry.content if entry.step == step else own
        return Cut(self.start, -1, None, reached, own, foreign)

    def rewind(self, cut: Cut) -> None:
        with writing(self.path), self.path.open("ab") as file:
            file.truncate(cut.end)


class LineFile(StepFile):
    """A record is a line of text. It may have been through an editor, which changes line endings,
    adds a byte-order mark, or drops the last line break."""

    @abstractmethod
    def _parse(self, line: bytes) -> tuple[int, Any] | None:
        """A record's step and content."""

    def _backwards(self, file: BinaryIO) -> Iterator[Entry]:
        for start, end in _spans_backwards(file, self.start):
            too_long = end - start > MAX_LINE_BYTES
            line = _read(file, end - _BLOCK_BYTES if too_long else start, end)
            if b"\0" in line:  # A power cut leaves these where blocks weren't written.
                continue
            if too_long:
                yield Entry(None, end)
            elif record := self._parse(line):
                yield Entry(record[0], end, len(line), record[1])
            elif line.endswith(b"\n") and line.strip():
                yield Entry(None, end, len(line))

    def records(self, start: int = 0) -> Iterator[Any]:
        """The content of each record from that offset on."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(max(start, self.start))
            while line := file.readline(MAX_LINE_BYTES + 1):
                if len(line) > MAX_LINE_BYTES:
                    while line and not line.endswith(b"\n"):
                        line = file.readline(_BLOCK_BYTES)
                elif record := self._parse(line):
                    yield record[1]

    def count_before(self, cut: Cut) -> int:
        """The number of lines, less one if a block of zeros has spoilt any. They aren't parsed,
        so this goes at the disk's speed."""
        if cut.end <= self.start:
            return 0
        lines, spoilt = 1, False  # The last line counts with or without its line break.
        with self.path.open("rb") as file:
            for at in range(self.start, cut.end - 1, _BLOCK_BYTES):
                block = _read(file, at, min(at + _BLOCK_BYTES, cut.end - 1))
                lines, spoilt = lines + block.count(b"\n"), spoilt or b"\0" in block
        return lines - spoilt

    def is_ended(self, cut: Cut) -> bool:
        """Whether a new line can begin at the cut."""
        if not cut.end:
            return True
        with self.path.open("rb") as file:
            return _read(file, cut.end - 1, cut.end) == b"\n"

    def rewind(self, cut: Cut) -> None:
        super().rewind(cut)
        if not self.is_ended(cut):
            self.append(b"\n")


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _spans_backwards(file: BinaryIO, first: int) -> Iterator[tuple[int, int]]:
    """Where each line from `first` on starts and ends. However long it is, one block is held."""
    end = file.seek(0, os.SEEK_END)
    for high in range(end - 1, first, -_BLOCK_BYTES):
        low = max(first, high - _BLOCK_BYTES)
        block = _read(file, low, high)
        at = len(block)
        while (at := block.rfind(b"\n", 0, at)) >= 0:
            yield low + at + 1, end
            end = low + at + 1
    if end > first:
        yield first, end
