"""Unions, differences and intersections."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from onward.errors import InputError, needs_extra
from onward.physics.geometry.distances import length, look_up
from onward.physics.geometry.region import Region
from onward.physics.geometry.sampling import Candidates, Spread, place_among, sobol

T = TypeVar("T")

Formula = list[Region | str]
"""Shapes and the signs | - & in postfix order. It is flat, so depth costs no recursion."""


def formula_of(region: Region) -> Formula:
    return region._formula if isinstance(region, Combination) else [region]


class Combination(Region):
    """The region that a formula describes."""

    def __init__(self, formula: Formula) -> None:
        self._formula = formula
        self._parts = [item for item in formula if isinstance(item, Region)]
        self.dim = self._parts[0].dim

    def _evaluate(self, values: Iterable[T], combine: Callable[[str, T, T], T]) -> T:
        """The formula's value, from a value for each part."""
        stack: list[T] = []
        remaining = iter(values)
        for item in self._formula:
            if isinstance(item, str):
                right = stack.pop()
                stack.append(combine(item, stack.pop(), right))
            else:
                stack.append(next(remaining))
        return stack[0]

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor]:
        lower, upper = self._evaluate((part.bounds for part in self._parts), _combine_bounds)
        if not (lower < upper).all():
            raise InputError(
                "The combined shape is empty: it intersects shapes that don't overlap."
            )
        return lower, upper

    @cached_property
    def volume(self) -> float:
        return self._interior().measure()

    @cached_property
    def surface_area(self) -> float:
        return self._boundary().measure()

    def _thinnest_side(self) -> float:
        return min(part._thinnest_side() for part in self._parts)

    def _contains(self, x: Tensor) -> Tensor:
        return self._evaluate((part._contains(x) for part in self._parts), _combine_masks)

    def _touches(self, x: Tensor, tolerance: float) -> Tensor:
        near, *others = (part._touches(x, tolerance) for part in self._parts)
        near = sum(others, near)
        return near.masked_scatter(near, super()._touches(x[near], tolerance)) if others else near

    def _interior(self) -> Spread:
        if len(self._parts) == 1:
            return self._parts[0]._interior()
        parts = self._evaluate(([part] for part in self._parts), _combine_covers)
        spreads, (lower, upper) = [part._interior() for part in parts], self.bounds
        cover, box = _cover(parts), float((upper - lower).prod())

        def in_box(unit: Tensor) -> Candidates:
            return Candidates.of(torch.lerp(lower, upper, unit))

        def in_parts(unit: Tensor) -> Candidates:
            owner, (points, normals, kept) = place_among(spreads, unit)
            # Where parts overlap, the first one supplies the points.
            for index, part in enumerate(parts[:-1]):
                kept &= (owner <= index) | ~part._contains(points)
            return Candidates(points, normals, kept)

        # One box keeps Sobol's points more even, which is worth some wasted candidates.
        place, size = (in_box, box) if box <= 2 * cover else (in_parts, cover)
        return Spread(self.dim, place, lambda: size).where(self._contains)

    def _boundary(self, of: Sequence[Region] = ()) -> Spread:
        if len(self._parts) == 1 and (not of or self in of):
            return self._parts[0]._boundary()
        named = {item for shape in of for item in formula_of(shape) if isinstance(item, Region)}
        # Drawing on the named parts alone finds a small hole as quickly as a large one.
        narrow = bool(named) and named <= set(self._parts)
        sources = [n for n, part in enumerate(self._parts) if not narrow or part in named]
        spreads = [self._parts[n]._boundary() for n in sources]
        cover = sum(spread.cover() for spread in spreads)

        def place(unit: Tensor) -> Candidates:
            owner, candidates = place_among(spreads, unit)
            return self._on_result(candidates, torch.tensor(sources)[owner], set(sources))

        spread = Spread(self.dim, place, lambda: cover, discrete=self.dim == 1)
        if narrow and all(len(formula_of(shape)) == 1 for shape in of):
            return spread
        return self._along(spread, of)

    def _on_result(self, candidates: Candidates, owner: Tensor, sources: set[int]) -> Candidates:
        """Keeps those points of the parts' boundaries that have the region on just one side."""
        points, normals, kept = candidates
        step = self._tolerance * normals
        probes = torch.cat([points - step, points + step])

        def sides(index: int, part: Region) -> Tensor:
            behind, ahead = part._contains(probes).view(2, -1)
            if index in sources:
                # Where faces coincide, the first one supplies the points.
                kept.logical_and_((owner <= index) | (behind == ahead))
            own = owner == index
            return torch.stack([behind | own, ahead & ~own])

        states = (sides(index, part) for index, part in enumerate(self._parts))
        behind, ahead = self._evaluate(states, _combine_masks)
        return Candidates(points, normals.where(behind[:, None], -normals), kept & (behind ^ ahead))

    def _distance(self, x: Tensor) -> Tensor:
        bound = self._bound(x)
        if self._outline is None:
            return bound
        return self._outline.improve(bound, x, self._contains)

    def _bound(self, x: Tensor) -> Tensor:
        return self._evaluate((part._distance(x) for part in self._parts), _combine_distances)

    @cached_property
    def _outline(self) -> "_Outline | None":
        """None, unless parts meet in a face that is no boundary, where `_bound` is wrongly 0."""
        if len(self._parts) == 1:
            return None
        boundary, draw = self._boundary(), sobol(self.dim, seed=0)
        points, normals, kept = boundary.place(draw(2**16))
        dropped, step = points[~kept], self._tolerance * normals[~kept]
        off = dropped[self._contains(dropped - step) == self._contains(dropped + step)]
        touched = sum(part._touches(off, self._tolerance / 2).long() for part in self._parts)
        shared = off[torch.as_tensor(touched) > 1]
        if not (self._bound(shared).abs() <= self._tolerance).any() or not kept.any():
            return None
        others = boundary.place(draw(2**14))
        return _Outline(points[kept], others.points[others.kept], self._tolerance)


