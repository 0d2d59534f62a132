"""The region that closed surfaces of triangles enclose."""

import itertools
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward.errors import InputError, needs_extra
from onward.physics.geometry.distances import from_triangles, look_up, signed
from onward.physics.geometry.region import Region
from onward.physics.geometry.sampling import Candidates, Spread, in_triangles, pick
from onward.physics.geometry.triangle_tree import Floats, Indices, TriangleTree

_OUTSIDE, _INSIDE, _UNSURE = 0, 1, 2
_MOST_PIECES = 2**18


class Solid(Region):
    """The points from which a ray crosses [T, 3, 3] triangles an odd number of times.

    That doesn't depend on how the triangles are wound, so it can tell which way each one faces.
    """

    dim = 3

    def __init__(self, triangles: Floats, name: str) -> None:
        corners = torch.from_numpy(triangles)
        self.bounds = corners.amin((0, 1)), corners.amax((0, 1))
        self._tree = TriangleTree(triangles)
        normals = torch.linalg.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
        areas = normals.norm(dim=1) / 2
        normals = (normals / (2 * areas[:, None])).nan_to_num(0, 0, 0)
        centers, step = corners.mean(1), self._tolerance * normals
        behind = torch.from_numpy(self._tree.encloses((centers - step).numpy()))
        ahead = torch.from_numpy(self._tree.encloses((centers + step).numpy()))
        # The other triangles have no area, or lie where two bodies meet.
        self._exposed = behind ^ ahead
        if not self._exposed.any():
            raise InputError(f"{name} is flat, or has a flat body: it encloses no volume.")
        self._corners = corners.where(behind[:, None, None], corners.flip(1))
        self._normals = normals.where(behind[:, None], -normals)
        self._faces = self._exposed.nonzero()[:, 0]
        self._areas = areas[self._faces]
        heights = ((centers - self.bounds[0]) * self._normals).sum(1)[self._faces]
        # Draws depend on these sums, and torch's would depend on the number of threads.
        self.volume = float((heights * self._areas).numpy().sum()) / 3
        self.surface_area = float(self._areas.numpy().sum())

    def _interior(self) -> Spread:
        lower, upper = self.bounds

        def place(unit: Tensor) -> Candidates:
            return Candidates.of(torch.lerp(lower, upper, unit))

        box = Spread(3, place, lambda: float((upper - lower).prod()))
        return replace(box.where(self._contains), known=lambda: self.volume)

    def _surface(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        index = self._faces[pick(unit[:, 0], self._areas)[0]]
        return in_triangles(self._corners[index], unit[:, 1], unit[:, 2]), self._normals[index]

    def _contains(self, x: Tensor) -> Tensor:
        points, (lower, upper) = x.numpy(), self.bounds
        boxed = ((lower <= x) & (x <= upper)).all(1).numpy()
        states = np.full(len(x), _OUTSIDE)
        states[boxed] = self._voxels[*self._cells(points[boxed]).T]
        unsure = states == _UNSURE
        states[unsure] = self._tree.encloses(points[unsure])
        return torch.from_numpy(states == _INSIDE)

    def _touches(self, x: Tensor, tolerance: float) -> Tensor:
        return self._nearest(x, torch.full_like(x[:, 0], tolerance)) >= 0

    def _distance(self, x: Tensor) -> Tensor:
        exact, (index, inside) = x.cpu().double(), look_up(self._search, x)
        height = ((exact - self._corners[index, 0]) * self._normals[index]).sum(1)
        distance = self._from(exact, index)
        return signed(distance, height, inside, self._magnitude).to(x)

    def _search(self, x: Tensor) -> tuple[Tensor, Tensor]:
        guess = self._faces[self._center_tree.query(x.numpy())[1]]
        index = self._nearest(x, self._from(x, guess))
        return index.where(index >= 0, guess), self._contains(x)

    def _from(self, x: Tensor, index: Tensor) -> Tensor:
        return from_triangles(x, self._corners[index], self._normals[index])

    def _nearest(self, x: Tensor, reach: Tensor) -> Tensor:
        """Each point's nearest triangle within its reach, or -1. `reach` shrinks on the way."""
        nearest = torch.full((len(x),), -1)
        for pairs in self._tree.near(x.numpy(), reach.numpy()):
            rows, index = (torch.from_numpy(half) for half in pairs)
            rows, index = rows[self._exposed[index]], index[self._exposed[index]]
            distances = self._from(x[rows], index)
            reach.scatter_reduce_(0, rows, distances, "amin")
            best = distances == reach[rows]
            nearest.scatter_reduce_(0, rows[best], index[best], "amax", include_self=False)
        return nearest

    @cached_property
    def _center_tree(self) -> Any:
        with needs_extra("physics"):
            from scipy.spatial import KDTree

        return KDTree(self._corners[self._faces].mean(1).numpy())

    @property
    def _resolution(self) -> int:
        return min(96, 2 * int(len(self._corners) ** 0.5))

    def _cells(self, points: Floats) -> Indices:
        lower, upper = (corner.numpy() for corner in self.bounds)
        cells: Indices = ((points - lower) / (upper - lower) * self._resolution).astype(np.intp)
        return cells.clip(0, self._resolution - 1)

    @cached_property
    def _voxels(self) -> Any:
        """A grid over the bounds. Only points in cells that a triangle may cut need a ray."""
        with needs_extra("physics"):
            from scipy import ndimage

        size, (lower, upper) = self._resolution, self.bounds
        least, most = _boxes_of_pieces(self._tree.triangles, (upper - lower).numpy() / size)
        ends = self._cells(least - self._tolerance), self._cells(most + self._tolerance) + 1
        # Signs at the corners of each piece's box add up, along all axes, to 1 within the box.
        marks = np.zeros((size + 1,) * 3, dtype=np.intp)
        for corner in itertools.product((0, 1), repeat=3):
            at = tuple(ends[end][:, axis] for axis, end in enumerate(corner))
            np.add.at(marks, at, (-1) ** sum(corner))
        cut = marks.cumsum(0).cumsum(1).cumsum(2)[:-1, :-1, :-1] > 0
        # One ray settles a whole connected group of uncut cells.
        groups, count = ndimage.label(~cut)
        members = np.zeros(count + 1, dtype=np.intp)
        members[groups.ravel()] = np.arange(groups.size)
        unit = (np.stack(np.unravel_index(members, cut.shape), 1) + 0.5) / size
        inside = self._tree.encloses(torch.lerp(lower, upper, torch.from_numpy(unit)).numpy())
        return np.where(cut, _UNSURE, inside[groups]).astype(np.int8)


def _boxes_of_pieces(triangles: Floats, cell: Floats) -> tuple[Floats, Floats]:
    """Cuts triangles into pieces of about a cell's size, and gives the pieces' bounds."""
    sides = np.abs((np.roll(triangles, 1, 1) - np.roll(triangles, -1, 1)) / cell).max(2)
    # The apex faces the shortest side, so that a sliver is cut along its length only.
    order = (sides.argmin(1)[:, None] + np.arange(3)) % 3
    cuts = np.stack([sides.max(1), sides.min(1)], 1) / 2
    cuts = np.maximum(np.ceil(cuts), 1)
    while cuts.prod(1).sum() > len(triangles) + _MOST_PIECES:
        cuts = np.ceil(cuts / 2)
    counts = cuts.prod(1).astype(np.intp)
    owner = np.arange(len(triangles)).repeat(counts)
    long, wide = cuts[owner].T[:, :, None]
    row, column = np.divmod(
        (np.arange(len(owner)) - (counts.cumsum() - counts)[owner])[:, None], wide
    )
    apex, left, right = triangles[owner[:, None], order[owner]].swapaxes(0, 1)
    corners = [
        apex + (row + i) / long * (left - apex + (column + j) / wide * (right - left))
        for i, j in itertools.product((0, 1), repeat=2)
    ]
    return np.minimum.reduce(corners), np.maximum.reduce(corners)
