"""What every domain offers; boxes; and domains over a span of time, which is one of those."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from onward.errors import InputError
from onward.physics import checks
from onward.physics.geometry.combination import Combination, formula_of
from onward.physics.geometry.distances import across_slabs
from onward.physics.geometry.region import Region
from onward.physics.geometry.sampling import Candidates, DomainSampler, Spread, Where


class Domain(Region):
    """A region to solve an equation in, and the base class of all shapes.

    `a | b`, `a - b` and `a & b` are the union, the difference and the intersection of two. A domain
    has a dimension `dim`, a `volume`, a `surface_area`, and `bounds`, which are the lower and the
    upper corner of a box around it.

    A subclass is sampled through `_inside` and `_surface`. With `_distance`, `bounds`, `volume` and
    `surface_area` it can do all that the built-in shapes do.
    """

    def interior(self, method: str = "uniform", where: Where | None = None) -> DomainSampler:
        """A sampler of the inside, or of the part of it in which `where(points)` is true.

        A sampler is called with a count, and gives that many evenly spread points as [N, d].
        `method` is "uniform", "sobol" or "latin_hypercube".
        """
        return DomainSampler(self._interior(), method, where)

    def boundary(
        self,
        method: str = "uniform",
        *,
        normals: bool = False,
        where: Where | None = None,
        of: "Domain | Sequence[Domain] | None" = None,
    ) -> DomainSampler:
        """A sampler of the boundary; with `normals`, of (points, outward unit normals).

        `of` picks the part that is also the boundary of a shape, or of any in a list of shapes.
        `method` and `where` are as for `interior`.
        """
        shapes = [] if of is None else [*of] if isinstance(of, list | tuple) and of else [of]
        spread = self._boundary([self._partner(shape, "of=") for shape in shapes])
        return DomainSampler(spread, method, where, normals=normals)

    def signed_distance(self, x: Any) -> Tensor:
        """The distance of [N, d] points from the boundary, negative inside, as [N]."""
        return self._distance(self._points(x))

    def contains(self, x: Any) -> Tensor:
        """Whether each of [N, d] points is inside or on the boundary."""
        x = self._points(x)
        inside = self._contains(x.detach().cpu().double()).to(x.device)
        return inside.masked_scatter(~inside, self.on_boundary(x[~inside]))

    def on_boundary(self, x: Any) -> Tensor:
        """Whether each of [N, d] points is on the boundary, give or take rounding."""
        x = self._points(x)
        tolerance = max(self._tolerance, 2 * torch.finfo(x.dtype).eps * self._magnitude)
        return self._touches(x.detach().cpu().double(), tolerance).to(x.device)

    def during(self, start: float, end: float) -> "SpaceTime":
        """This region over a span of time, which becomes the points' last column.

        The result also has `initial(method, where)`, a sampler of the inside at the first instant.
        """
        return SpaceTime(self, start, end)

    def __or__(self, other: "Domain") -> "Domain":
        return self._combined("|", other)

    def __sub__(self, other: "Domain") -> "Domain":
        return self._combined("-", other)

    def __and__(self, other: "Domain") -> "Domain":
        return self._combined("&", other)

    def _combined(self, sign: str, other: "Domain") -> "Domain":
        if isinstance(self, SpaceTime) or isinstance(other, SpaceTime):
            raise InputError(f"Combine the shapes first, then add time: (a {sign} b).during(0, 1).")
        return Combined([*formula_of(self), *formula_of(self._partner(other, sign)), sign])

    def _partner(self, other: Any, operation: str) -> "Domain":
        if not isinstance(other, Domain):
            raise InputError(f"{operation} takes a shape, such as a Disk, not {other!r:.80}.")
        if other.dim != self.dim:
            raise InputError(
                f"{operation} needs shapes of one dimension, but this {type(self).__name__} has "
                f"{self.dim} and the {type(other).__name__} has {other.dim}."
            )
        return other

    def _points(self, x: Any) -> Tensor:
        points = x if isinstance(x, Tensor) else checks.finite_tensor(x, "x")
        if points.ndim == 1 and self.dim == 1:
            points = points[:, None]
        if points.ndim != 2 or points.shape[1] != self.dim:
            raise InputError(
                f"The points must have the shape [N, {self.dim}], not {[*points.shape]}. If they "
                "have a column for time, ask the domain that during() gave, or leave it out."
            )
        return points if points.is_floating_point() else points.double()


class Combined(Combination, Domain):
    """What `|`, `-` and `&` return."""


class Box(Domain):
    """All points between the corners `lower` and `upper`, in any number of dimensions."""

    def __init__(self, lower: Sequence[float], upper: Sequence[float]) -> None:
        self.lower = checks.finite_tensor(lower, "lower").double().flatten()
        self.upper = checks.finite_tensor(upper, "upper").double().flatten()
        if self.lower.shape != self.upper.shape or not (self.lower < self.upper).all():
            raise InputError(f"Each lower bound needs an upper one above it: {lower}, {upper}.")
        self.dim, self.bounds = len(self.lower), (self.lower, self.upper)
        sides = self.upper - self.lower
        self.volume = float(sides.prod())
        self.surface_area = 2 * float((self.volume / sides).sum())

    def grid(self, *counts: int) -> Tensor:
        """Evenly spaced points as [N, d], ends included. Give one count, or one for each axis."""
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

    def _distance(self, x: Tensor) -> Tensor:
        return across_slabs(torch.maximum(self.lower.to(x) - x, x - self.upper.to(x)))

    def _contains(self, x: Tensor) -> Tensor:
        return ((self.lower <= x) & (x <= self.upper)).all(1)


class Interval(Box):
    """The points from `lower` to `upper` on a line."""

    def __init__(self, lower: float, upper: float) -> None:
        super().__init__([lower], [upper])


class SpaceTime(Domain):
    """What `during` returns. Its boundary is that of space at all times, with normals whose
    last column is 0, and its distances are those in space."""

    def __init__(self, space: Domain, start: float, end: float) -> None:
        span = checks.finite_tensor([start, end], "The span of time")
        if span.shape != (2,) or span[0] >= span[1]:
            raise InputError(f"A span of time needs a start, and an end above it: {start}, {end}.")
        self.space, self.time, self.dim = space, Interval(start, end), space.dim + 1
        self._start, self._end, self._span = self.time.lower, self.time.upper, self.time.volume

    def initial(self, method: str = "uniform", where: Where | None = None) -> DomainSampler:
        """A sampler of the inside of space at the first instant."""
        space = self.space._interior()

        def place(unit: Tensor) -> Candidates:
            return _at(space.place(unit), self._start.expand(len(unit), 1))

        return DomainSampler(replace(space, place=place), method, where)

    def signed_distance(self, x: Any) -> Tensor:
        return self.space.signed_distance(self._points(x)[:, :-1])

    def contains(self, x: Any) -> Tensor:
        x = self._points(x)
        return self.space.contains(x[:, :-1]) & self._in_span(x[:, -1])

    def on_boundary(self, x: Any) -> Tensor:
        x = self._points(x)
        return self.space.on_boundary(x[:, :-1]) & self._in_span(x[:, -1])

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor]:
        lower, upper = self.space.bounds
        return torch.cat([lower, self._start]), torch.cat([upper, self._end])

    @cached_property
    def volume(self) -> float:
        return self.space.volume * self._span

    @cached_property
    def surface_area(self) -> float:
        return self.space.surface_area * self._span

    def _in_span(self, time: Tensor) -> Tensor:
        return (self._start.to(time) <= time) & (time <= self._end.to(time))

    def _partner(self, other: Any, operation: str) -> Domain:
        return self.space._partner(
            other.space if isinstance(other, SpaceTime) else other, operation
        )

    def _interior(self) -> Spread:
        return self._over_time(self.space._interior())

    def _boundary(self, of: Sequence[Region] = ()) -> Spread:
        return self._over_time(self.space._boundary(of))

    def _over_time(self, space: Spread) -> Spread:
        def place(unit: Tensor) -> Candidates:
            return _at(space.place(unit[:, :-1]), torch.lerp(self._start, self._end, unit[:, -1:]))

        span = self._span
        return Spread(self.dim, place, lambda: space.cover() * span, lambda: space.measure() * span)


def product(axes: Sequence[Tensor]) -> Tensor:
    """Every combination of the axes' values as [N, d], with the last axis running fastest."""
    return torch.cartesian_prod(*axes).reshape(-1, len(axes))


def _at(candidates: Candidates, time: Tensor) -> Candidates:
    points, normals, kept = candidates
    still = torch.zeros_like(time)
    return Candidates(torch.cat([points, time], 1), torch.cat([normals, still], 1), kept)