class _Outline:
    """Dense points of a boundary. The distance to them, less their gaps, bounds that to it."""

    def __init__(self, points: Tensor, others: Tensor, tolerance: float) -> None:
        with needs_extra("physics"):
            from scipy.spatial import KDTree

        self._points = points.unique(dim=0)
        self._tree = KDTree(self._points.numpy())
        self._gap = 2 * float(self._tree.query(others.numpy())[0].max(initial=0)) + tolerance
        # A step off the shared face, in a direction that no face is likely to run along.
        self._aside = tolerance * (torch.arange(points.shape[1]).double() + math.e).sin()

    def improve(self, bound: Tensor, x: Tensor, contains: Callable[[Tensor], Tensor]) -> Tensor:
        def search(plain: Tensor) -> tuple[Tensor, Tensor]:
            nearest = self._tree.query(plain.numpy())[1]
            return torch.from_numpy(nearest), contains(plain + self._aside)

        index, inside = look_up(search, x)
        distance, inside = length(x - self._points[index].to(x)) - self._gap, inside.to(x.device)
        return torch.where(distance > bound.abs(), torch.where(inside, -distance, distance), bound)


def _combine_masks(sign: str, a: Tensor, b: Tensor) -> Tensor:
    return a | b if sign == "|" else a & (b if sign == "&" else ~b)


def _combine_distances(sign: str, a: Tensor, b: Tensor) -> Tensor:
    b = -b if sign == "-" else b
    # At a tie, `minimum` and `maximum` would average two gradients.
    return torch.where(a <= b if sign == "|" else a >= b, a, b)


def _combine_bounds(
    sign: str, a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    if sign == "|":
        return a[0].minimum(b[0]), a[1].maximum(b[1])
    return a if sign == "-" else (a[0].maximum(b[0]), a[1].minimum(b[1]))


def _combine_covers(sign: str, a: list[Region], b: list[Region]) -> list[Region]:
    """Parts that together hold all of the result."""
    if sign == "|":
        return a + b
    return a if sign == "-" else min(a, b, key=_cover)


def _cover(parts: list[Region]) -> float:
    return sum(part._interior().cover() for part in parts)
