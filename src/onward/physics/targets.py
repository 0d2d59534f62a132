"""What a constraint's predictions should equal."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from onward.errors import InputError
from onward.physics import checks
from onward.physics.fields import shaped_like
from onward.physics.terms import ONLY, require_equations


@dataclass(frozen=True)
class _Measured:
    place: int
    """Among the measurements that travel with the points."""


@dataclass(frozen=True)
class _Constant:
    values: Tensor


@dataclass(init=False)
class Targets:
    """A number, a vector, a function of x or measurements; or a dict of those, by equation.

    `rows` is the number of fixed points, if the points are fixed.
    """

    given: Any

    def __init__(self, target: Any, rows: int | None) -> None:
        self.measurements: list[Tensor] = []
        self._rows = rows
        if isinstance(target, Mapping):
            self.given = {k: self._one(v, f"The target {k!r}") for k, v in target.items()}
        else:
            self.given = self._one(target, "target")

    def _one(self, target: Any, name: str) -> Any:
        if callable(target):
            return target
        values = checks.finite_tensor(target, name)
        if values.numel() == 1 or len(values) != self._rows:
            return _Constant(values)
        self.measurements.append(values)
        return _Measured(len(self.measurements) - 1)

    def at(self, x: Tensor, measurements: list[Tensor]) -> Any:
        """With the functions called, and the measurements of these points filled in."""

        def value_of(target: Any) -> Any:
            if isinstance(target, _Measured):
                return measurements[target.place]
            return target(x) if callable(target) else target

        if isinstance(given := value_of(self.given), Mapping):
            return {name: value_of(target) for name, target in given.items()}
        return given

    def shaped_like(self, predictions: Mapping[str, Tensor], given: Any) -> dict[str, Tensor]:
        """What `at` gave, by equation. One that a dict leaves out should be 0."""
        if isinstance(given, Mapping):
            require_equations(given, predictions, "target")
        elif ONLY in predictions or (isinstance(given, _Constant) and given.values.numel() == 1):
            given = dict.fromkeys(predictions, given)
        else:
            raise InputError(
                f"The function returns the equations {[*predictions]}, so target is one number for "
                "them all, or a dict with those names."
            )
        found = {}
        for name, prediction in predictions.items():
            if isinstance(target := given.get(name, 0.0), _Constant):
                target = self._as_row(target.values, prediction)
            found[name] = shaped_like(prediction, target)
        return found

    def _as_row(self, values: Tensor, prediction: Tensor) -> Tensor:
        row = prediction.shape[1:]
        if values.numel() == 1 or values.shape in (row, torch.Size([1, *row])):
            return values[None] if values.shape == row else values
        other = "For sampled points, any other target is a function of x."
        if self._rows is not None:
            other = f"There are {self._rows} points, and measurements need a row for each."
        raise InputError(
            f"The target has the shape {[*values.shape]}. {other} The prediction at one point has "
            f"the shape {[*row]}, and a constant vector needs that shape."
        )
