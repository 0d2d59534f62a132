"""Questions about many points and many triangles at once, with no randomness and no tolerances."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

_MOST_PAIRS = 2**15


class TriangleTree:
    """A binary tree of boxes around [T, 3, 3] triangles, which many points descend together."""

    def __init__(self, triangles: Floats) -> None:
        self.triangles, count = triangles, len(triangles)
        depth = (count - 1).bit_length()
        # Indices from `count` on fill the last level. They are sorted like copies, and are empty.
        order, centers = np.arange(2**depth), triangles.mean(1)
        for level in range(depth):
            groups = order.reshape(2**level, -1)
            places = centers[groups % count]
            widest = np.ptp(places, axis=1).argmax(1)
            keys = places[np.arange(len(groups)), :, widest]
            order = np.take_along_axis(groups, keys.argsort(1, kind="stable"), 1).ravel()
        self._order = order
        lower, upper = triangles.min(1)[order % count].T, triangles.max(1)[order % count].T
        lower[:, order >= count], upper[:, order >= count] = np.inf, -np.inf
        self._levels = [(lower.copy(), upper.copy())]
        for _ in range(depth):
            lower = np.minimum(lower[:, ::2], lower[:, 1::2])
            upper = np.maximum(upper[:, ::2], upper[:, 1::2])
            self._levels.insert(0, (lower, upper))

    def near(self, points: Floats, reach: Floats) -> Iterator[tuple[Indices, Indices]]:
        """Batches of (point, triangle) that hold every pair within the point's `reach`."""
        columns = points.T.copy()

        def within(rows: Indices, lower: Floats, upper: Floats) -> Mask:
            x = columns.take(rows, 1)
            gap = np.maximum(np.maximum(lower - x, x - upper), 0)
            return np.less_equal(np.square(gap).sum(0), np.square(reach[rows]))

        return self._pairs(len(points), within)

    def encloses(self, points: Floats) -> Mask:
        """Whether a ray up from each point crosses an odd number of triangles."""
        columns = points.T.copy()

        def under(rows: Indices, lower: Floats, upper: Floats) -> Mask:
            x = columns.take(rows, 1)
            return np.logical_and((x <= upper).all(0), (lower[:2] <= x[:2]).all(0))

        crossings = np.zeros(len(points), dtype=np.intp)
        for rows, index in self._pairs(len(points), under):
            np.add.at(crossings, rows[_cross_ray(self.triangles[index] - points[rows, None])], 1)
        return np.equal(crossings % 2, 1)

    def _pairs(
        self, count: int, wanted: Callable[[Indices, Floats, Floats], Mask]
    ) -> Iterator[tuple[Indices, Indices]]:
        pending = [(0, np.arange(count), np.zeros(count, dtype=np.intp))]
        while pending:
            level, rows, nodes = pending.pop()
            if len(rows) > _MOST_PAIRS:
                half = len(rows) // 2
                pending += [(level, rows[half:], nodes[half:]), (level, rows[:half], nodes[:half])]
                continue
            lower, upper = self._levels[level]
            kept = wanted(rows, lower.take(nodes, 1), upper.take(nodes, 1))
            rows, nodes = rows[kept], nodes[kept]
            if level == len(self._levels) - 1:
                yield rows, self._order[nodes]
            elif len(rows):
                pending.append((level + 1, rows.repeat(2), (2 * nodes[:, None] + [0, 1]).ravel()))


def _cross_ray(triangles: Floats) -> Mask:
    """Whether each triangle crosses the z axis above the origin."""
    x, y, z = triangles.transpose(2, 1, 0)
    next_x, next_y = np.roll(x, -1, 0), np.roll(y, -1, 0)
    areas = x * next_y - y * next_x
    # A ray that meets an edge is taken to be moved by (ε, ε²). Both triangles of the edge then
    # agree on which of them it crosses.
    sides = np.sign(np.where(areas != 0, areas, np.where(y != next_y, y - next_y, next_x - x)))
    turn = sides.sum(0)
    return np.logical_and(np.abs(turn) == 3, turn * (areas * np.roll(z, 1, 0)).sum(0) > 0)
