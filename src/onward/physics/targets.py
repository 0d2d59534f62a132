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
        if isinstance(target, Mapping):
            self.given = {k: self._one(v, f"The target {k!r}", rows) for k, v in target.items()}
        else:
            self.given = self._one(target, "target", rows)

    def _one(self, target: Any, name: str, rows: int | None) -> Any:
        if callable(target):
            return target
        values = checks.finite_tensor(target, name)
        if values.numel() == 1 or len(values) != rows:
            return _Constant(values)
        self.measurements.append(values)
        return _Measured(len(self.measurements) - 1)

    def beside(
        self, predictions: Mapping[str, Tensor], x: Tensor, measurements: list[Tensor]
    ) -> dict[str, Tensor]:
        """In the predictions' shapes. An equation that a dict leaves out should be 0."""
        given = self.given(x) if callable(self.given) else self.given
        if isinstance(given, Mapping):
            require_equations(given, predictions, "target")
        elif ONLY in predictions or _is_a_number(given):
            given = dict.fromkeys(predictions, given)
        else:
            raise InputError(
                f"The function returns the equations {[*predictions]}, so target is one number for "
                "them all, or a dict with those names."
            )
        found = {}
        for name, prediction in predictions.items():
            target = given.get(name, 0.0)
            if isinstance(target, _Constant):
                target = _repeated(target.values, prediction)
            elif isinstance(target, _Measured):
                target = measurements[target.place]
            found[name] = shaped_like(prediction, target(x) if callable(target) else target)
        return found


def _is_a_number(target: Any) -> bool:
    return isinstance(target, _Constant) and target.values.numel() == 1


def _repeated(values: Tensor, prediction: Tensor) -> Tensor:
    if values.numel() == 1:
        return values
    row = prediction.shape[1:]
    if values.shape not in (row, torch.Size([1, *row])):
        raise InputError(
            f"The target has the shape {[*values.shape]}, and the prediction at one point "
            f"{[*row]}. A constant vector needs that shape, and measurements need fixed points "
            "and a row for each. For any other target, give a function of x."
        )
    return values.expand_as(prediction)
