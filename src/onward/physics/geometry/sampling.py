"""Even samples of a set: points of the unit cube are mapped to candidates, and some are kept."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from onward.errors import InputError, suggest
from onward.physics import checks

Sampler = Callable[[int], Any]
"""Gives that many points as [N, d], or a tuple of them and further tensors with a row for each.
It draws from the global generators."""

Where = Callable[[Tensor], Any]
"""Gives a bool for each of [N, d] points."""

_BATCH = 2**16
# A set counts as empty once this many candidates have been tried and less than this share was kept.
_PATIENCE, _LEAST_SHARE = 2**20, 1e-5
# An estimate of a measure stops at this many kept candidates, or else at this many tried ones.
_ENOUGH_KEPT, _MOST_TRIED = 2**18, 2**24


def _uniform(dim: int) -> Callable[[int], Tensor]:
    return lambda count: torch.rand(count, dim, dtype=torch.float64)


def sobol(dim: int, seed: int | None = None) -> Callable[[int], Tensor]:
    """Each call continues one sequence. With a seed, the global generator is left alone."""
    return partial(SobolEngine(dim, scramble=True, seed=seed).draw, dtype=torch.float64)


def _latin_hypercube(dim: int) -> Callable[[int], Tensor]:
    uniform = _uniform(dim)
    return lambda count: (uniform(count).argsort(0) + uniform(count)) / count


_METHODS: dict[str, Callable[[int], Callable[[int], Tensor]]] = {
    "uniform": _uniform,
    "sobol": sobol,
    "latin_hypercube": _latin_hypercube,
}


class Candidates(NamedTuple):
    points: Tensor
    normals: Tensor
    """Zeros, for points of an inside."""
    kept: Tensor

    @classmethod
    def of(cls, points: Tensor, normals: Tensor | None = None) -> "Candidates":
        normals = torch.zeros_like(points) if normals is None else normals
        return cls(points, normals, torch.ones(len(points), dtype=torch.bool))


@dataclass(frozen=True)
class Spread:
    """A set of points, as those that are kept of an evenly covered larger set."""

    dim: int
    """That of the unit cube."""
    place: Callable[[Tensor], Candidates]
    cover: Callable[[], float]
    """The measure of the larger set."""
    known: Callable[[], float] | None = None
    """The measure of the set itself, if that needs no estimate."""
    discrete: bool = False
    """Whether the measure counts points."""

    def where(self, choose: Where | None) -> "Spread":
        if choose is None:
            return self
        if not callable(choose):
            raise InputError(
                "where is a function from points to bools, such as lambda x: x[:, 0] > 0, not "
                f"{choose!r:.80}. To pick a part of a boundary by its shape, use of=."
            )

        def place(unit: Tensor) -> Candidates:
            points, normals, kept = self.place(unit)
            if kept.any():
                kept = kept.masked_scatter(kept, _chosen(choose, points[kept]))
            return Candidates(points, normals, kept)

        return replace(self, place=place, known=None)

    def measure(self) -> float:
        if self.known:
            return self.known()
        cover, draw, kept, tried = self.cover(), sobol(self.dim, seed=0), 0, 0
        # Sobol's points are most even in runs whose length is a power of two.
        while tried.bit_count() != 1 or (kept < _ENOUGH_KEPT and tried < _MOST_TRIED):
            kept += int(self.place(draw(_BATCH)).kept.sum())
            tried += _BATCH
            _refuse_empty(kept, tried)
        estimate = cover * kept / tried
        return float(round(estimate)) if self.discrete else estimate


class DomainSampler:
    """The sampler that a domain gives. Call it with a count, for that many float64 points."""

    def __init__(
        self, spread: Spread, method: str, where: Where | None, *, normals: bool = False
    ) -> None:
        if not isinstance(method, str):
            raise InputError(
                f"The first argument names a sampling method, such as 'sobol', not {method!r:.80}. "
                "Give a choice of points as where=, and a count to the sampler: interior()(100)."
            )
        if method not in _METHODS:
            raise InputError(f"There is no sampling method {method!r}. {suggest(method, _METHODS)}")
        self._spread, self._method, self._normals = spread.where(where), method, normals
        self.where = where

    @cached_property
    def measure(self) -> float:
        """The length, area or volume of what is sampled; for the ends of a line, their number."""
        return self._spread.measure()

    def __call__(self, count: int) -> Any:
        size = count = checks.whole(count, "The number of points")
        draw = _METHODS[self._method](self._spread.dim)
        points, normals, found, tried = [], [], 0, 0
        while found < count:
            batch = self._spread.place(draw(size))
            if not tried and batch.kept.all():  # as with any plain shape
                return (batch.points, batch.normals) if self._normals else batch.points
            points.append(batch.points[batch.kept])
            normals.append(batch.normals[batch.kept])
            found, tried = found + len(points[-1]), tried + size
            _refuse_empty(found, tried)
            # Only this call's share sizes the next batch: a remembered one would change the draw.
            size = min(_BATCH, 64 + int(1.2 * (count - found) * tried / max(found, 1)))
        chosen = torch.cat(points)[:count]
        return (chosen, torch.cat(normals)[:count]) if self._normals else chosen


def pick(unit: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """For each number in [0, 1], an index as likely as its size, and a new number in [0, 1]."""
    ends = sizes.cumsum(0)
    position = unit * ends[-1]
    index = torch.bucketize(position, ends[:-1], right=True)
    return index, (1 - (ends[index] - position) / sizes[index]).clamp(0, 1)


def in_triangles(corners: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """An evenly placed point in each triangle, from two numbers in [0, 1] for each."""
    a, b, c = corners.unbind(1)
    return torch.lerp(a, torch.lerp(b, c, second[:, None]), first[:, None].sqrt())


def place_among(spreads: Sequence[Spread], unit: Tensor) -> tuple[Tensor, Candidates]:
    """Candidates that are even over several covers together, and the index of each one's spread."""
    sizes = torch.tensor([spread.cover() for spread in spreads], dtype=torch.float64)
    owner, first = pick(unit[:, 0], sizes)
    unit = torch.cat([first[:, None], unit[:, 1:]], 1)
    merged = Candidates.of(torch.empty_like(unit))
    for index in owner.unique().tolist():
        rows = (owner == index).nonzero()[:, 0]
        for whole, part in zip(merged, spreads[index].place(unit[rows]), strict=True):
            whole[rows] = part
    return owner, merged


def _chosen(choose: Where, points: Tensor) -> Tensor:
    given = choose(points)
    try:
        mask = torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError):
        found = type(given).__name__
    else:
        if mask.dtype == torch.bool and mask.shape in ((len(points),), (len(points), 1)):
            return mask.flatten().cpu()
        found = f"{mask.dtype} of the shape {[*mask.shape]}"
    raise InputError(
        f"where must give a bool for each of the {len(points)} points, as x[:, 0] > 0 does, "
        f"not {found}."
    )


def _refuse_empty(kept: int, tried: int) -> None:
    if tried >= _PATIENCE and kept < _LEAST_SHARE * tried:
        raise InputError(
            f"What is to be sampled is empty, or too small to find: {kept} of {tried:,} points "
            "tried were in it. Check that the combined shapes leave something, and that where= and "
            "of= pick a part of it. For a very small part, make a shape of its own."
        )
