"""A molecule, QM9's properties, and the checks that every file format shares."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from onward.errors import InputError, suggest

ELEMENTS = {"H": 1, "C": 6, "N": 7, "O": 8, "F": 9}
HARTREE_IN_EV = 27.211386246
MAX_ATOMS = 200
MAX_COORDINATE = 1e4

UNITS = {
    "mu": "D",
    "alpha": "bohr^3",
    "homo": "Ha",
    "lumo": "Ha",
    "gap": "Ha",
    "r2": "bohr^2",
    "zpve": "Ha",
    "u0": "Ha",
    "u": "Ha",
    "h": "Ha",
    "g": "Ha",
    "cv": "cal/mol/K",
}
"""The properties in the published order, with the published units."""


class Molecule(NamedTuple):
    id: int
    z: NDArray[np.int64]
    positions: NDArray[np.float32]
    target: float
    """An energy is in eV; anything else is in its published unit."""


def property_name(name: object) -> str:
    """MoleculeNet writes U, H and G with their temperature: u298."""
    return str(name).strip().lower().removesuffix("298")


def check_target(target: object) -> str:
    if (name := property_name(target)) not in UNITS:
        raise InputError(f"data.target: QM9 has no property {target!r}. {suggest(name, UNITS)}")
    return name


def to_real_unit(value: float, unit: str) -> float:
    return value * HARTREE_IN_EV if unit == "Ha" else value


def parse_number(text: str) -> float:
    """Also takes Mathematica's 1.5*^-6, which QM9 has, and a spreadsheet's decimal comma."""
    try:
        number = float(text.replace("*^", "e").replace(",", ".").replace("−", "-"))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"expected a number, but found {text[:40]!r}")
    return number


def parse_id(text: str) -> int:
    """The number in a name such as gdb_5005."""
    digits = text.strip().lower().removeprefix("gdb").lstrip("_ \t")
    if not digits.isdecimal() or len(digits) > 18:
        raise ValueError(f"expected a molecule's name such as gdb_1, but found {text[:40]!r}")
    return int(digits)


def parse_count(text: str) -> int:
    if not (text.strip().isdecimal() and len(text) < 20 and 0 < int(text) <= MAX_ATOMS):
        raise ValueError(f"expected a number of atoms up to {MAX_ATOMS}, but found {text[:40]!r}")
    return int(text)


def parse_atom(element: str, coordinates: list[str]) -> tuple[int, list[float]]:
    if element.upper() not in ELEMENTS:
        raise ValueError(f"expected an atom of {', '.join(ELEMENTS)}, but found {element[:40]!r}")
    position = [*map(parse_number, coordinates)]
    if len(position) != 3 or max(map(abs, position)) > MAX_COORDINATE:
        raise ValueError(f"an atom needs three coordinates, within {MAX_COORDINATE:,.0f} Å")
    return ELEMENTS[element.upper()], position


def assemble(number: int, atoms: list[tuple[int, list[float]]], target: float) -> Molecule:
    z, positions = zip(*atoms, strict=True)
    return Molecule(number, np.array(z, np.int64), np.array(positions, np.float32), target)
