"""QM9's file formats. A broken record is named by its file and line."""

import csv
import io
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from onward.errors import InputError, some
from onward.recipes.qm9.molecules import (
    ELEMENTS,
    MAX_ATOMS,
    MAX_COORDINATE,
    UNITS,
    Molecule,
    assemble,
    parse_atom,
    parse_count,
    parse_id,
    parse_number,
    property_name,
    to_real_unit,
)

MAX_BYTES = 2**30
"""For a file, or for all that an archive unpacks to. All of QM9 is under half of this."""

_XYZ_ATOM = re.compile(r"[A-Za-z]{1,2}\s+[-+]?[\d.]")
_SDF_ATOM = re.compile(r"\s*(\S+\s+){3}[A-Za-z]{1,2}(\s|$)")


class _Lines:
    """The lines that aren't blank. `line` is the current one, and empty at the end."""

    def __init__(self, text: str) -> None:
        self._rest = (match[0] for match in re.finditer(r".+\n?|\n", text))
        self.number, self.line = 0, ""

    def advance(self) -> str:
        self.line = ""
        for line in self._rest:
            self.number += 1
            if line.strip():
                self.line = line.rstrip()
                break
        return self.line

    def need(self, what: str) -> str:
        if not self.advance():
            raise ValueError(f"the file ends before {what}")
        return self.line


@contextmanager
def _reading(text: str, name: object) -> Iterator[_Lines]:
    lines = _Lines(text)
    try:
        yield lines
    except (ValueError, csv.Error) as error:
        raise InputError(f"{name}, line {max(lines.number, 1)}: {error}.") from None


def read_xyz(text: str, name: object, target: str) -> Iterator[Molecule]:
    """One record as published, or several in a row."""
    column = 5 + [*UNITS].index(target)  # after "gdb", the id and three rotational constants
    with _reading(text, name) as lines:
        lines.need("the number of atoms")
        while lines.line:
            count = parse_count(lines.line)
            header = lines.need("the properties").split()
            if len(header) != 5 + len(UNITS):
                raise ValueError(f'expected "gdb", an id and 15 numbers, not {len(header)} fields')
            number, value = parse_id(header[1]), parse_number(header[column])
            atoms = []
            for _ in range(count):
                element, *numbers = lines.need(f"all {count} atoms are listed").split()
                atoms.append(parse_atom(element, numbers[:3]))
            yield assemble(number, atoms, to_real_unit(value, UNITS[target]))
            # Frequencies, SMILES and InChI follow, up to the next record's number of atoms.
            while lines.advance() and not lines.line.strip().isdecimal():
                if _XYZ_ATOM.match(lines.line.strip()):
                    raise ValueError(f"there are more than the {count} atoms announced")


def read_sdf(text: str, name: object, targets: Mapping[int, float]) -> Iterator[Molecule]:
    """V2000 records, matched with their targets by name."""
    with _reading(text, name) as lines:
        while lines.advance():
            if (number := parse_id(lines.line)) not in targets:
                raise ValueError(f"the CSV file has no row for gdb_{number}")
            # The two lines between the name and the counts may be blank.
            if not any(lines.need("the counts").upper().endswith("V2000") for _ in range(3)):
                raise ValueError("expected the line of counts, which ends in V2000")
            count, atoms = parse_count(lines.line[:3]), []
            for _ in range(count):
                fields = lines.need(f"all {count} atoms are listed").split()
                atoms.append(parse_atom("".join(fields[3:4]), fields[:3]))
            yield assemble(number, atoms, targets[number])
            if _SDF_ATOM.match(lines.advance()):
                raise ValueError(f"there are more than the {count} atoms announced")
            while lines.line and lines.line.strip() != "$$$$":
                if lines.advance().upper().endswith("V2000"):
                    raise ValueError("the record before this one doesn't end in $$$$")


