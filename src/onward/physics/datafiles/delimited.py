"""Text tables: finding the delimiter, the header and the rows."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onward.errors import InputError
from onward.physics.datafiles.cells import decimal_mark, is_number, is_text, to_field
from onward.physics.datafiles.data import FieldData
from onward.physics.datafiles.headers import is_units, short_names, split_header, stack_times
from onward.text import read_text

MAX_TEXT_BYTES, MAX_LINES, MAX_CELLS = 2**28, 10**7, 5 * 10**7
_SAMPLE = 200  # The layout is told from this many rows.
# A spreadsheet's #N/A or #DIV/0! at the start of a row is a value, and no comment.
_COMMENT = re.compile(r'"?(%|//|#(?!N/A|[A-Z/0]+[!?]))[#%]*')
_COMSOL_SECTION = re.compile(r"^% (Grid|Coordinates|Data)\s*$", re.MULTILINE)


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_table(path: Path, names: Sequence[str] | None, decimal: str | None) -> FieldData:
    texts = _lines(path)
    body = {line: text for line, text in texts.items() if not _COMMENT.match(text.lstrip())}
    delimiter = _delimiter([*body.values()][:_SAMPLE], decimal)
    rows = _split(path, body, delimiter)
    start = _first_data_row(path, rows[:_SAMPLE])
    headings, rows = rows[:start], rows[start:]
    header = [*(names or _header(texts, headings, rows[:_SAMPLE], delimiter))]
    _check_widths(path, rows, header, delimiter, is_given=names is not None)

    lines = [row.line for row in rows]
    decimal = decimal or decimal_mark((c for row in rows[:_SAMPLE] for c in row.cells), delimiter)
    cells = [*zip_longest(*(row.cells for row in rows), fillvalue="")]
    cells += [("",) * len(rows)] * (len(header) - len(cells))
    titled = [  # A spreadsheet may have empty columns beside the table.
        (title, column) for title, column in zip(header, cells, strict=True) if title or any(column)
    ]
    columns = [to_field(c, decimal, path, t or str(n), lines) for n, (t, c) in enumerate(titled)]
    header, columns, places = stack_times([title for title, _ in titled], columns, np.array(lines))
    keys = short_names(header) if names is None else header
    aliases = {title: key for title, key in zip(header, keys, strict=True) if "#" not in key}
    return FieldData(path, dict(zip(keys, columns, strict=True)), places, aliases)


def _lines(path: Path) -> dict[int, str]:
    """Those that aren't blank, by number."""
    text = read_text(path, max_bytes=MAX_TEXT_BYTES)
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path} has more than {MAX_LINES:,} lines. Save it as .npz.")
    if "COMSOL" in text[:1000] and _COMSOL_SECTION.search(text):
        raise InputError(f'{path} is in sections. In COMSOL, set "Data format" to "Spreadsheet".')
    return {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}


def _delimiter(sample: list[str], decimal: str | None) -> str:
    """A space stands for any run of spaces and tabs."""
    sample = [re.sub(r'"[^"]*"', "0", line) for line in sample if re.search(r"\d", line)]
    numeric = [line for line in sample if all(map(is_number, line.split()))]
    widths, tabs = {len(line.split()) for line in numeric}, {line.count("\t") for line in numeric}
    # Tabs that only align the columns vary in number. Otherwise, two enclose a missing value.
    aligned = len(widths) == 1 and len(tabs) > 1
    spaced = tabs == {0} and (max(widths) > 1 or decimal == ",")
    if 2 * len(numeric) >= len(sample) and (aligned or spaced):
        return " "
    common = (mark for mark in ";\t,|" if 2 * sum(mark in line for line in sample) >= len(sample))
    return next(common, " ")


def _split(path: Path, body: dict[int, str], delimiter: str) -> list[_Row]:
    numbers, texts = [*body], [*body.values()]
    if delimiter == " ":
        texts = [" ".join(text.partition(" # ")[0].split()) for text in texts]
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, done = [], 0
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append(_Row(numbers[done], cells))
            done = reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {numbers[done]}: {error}. Check its quotes.") from None
    return rows


def _usual_width(rows: list[_Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _first_data_row(path: Path, rows: list[_Row]) -> int:
    """Titles, a header and units may come before it, and those may hold numbers too."""
    numeric = [row for row in rows if any(map(is_number, row.cells)) and not is_units(row.cells)]
    if not numeric:
        raise InputError(f"{path} has no rows of numbers, with commas, semicolons, tabs or spaces.")
    width = _usual_width(numeric)
    leading = [*map(is_number, numeric[-1].cells)].index(True)
    # pandas writes this above an index and columns that have no names.
    unnamed = ["", *map(str, range(width - 1))]
    has_header = False
    for index, row in enumerate(rows):
        if _is_all_missing(row.cells):
            return index
        if row not in numeric:
            has_header |= len(row.cells) >= width
        elif has_header or not (any(map(is_text, row.cells[leading:][:1])) or row.cells == unnamed):
            return index
    raise InputError(f"{path} has a header, but no rows below it.")


def _header(
    texts: dict[int, str], headings: list[_Row], rows: list[_Row], delimiter: str
) -> list[str]:
    """From the last heading, or else the last comment. A column without a name gets ""."""
    width = _usual_width(rows)
    widest = max(len(row.cells) for row in rows) if delimiter != " " else width
    headings = [row for row in headings if _has_words(row.cells)]
    for line, cells in reversed([row for row in headings if not is_units(row.cells)] or headings):
        if len(cells) == width or (delimiter != " " and len(cells) > width):
            return cells
        if header := split_header(texts[line], width):
            return header
    if headings:
        return headings[-1].cells  # It doesn't fit, which the check of the widths will say.
    for line in range(rows[0].line - 1, 0, -1):
        text = _COMMENT.sub("", texts.get(line, "").strip(), count=1)
        if text.endswith("."):  # A sentence may happen to have a word for each column.
            break
        if any(map(str.isalpha, text)) and not is_units(text.replace(delimiter, " ").split()):
            return split_header(text, widest) or split_header(text, width) or [""] * width
    return [""] * width


def _has_words(cells: list[str]) -> bool:
    """Unlike a line of dashes."""
    return any(map(str.isalnum, "".join(cells)))


def _is_all_missing(cells: list[str]) -> bool:
    return _has_words(cells) and not any(is_text(cell) or is_number(cell) for cell in cells)


def _check_widths(
    path: Path, rows: list[_Row], header: list[str], delimiter: str, *, is_given: bool
) -> None:
    """Between delimiters, a row may leave out its last cells. Between spaces, it may be any."""
    width = len(header)
    if len(rows) * width > MAX_CELLS:
        raise InputError(f"{path} has more than {MAX_CELLS:,} cells. Save it as .npz.")
    exact = delimiter == " " or (is_given and all(len(row.cells) < width for row in rows))
    for line, cells in rows:
        if len(cells) > width or (exact and len(cells) < width):
            if is_given or any(header):
                expected = f"{'names' if is_given else 'the header'} has {width}: {header!r:.200}"
            else:
                expected = f"most have {width}"
            hint = "" if is_given else " If the header is at fault, pass names=[...]."
            raise InputError(f"{path}, line {line} has {len(cells)} values, but {expected}.{hint}")
