"""Moving all parameters as one vector, and finding how far to go along a direction."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Wolfe's conditions with the usual constants, and how often a line search may try.
_DECREASE, _FLATTENING, _TRIALS = 1e-4, 0.9, 25


@dataclass
class Point:
    position: Tensor
    loss: float
    gradient: Tensor


class Landscape:
    """The loss that `closure` computes, as a function of `parameters` laid end to end."""

    def __init__(self, parameters: list[Tensor], closure: Callable[[], Any]) -> None:
        self._parameters, self._closure = parameters, closure
        self._sizes = [parameter.numel() for parameter in parameters]

    def start(self) -> Point:
        return self.visit(torch.cat([parameter.flatten() for parameter in self._parameters]))

    def move(self, position: Tensor) -> None:
        for parameter, part in zip(self._parameters, position.split(self._sizes), strict=True):
            parameter.copy_(part.view_as(parameter))

    def visit(self, position: Tensor) -> Point:
        self.move(position)
        with torch.enable_grad():
            loss = torch.as_tensor(self._closure()).item()
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters]
        return Point(position, loss, torch.cat([part.flatten() for part in parts]))

    def search(self, start: Point, direction: Tensor) -> tuple[Point | None, float]:
        """A point that meets Wolfe's conditions, or failing that a lower one, or else None; and
        how many times `direction` away it is."""
        slope = float(start.gradient @ direction)
        if not slope < 0:
            return None, 0.0
        short, long, length, best = 0.0, math.inf, 1.0, None
        for _ in range(_TRIALS):
            point = self.visit(start.position + length * direction)
            rise = point.loss - start.loss
            if rise <= _DECREASE * length * slope:
                if float(point.gradient @ direction) >= _FLATTENING * slope:
                    return point, length
                short, best = length, point
                length = 4 * length if long == math.inf else (short + long) / 2
            else:
                # The lowest point of a parabola, held well inside what is left of the bracket.
                long, guess = length, -slope * length**2 / (2 * (rise - slope * length))
                length = min(max(short + 0.1 * (long - short), guess), (short + long) / 2)
        return best, short
