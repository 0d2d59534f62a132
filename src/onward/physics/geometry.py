"""Domains, and samplers for their inside and their boundary."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onward.errors import InputError, suggest
from onward.physics import checks

Sampler = Callable[[int], Any]
"""Gives that many points as [N, d], or a tuple of them and further tensors with a row for each.
It draws from the global generators."""


def _uniform(count: int, dim: int) -> Tensor:
    return torch.rand(count, dim, dtype=torch.float64)


def _sobol(count: int, dim: int) -> Tensor:
    return torch.quasirandom.SobolEngine(dim, scramble=True).draw(count, dtype=torch.float64)


def _latin_hypercube(count: int, dim: int) -> Tensor:
    return (_uniform(count, dim).argsort(0) + _uniform(count, dim)) / count


_METHODS = {"uniform": _uniform, "sobol": _sobol, "latin_hypercube": _latin_hypercube}


def _unit_cube(method: str) -> Callable[[int, int], Tensor]:
    if method not in _METHODS:
        raise InputError(
            f"There is no sampling method {method!r}. {suggest(str(method), _METHODS)}"
        )
    return lambda count, dim: _METHODS[method](checks.whole(count, "The number of points"), dim)


class Domain(ABC):
    """A region, given by two maps from the unit cube that keep an even spread even."""

    dim: int

    @abstractmethod
    def _inside(self, unit: Tensor) -> Tensor: ...

    @abstractmethod
    def _surface(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        """Points of the boundary, and their outward unit normals."""

    def interior(self, method: str = "uniform") -> Sampler:
        """A sampler of the inside. `method` is "uniform", "sobol" or "latin_hypercube"."""
        draw = _unit_cube(method)
        return lambda count: self._inside(draw(count, self.dim))

    def boundary(self, method: str = "uniform", *, normals: bool = False) -> Sampler:
        """A sampler of the boundary; with `normals`, of (points, outward unit normals)."""
        draw = _unit_cube(method)

        def sample(count: int) -> Any:
            both = self._surface(draw(count, self.dim))
            return both if normals else both[0]

        return sample

    def during(self, start: float, end: float) -> "SpaceTime":
        """This region over a span of time, which becomes the points' last column."""
        return SpaceTime(self, start, end)


class Box(Domain):
    """All points between two corners, in any number of dimensions."""

    def __init__(self, lower: Sequence[float], upper: Sequence[float]) -> None:
        self.lower = checks.finite_tensor(lower, "lower").double().flatten()
        self.upper = checks.finite_tensor(upper, "upper").double().flatten()
        if self.lower.shape != self.upper.shape or not (self.lower < self.upper).all():
            raise InputError(f"Each lower bound needs an upper one above it: {lower}, {upper}.")
        self.dim = len(self.lower)

    def grid(self, *counts: int) -> Tensor:
        """Evenly spaced points with the ends, as [N, d]; one count, or one for each axis."""
        if len(counts) not in (1, self.dim):
            raise InputError(f"Give one count, or one for each of the {self.dim} axes: {counts}.")
        sizes = [checks.whole(n, "A grid's count", 2) for n in counts] * (self.dim // len(counts))
        checks.whole(math.prod(sizes), "The number of a grid's points")
        spans = zip(self.lower.tolist(), self.upper.tolist(), sizes, strict=True)
        return product([torch.linspace(*span, dtype=torch.float64) for span in spans])

    def _inside(self, unit: Tensor) -> Tensor:
        return torch.lerp(self.lower, self.upper, unit)

    def _surface(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        # The first coordinate picks a face, by its area. The others place the point on it.
        areas = (1 / (self.upper - self.lower)).repeat_interleave(2)
        face = torch.bucketize(unit[:, 0] * areas.sum(), areas.cumsum(0)[:-1], right=True)
        axis, side = face[:, None] // 2, (face[:, None] % 2).double()
        columns = torch.arange(self.dim)
        placed = unit.gather(1, (columns - axis) % self.dim)
        across = columns == axis
        return self._inside(side.where(across, placed)), (2 * side - 1).where(across, 0.0)


class Interval(Box):
    """The points from `lower` to `upper` on a line."""

    def __init__(self, lower: float, upper: float) -> None:
        super().__init__([lower], [upper])


class Disk(Domain):
    """The points of a plane within `radius` of `center`."""

    dim = 2

    def __init__(self, center: Sequence[float] = (0.0, 0.0), radius: float = 1.0) -> None:
        self.center = checks.finite_tensor(center, "center").double()
        self.radius = checks.weight(radius, "radius")
        if self.center.shape != (2,) or not radius:
            raise InputError(
                f"A disk has a center (x, y) and a radius above 0: {center}, {radius}."
            )

    def _inside(self, unit: Tensor) -> Tensor:
        return self.center + self.radius * unit[:, 1:].sqrt() * self._surface(unit)[1]

    def _surface(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        angle = 2 * math.pi * unit[:, 0]
        normals = torch.stack([angle.cos(), angle.sin()], dim=1)
        return self.center + self.radius * normals, normals


class SpaceTime(Domain):
    """What `during` returns. Its boundary is that of space at all times, with normals whose
    last column is 0."""

    def __init__(self, space: Domain, start: float, end: float) -> None:
        self.space, self.time, self.dim = space, Interval(start, end), space.dim + 1

    def initial(self, method: str = "uniform") -> Sampler:
        """A sampler of the inside of space at the first instant."""
        inside = self.space.interior(method)
        return lambda count: torch.cat([inside(count), self.time.lower.expand(count, 1)], dim=1)

    def _inside(self, unit: Tensor) -> Tensor:
        return torch.cat([self.space._inside(unit[:, :-1]), self.time._inside(unit[:, -1:])], 1)

    def _surface(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        (points, normals), time = self.space._surface(unit[:, :-1]), self.time._inside(unit[:, -1:])
        return torch.cat([points, time], 1), torch.cat([normals, torch.zeros_like(time)], 1)


def product(axes: Sequence[Tensor]) -> Tensor:
    """Every combination of the axes' values as [N, d], with the last axis running fastest."""
    return torch.cartesian_prod(*axes).reshape(-1, len(axes))
