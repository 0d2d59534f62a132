"""The cells of a text table: which are numbers, and their values."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from onward.physics.datafiles.data import Field

_NUMBER = re.compile(r"[-+−]?((\d+(\.\d*|,\d+)?|[.,]\d+)([eEdD][-+−]?\d+)?|\d?\.\d+[-+]\d{3})")
_MISSING = re.compile(r"|-|#?n/?a|[-+]?(nan|inf)|null|none", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2},\d{3}")
# Fortran writes 1.0D-03, and leaves the letter out of 1.0-100.
_FORTRAN_EXPONENT = re.compile(r"(?<=[\d.])[dD]|(?<=\d)(?=[-+]\d{3}$)")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def is_text(cell: str) -> bool:
    return not (is_number(cell) or _MISSING.fullmatch(cell))


def decimal_mark(cells: Iterable[str], delimiter: str) -> str:
    """The mark that most numbers have. 1,234 may be a thousand, except between semicolons."""
    numbers = [*filter(is_number, cells)]
    commas = [cell for cell in numbers if "," in cell]
    certain = delimiter == ";" or not all(map(_THOUSANDS.fullmatch, commas))
    return "," if certain and len(commas) > sum("." in cell for cell in numbers) else "."


def to_field(
    cells: Sequence[str], decimal: str, path: Path, name: str, lines: Sequence[int]
) -> Field:
    """A column's values, with NaN for the missing ones."""
    if decimal == "." and "_" not in "".join(cells):  # Python would read the label 1_2 as 12.
        with suppress(ValueError):
            return np.array(cells, dtype=np.float64)
    values, other = np.full(len(cells), np.nan), "." if decimal == "," else ","
    for row, cell in enumerate(cells):
        if is_number(cell) and other not in cell:
            plain = cell.replace(",", ".").replace("−", "-")
            values[row] = float(_FORTRAN_EXPONENT.sub("e", plain))
        elif not _MISSING.fullmatch(cell):
            hint = ""
            if other in cell and re.fullmatch(r"[-+−\d.,eE]+", cell):
                hint = (
                    f' with the decimal mark "{decimal}". If the mark is "{other}", pass '
                    f'decimal="{other}". Thousands must not be grouped'
                )
            return f"{path}, line {lines[row]}: {name!r} is {cell!r:.60}, which is no number{hint}."
    return values
