"""Polygons, through shapely."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from onward.errors import InputError, needs_extra
from onward.physics import checks
from onward.physics.geometry.distances import from_segments, length, look_up, signed
from onward.physics.geometry.domain import Domain
from onward.physics.geometry.sampling import in_triangles, pick


class Polygon(Domain):
    """The points of a plane inside a ring of [N, 2] vertices, and outside the rings in `holes`.

    A ring may run either way round, and may repeat its first vertex at its end. It needs the
    `physics` extra.
    """

    dim = 2

    def __init__(self, vertices: Any, holes: Iterable[Any] = ()) -> None:
        shapely = _shapely()
        if not isinstance(holes, Iterable):
            raise InputError(f"holes is a list with the vertices of each hole, not {holes!r:.80}.")
        inner = [_ring(hole, f"holes[{index}]") for index, hole in enumerate(holes)]
        shape = shapely.Polygon(_ring(vertices, "vertices"), inner)
        if not shape.is_valid:
            raise InputError(
                f"The polygon isn't valid: {shapely.is_valid_reason(shape)}. List the vertices in "
                "order along the edge, so that no edges cross, with the holes inside and apart."
            )
        # Oriented so, every edge has the inside on its left.
        self._shape = shapely.orient_polygons(shapely.remove_repeated_points(shape))
        shapely.prepare(self._shape)
        self.volume, self.surface_area = shape.area, shape.length
        lower, upper = torch.tensor(shape.bounds, dtype=torch.float64).view(2, 2)
        self.bounds = lower, upper

        rings = [torch.tensor(shapely.get_coordinates(r)) for r in shapely.get_rings(self._shape)]
        self._edges = torch.cat([torch.stack([ring[:-1], ring[1:]], 1) for ring in rings])
        along = self._edges[:, 1] - self._edges[:, 0]
        self._lengths = along.norm(dim=1)
        self._normals = torch.stack([along[:, 1], -along[:, 0]], 1) / self._lengths[:, None]
        self._edge_tree = shapely.STRtree(shapely.linestrings(self._edges.numpy()))

        triangles = shapely.get_parts(shapely.constrained_delaunay_triangles(self._shape))
        triangles = triangles[shapely.area(triangles) > 0]
        self._triangles = torch.tensor(shapely.get_coordinates(triangles)).view(-1, 4, 2)[:, :3]
        self._areas = torch.tensor(shapely.area(triangles))

    def _inside(self, unit: Tensor) -> Tensor:
        index, share = pick(unit[:, 0], self._areas)
        return in_triangles(self._triangles[index], share, unit[:, 1])

    def _surface(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        index, share = pick(unit[:, 0], self._lengths)
        start, end = self._edges[index].unbind(1)
        return torch.lerp(start, end, share[:, None]), self._normals[index]

    def _contains(self, x: Tensor) -> Tensor:
        return torch.from_numpy(_shapely().intersects_xy(self._shape, *x.numpy().T))

    def _distance(self, x: Tensor) -> Tensor:
        exact, (index, inside) = x.cpu().double(), look_up(self._search, x)
        start, end = self._edges[index].unbind(1)
        height = ((exact - start) * self._normals[index]).sum(1)
        distance = length(from_segments(exact, start, end))
        return signed(distance, height, inside, self._magnitude).to(x)

    def _search(self, x: Tensor) -> tuple[Tensor, Tensor]:
        nearest = self._edge_tree.nearest(_shapely().points(x.numpy()))
        return torch.from_numpy(nearest), self._contains(x)


def _ring(vertices: Any, name: str) -> Any:
    ring = checks.finite_tensor(vertices, name).double()
    if ring.ndim != 2 or ring.shape[1] != 2 or len(ring.unique(dim=0)) < 3:
        raise InputError(
            f"{name} must be at least three different points (x, y), as [N, 2]. Its shape is "
            f"{[*ring.shape]}."
        )
    return ring.numpy()


def _shapely() -> ModuleType:
    with needs_extra("physics"):
        import shapely

    module: ModuleType = shapely
    return module