def read_csv(text: str, name: object, target: str) -> dict[int, float]:
    """Each molecule's target by its id. The header is the first line with a column mol_id."""
    targets: dict[int, float] = {}
    with _reading(text, name) as lines:
        delimiter, columns = _find_header(lines)
        if columns.count(target) != 1:
            raise ValueError(f"expected one column {target}; there are {some(columns, 30)}")
        key, column = columns.index("mol_id"), columns.index(target)
        while lines.advance():
            row = [cell.strip() for cell in _cells(lines.line, delimiter)]
            if not any(row) or lines.line.startswith("#"):
                continue
            if len(row) < len(columns) or any(row[len(columns) :]):
                raise ValueError(f"the row has {len(row)} cells, but the header {len(columns)}")
            if (number := parse_id(row[key])) in targets:
                raise ValueError(f"gdb_{number} has a row already")
            targets[number] = to_real_unit(parse_number(row[column]), UNITS[target])
    return targets


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader(io.StringIO(line), delimiter=delimiter, skipinitialspace=True))


def _find_header(lines: _Lines) -> tuple[str, list[str]]:
    while lines.advance() and lines.number <= 100:
        for delimiter in ",;\t|":
            cells = _cells(lines.line, delimiter)
            columns = [re.sub(r"[ -]", "_", property_name(cell)) for cell in cells]
            if "mol_id" in columns:
                while not columns[-1]:
                    columns.pop()
                return delimiter, columns
    raise ValueError("up to here there is no header with a column mol_id")


def read_npz(path: Path, target: str) -> list[Molecule]:
    """`z` and `pos` run on over `num_atoms`. `y` has a column for each of `target_names`."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_BYTES:,} bytes, which is the limit")
        with np.load(path, allow_pickle=False) as arrays:
            return _unpack(arrays, target)
    except (OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not a sound .npz file: {error}.") from None
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"{path}: {error}.") from None


def _unpack(arrays: Mapping[str, Any], target: str) -> list[Molecule]:
    if missing := [k for k in ("num_atoms", "z", "pos", "y", "target_names") if k not in arrays]:
        raise ValueError(f"it lacks {some(missing)}")
    counts, z, positions, y = (arrays[key] for key in ("num_atoms", "z", "pos", "y"))
    names = [property_name(name) for name in arrays["target_names"].astype(str)]
    ids = arrays.get("index", np.arange(1, len(counts) + 1))
    if counts.dtype.kind not in "iu" or not ((counts > 0) & (counts <= MAX_ATOMS)).all():
        raise ValueError(f"num_atoms must hold whole numbers from 1 to {MAX_ATOMS}")
    size, atoms = len(counts), int(counts.sum())
    shapes = {"z": (z, (atoms,)), "pos": (positions, (atoms, 3))}
    shapes |= {"y": (y, (size, len(names))), "index": (ids, (size,))}
    for key, (array, shape) in shapes.items():
        if array.shape != shape:
            raise ValueError(f"{key} should have the shape {shape}, not {array.shape}")
    if target not in names:
        raise ValueError(f"target_names lacks {target}")
    column, published = names.index(target), UNITS[target]
    unit = arrays["target_units"].astype(str)[column] if "target_units" in arrays else published
    if unit != published and (unit, published) != ("eV", "Ha"):
        raise ValueError(f"{target} is in {unit}, but should be in {published}")
    ends = counts.cumsum(dtype=np.int64)
    sound = np.isin(z, [*ELEMENTS.values()]) & (np.abs(positions) <= MAX_COORDINATE).all(1)
    broken = ends.searchsorted(np.flatnonzero(~sound), "right")
    if len(rows := np.union1d(broken, np.flatnonzero(~np.isfinite(y[:, column])))):
        raise ValueError(
            f"the molecule in row {rows[0]} has a number that isn't finite or is out of range, "
            f"or an element other than {', '.join(ELEMENTS)}"
        )
    z, positions = z.astype(np.int64), positions.astype(np.float32)
    return [
        Molecule(int(number), z[a:b], positions[a:b], to_real_unit(float(value), unit))
        for number, a, b, value in zip(
            ids, ends - counts.astype(int), ends, y[:, column], strict=True
        )
    ]
