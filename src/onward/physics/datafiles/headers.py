"""The names of a text table's columns."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from onward.physics.datafiles.cells import is_number, is_text
from onward.physics.datafiles.data import Array, Field

_UNIT = re.compile(
    r"[-1%]?|[\[(].*[\])]|°.?|[kMcmµμun]?(m|s|g|K|Pa|N|V|A|W|J|Hz|bar|rad|deg|mol)\^?\d?(/\S+)?"
)
_TRAILING_UNIT = re.compile(r"(?<=\S)(\s+\(.*\)|\s*\[\D.*\]|\s+\[1.*\])$")
_OUTSIDE_BRACKETS = r"(?![^(\[]{0,40}[)\]])"
_SEPARATORS = (
    rf"[;\t]|,(?! ){_OUTSIDE_BRACKETS}",
    r"\s\s+|\t",
    # COMSOL pads its names, but puts one space after a long one, which ends in a unit or a value.
    r"\s\s+|(?<=[)\]]) (?![@(\[])",
    r"\s\s+|(?<=[)\]\d]) (?![@(\[])",
    rf"(?<![@,\s])\s+(?![\s@(\[]){_OUTSIDE_BRACKETS}",
    rf",{_OUTSIDE_BRACKETS}",
)
_SETTING = re.compile(r"(\w+)=([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)")


def is_units(cells: Sequence[str]) -> bool:
    """Whether this is a row such as `m, m, m/s`, which some programs put below the names."""
    return any(map(is_text, cells)) and all(map(_UNIT.fullmatch, cells))


def split_header(line: str, count: int) -> list[str] | None:
    """`count` names, from a line whose separator may differ from that of the rows."""
    for separator in _SEPARATORS:
        names = [name.strip(" ,\"'") for name in re.split(separator, line.strip())]
        while names and not names[-1]:
            names.pop()
        if len(names) == count and not all(map(is_number, names)):
            return names
    return None


def short_names(header: Sequence[str]) -> list[str]:
    """Without units, and with x, y and z in lower case, as far as they stay different."""
    short = [_TRAILING_UNIT.sub("", name) for name in header]
    short = [name.lower() if name in ("X", "Y", "Z") else name for name in short]
    uses = Counter(short)
    names = [new if uses[new] == 1 else old for old, new in zip(header, short, strict=True)]
    names = [name or str(position) for position, name in enumerate(names)]
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name}#{n}" for n, name in enumerate(names)]


def stack_times(
    header: list[str], columns: list[Field], lines: Array
) -> tuple[list[str], list[Field], Array]:
    """COMSOL's columns `u @ t=0` and `u @ t=1` as one, `u`, with a column `t` beside it."""
    fixed: list[tuple[str, Field]] = []
    solutions: dict[tuple[str, int], dict[str, Field]] = {}
    repeats = Counter[str]()  # Two times may be rounded to the same text.
    for title, column in zip(header, columns, strict=True):
        name, _, settings = title.partition(" @ ")
        if all(_SETTING.fullmatch(part.strip()) for part in settings.split(",")):
            solutions.setdefault((settings, repeats[title]), {})[name] = column
            repeats[title] += 1
        else:
            fixed.append((title, column))
    if not solutions:
        return header, columns, lines

    stacked = [(name, _joined([column] * len(solutions))) for name, column in fixed]
    values = [dict(_SETTING.findall(settings)) for settings, _ in solutions]
    varying = dict.fromkeys(name for solution in solutions.values() for name in solution)
    for key in dict.fromkeys(key for setting in values for key in setting):
        stacked.append((key, np.repeat([float(v.get(key, "nan")) for v in values], len(lines))))
    absent = np.full(len(lines), np.nan)
    for name in varying:
        stacked.append((name, _joined([each.get(name, absent) for each in solutions.values()])))
    return [name for name, _ in stacked], [c for _, c in stacked], np.tile(lines, len(solutions))


def _joined(parts: list[Field]) -> Field:
    errors = [part for part in parts if isinstance(part, str)]
    return errors[0] if errors else np.concatenate(parts)
