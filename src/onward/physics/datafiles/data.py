"""FieldData: what a file holds, by name."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from onward.errors import InputError, some, suggest
from onward.physics.checks import MAX_POINTS

Array = NDArray[Any]
Field = Array | str
"""Real numbers, or else the error for whoever asks for them. So an unused field does no harm."""


class _UnknownFieldError(InputError, KeyError):
    """A KeyError too, which a mapping's `get` and `in` rely on."""

    __str__ = Exception.__str__


class FieldData(Mapping[str, Tensor]):
    """The columns or arrays of a file, as `load_fields` returns them.

    `data["u"]` gives a field by its name and `data[0]` by its position, as a new float64 tensor.
    """

    def __init__(
        self,
        path: Path,
        fields: Mapping[str, Field],
        lines: Array | None = None,
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        self._path, self._fields, self._lines, self._aliases = path, fields, lines, aliases or {}

    def __getitem__(self, key: str | int) -> Tensor:
        values = self._array(key)
        if not (finite := np.isfinite(values)).all():
            index = [int(n) for n in np.unravel_index(finite.argmin(), values.shape)]
            place = f"index {index}" if self._lines is None else f"line {self._lines[index[0]]}"
            raise InputError(
                f"{self._path}, {place}: {self._name(key)!r} is missing, NaN or infinite. To leave "
                f"such rows out, call .drop_missing({key!r})."
            )
        return torch.from_numpy(np.array(values, dtype=np.float64, order="C"))

    def __contains__(self, key: object) -> bool:
        try:
            self._name(key)
        except KeyError:
            return False
        return True

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        shapes = (
            f"{name}: {'unusable' if isinstance(field, str) else [*field.shape]}"
            for name, field in self._fields.items()
        )
        return f"FieldData({some(shapes, 20)})"

    def columns(self, *names: str | int) -> Tensor:
        """These fields side by side as [N, k], for use as points or targets."""
        self._count_rows(names)
        return torch.column_stack([self[name] for name in names])

    def drop_missing(self, *names: str | int) -> "FieldData":
        """A copy without the rows in which one of these fields is missing, NaN or infinite."""
        count = self._count_rows(names)
        kept = np.isfinite(np.column_stack([self._array(name) for name in names])).all(axis=1)
        if not kept.any():
            raise InputError(f"{self._path} has no row with a value for each of {some(names)}.")
        fields = {
            name: field if isinstance(field, str) or field.shape[:1] != (count,) else field[kept]
            for name, field in self._fields.items()
        }
        lines = None if self._lines is None else self._lines[kept]
        return FieldData(self._path, fields, lines, self._aliases)

    def on_grid(self, *axes: str, order: Sequence[str] | None = None) -> "FieldData":
        """The fields of a grid as a table, with a row for each combination of the axes' values.

        The last axis varies fastest. A field may have one more dimension than there are axes, for
        its components.

        Args:
            axes: the names of two or more fields. Each is a vector, points as [N, d], or one of the
                arrays from `meshgrid`.
            order: the axes as the fields' dimensions run, such as ("t", "x") for u[t, x]. It is
                needed only where equal lengths leave that open.
        """
        ticks = {self._name(axis): np.atleast_1d(self[axis].numpy()) for axis in axes}
        stored = [*ticks] if order is None else [*map(self._name, order)]
        if len(axes) < 2 or len(ticks) < len(axes) or sorted(stored) != sorted(ticks):
            raise InputError(
                'on_grid takes two or more different axes, and order the same ones: on_grid("x", '
                '"t", order=("t", "x")).'
            )
        first, *others = (values.shape for values in ticks.values())
        if len(first) == len(ticks) and {*others} == {first}:
            return self._from_meshgrid(first)

        sizes = {name: len(ticks[name]) for name in stored}
        described = " × ".join(f"{name} ({len(values)})" for name, values in ticks.items())
        if math.prod(sizes.values()) > MAX_POINTS:
            raise InputError(f"The grid {described} has more than {MAX_POINTS:,} points.")
        fields = {name: field for name, field in self._fields.items() if name not in ticks}
        for name, field in fields.items():
            if not isinstance(field, str):
                misfit = f"{self._path}: {name!r} is {[*field.shape]}, and not on {described}."
                rows = self._flattened(name, field, sizes, [*ticks], ordered=order is not None)
                fields[name] = misfit if rows is None else rows
        if all(isinstance(field, str) for field in fields.values()):
            raise InputError(f"{self._path} has no field on the grid {described}. It holds {self}.")
        indices = np.indices([len(values) for values in ticks.values()])
        points = {name: ticks[name][at.ravel()] for name, at in zip(ticks, indices, strict=True)}
        return FieldData(self._path, {**points, **fields})

    def _flattened(
        self, name: str, values: Array, sizes: dict[str, int], axes: list[str], *, ordered: bool
    ) -> Array | None:
        """`sizes` is in the stored order, and the rows are in that of `axes`."""
        sizes = {axis: size for axis, size in sizes.items() if size > 1}  # Arrays were squeezed.
        if values.ndim - len(sizes) not in (0, 1):
            return None
        fits = [
            dims
            for dims in permutations(range(values.ndim), len(sizes))
            if [values.shape[dim] for dim in dims] == [*sizes.values()]
        ]
        if not fits:
            return None
        if ordered and len(fits) > 1:
            fits = [dims for dims in fits if [*dims] == sorted(dims)]
        if len(fits) != 1:
            unclear = f"{self._path}: {name!r} is {[*values.shape]}, "
            raise InputError(
                f"{unclear}which doesn't fit order={(*sizes,)} in exactly one way."
                if ordered
                else f"{unclear}which doesn't show which dimension is which. Pass "
                f"order={(*axes,)} for {name}[{', '.join(axes)}], or order={(*axes[::-1],)} for "
                f"{name}[{', '.join(axes[::-1])}]."
            )
        dim_of = dict(zip(sizes, fits[0], strict=True))
        moved = np.moveaxis(values, [dim_of[a] for a in axes if a in sizes], range(len(sizes)))
        return moved.reshape(-1, *moved.shape[len(sizes) :])

    def _from_meshgrid(self, shape: tuple[int, ...]) -> "FieldData":
        fields = dict(self._fields)
        for name, field in fields.items():
            if isinstance(field, str):
                continue
            if field.shape[: len(shape)] == shape:
                fields[name] = field.reshape(-1, *field.shape[len(shape) :])
            else:
                fields[name] = f"{self._path}: {name!r} is {[*field.shape]}, not {[*shape]}."
        return FieldData(self._path, fields)

    def _count_rows(self, names: Sequence[str | int]) -> int:
        if not names:
            raise InputError(f"Name at least one field of {self._path}: {some(self, 20)}.")
        shapes = {self._name(name): self._array(name).shape for name in names}
        counts = {shape[0] if len(shape) in (1, 2) else None for shape in shapes.values()}
        if len(counts) > 1 or (count := counts.pop()) is None:
            found = some(f"{name} is {[*shape]}" for name, shape in shapes.items())
            raise InputError(
                f"{self._path}: these fields need the same number of rows, but {found}. If they "
                "belong to a grid, call .on_grid(...) with its axes first."
            )
        return int(count)

    def _array(self, key: str | int) -> Array:
        if isinstance(field := self._fields[self._name(key)], str):
            raise InputError(field)
        return field

    def _name(self, key: object) -> str:
        if isinstance(key, int) and -len(self) <= key < len(self):
            return [*self._fields][key]
        if not isinstance(key, str):
            raise _UnknownFieldError(
                f"A field of {self._path} is chosen by one name, or by a position from 0 to "
                f"{len(self) - 1}, not by {key!r:.80}."
            )
        if (name := self._aliases.get(key, key)) in self._fields:
            return name
        alike = [name for name in self if name.casefold() == key.casefold()]
        if len(alike) == 1 and key not in ("t", "T"):  # Time must not pass for temperature.
            return alike[0]
        hint = f"Did you mean {alike[0]!r}?" if alike else suggest(key, self)
        if all(name.isdigit() for name in self):
            hint = f"It has no header. Pass names=[...] for its {len(self)} columns."
        raise _UnknownFieldError(f"{self._path} has no field {key!r}. {hint}")
