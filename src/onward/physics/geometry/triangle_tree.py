"""Questions about many points and many triangles at once, answered without randomness."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

_MOST_PAIRS = 2**14
_BRANCHES = 4


class TriangleTree:
    """A tree of boxes around [T, 3, 3] triangles, which many points descend together.

    Each box is turned to fit, because CAD programs cut curved faces into long, slanting slivers.
    """

    def __init__(self, triangles: Floats) -> None:
        self.triangles = triangles
        self._order = _neighbours_together(triangles.mean(1))
        self._shadows = _Boxes(triangles[self._order, :, :2])

    @cached_property
    def _boxes(self) -> "_Boxes":
        return _Boxes(self.triangles[self._order])

    def near(self, points: Floats, reach: Floats) -> Iterator[tuple[Indices, Indices]]:
        """Batches of (point, triangle) that hold every pair within the point's `reach`."""
        return ((rows, self._order[leaves]) for rows, leaves in self._boxes.near(points, reach))

    def encloses(self, points: Floats) -> Mask:
        """Whether a ray up from each point crosses an odd number of triangles."""
        crossings = np.zeros(len(points), dtype=np.intp)
        for rows, leaves in self._shadows.near(points[:, :2], np.zeros(len(points))):
            crossed = _cross_ray(self.triangles[self._order[leaves]] - points[rows, None])
            np.add.at(crossings, rows[crossed], 1)
        return np.equal(crossings % 2, 1)


class _Boxes:
    """Boxes around each of [T, 3, d] triangles, around each run of 4, of 16 and so on."""

    def __init__(self, triangles: Floats) -> None:
        count, _, dim = triangles.shape
        slack = 1e-13 * np.abs(triangles).max()
        self._levels: list[tuple[Floats, Floats, Floats]] = []
        run = 1
        while not self._levels or run < count:
            filled = np.pad(triangles, ((0, -count % run), (0, 0), (0, 0)), "edge")
            corners = filled.reshape(-1, 3 * run, dim).swapaxes(1, 2)
            offsets = corners - corners.mean(2, keepdims=True)
            axes = np.linalg.eigh(offsets @ offsets.swapaxes(1, 2))[1].swapaxes(1, 2).copy()
            turned = axes @ corners
            lower, upper = turned.min(2), turned.max(2)
            self._levels.insert(0, (axes, (lower + upper) / 2, (upper - lower) / 2 + slack))
            run *= _BRANCHES

    def near(self, points: Floats, reach: Floats) -> Iterator[tuple[Indices, Indices]]:
        pending = [(0, np.arange(len(points)), np.zeros(len(points), dtype=np.intp))]
        while pending:
            level, rows, parents = pending.pop()
            if len(rows) > _MOST_PAIRS:
                cut = len(rows) // 2
                pending += [(level, rows[cut:], parents[cut:]), (level, rows[:cut], parents[:cut])]
                continue
            children = (_BRANCHES * parents[:, None] + np.arange(_BRANCHES)).ravel()
            exists = children < len(self._levels[level][0])
            rows, nodes = rows.repeat(_BRANCHES)[exists], children[exists]
            axes, middle, half = (table.take(nodes, 0) for table in self._levels[level])
            turned = np.einsum("nij,nj->ni", axes, points.take(rows, 0))
            gaps = np.maximum(np.abs(turned - middle) - half, 0)
            kept = np.einsum("ni,ni->n", gaps, gaps) <= np.square(reach[rows])
            if level == len(self._levels) - 1:
                yield rows[kept], nodes[kept]
            elif kept.any():
                pending.append((level + 1, rows[kept], nodes[kept]))


def _neighbours_together(points: Floats) -> Indices:
    """An order in which every run of a power of two is a half of the run above, cut across."""
    count = len(points)
    depth = (count - 1).bit_length()
    order = np.arange(2**depth)
    for level in range(depth):
        groups = order.reshape(2**level, -1)
        # The indices from `count` on only fill the last runs, and stay at the end.
        places = points[np.where(groups < count, groups, groups[:, :1] % count)]
        keys = places[np.arange(len(groups)), :, np.ptp(places, axis=1).argmax(1)]
        keys[groups >= count] = np.inf
        order = np.take_along_axis(groups, keys.argsort(1, kind="stable"), 1).ravel()
    return order[:count]


def _cross_ray(triangles: Floats) -> Mask:
    """Whether each triangle crosses the z axis above the origin."""
    x, y, z = triangles.transpose(2, 1, 0)
    next_x, next_y = np.roll(x, -1, 0), np.roll(y, -1, 0)
    areas = x * next_y - y * next_x
    # A ray that meets an edge is taken to be moved by (ε, ε²). Both triangles of the edge then
    # agree on which of them it crosses.
    sides = np.sign(np.where(areas != 0, areas, np.where(y != next_y, y - next_y, next_x - x)))
    turn = sides.sum(0)
    crossed: Mask = (np.abs(turn) == 3) & (turn * (areas * np.roll(z, 1, 0)).sum(0) > 0)
    return crossed
