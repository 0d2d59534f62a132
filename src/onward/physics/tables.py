"""CSV files with a row for each step, which a resumed run leaves as an unbroken one would."""

import os
from collections.abc import Mapping
from pathlib import Path

from onward.files import replace_file, writing

_TAIL_BYTES = 2**16


def add_row(path: Path, step: int, values: Mapping[str, float]) -> None:
    """Append a row. Rows from `step` on, which a killed attempt left, are dropped first."""
    header, row = _line("step", *values), _line(step, *values.values())
    with writing(path):
        if path.exists():
            with path.open("r+b") as file:
                same_columns = file.readline() == header
                file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
                if same_columns and _precedes(file.readlines()[-1], step):
                    file.write(row)
                    file.flush()
                    os.fsync(file.fileno())
                    return
                file.seek(0)
                kept = [line for line in file if same_columns and _precedes(line, step)]
        else:
            kept = []
    replace_file(path, [header, *kept, row])


def _precedes(line: bytes, step: int) -> bool:
    first = line.partition(b",")[0]
    return line.endswith(b"\n") and first.isdigit() and int(first) < step


def _line(*cells: object) -> bytes:
    return (",".join(map(str, cells)) + "\n").encode()
