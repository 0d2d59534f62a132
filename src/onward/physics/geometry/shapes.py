"""Disks, spheres and cylinders."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from onward.errors import InputError
from onward.physics import checks
from onward.physics.geometry.distances import across_slabs, length
from onward.physics.geometry.domain import Domain
from onward.physics.geometry.sampling import pick


class _Ball(Domain):
    def __init__(self, center: Sequence[float], radius: float) -> None:
        self.center = checks.finite_tensor(center, "center").double()
        self.radius = checks.non_negative(radius, "radius")
        if self.center.shape != (self.dim,) or not radius:
            raise InputError(
                f"A {type(self).__name__.lower()} has a center ({', '.join('xyz'[: self.dim])}) "
                f"and a radius above 0: {center}, {radius}."
            )
        self.bounds = self.center - self.radius, self.center + self.radius
        self.surface_area = 2 * math.pi * self.radius * (1 if self.dim == 2 else 2 * self.radius)
        self.volume = self.surface_area * self.radius / self.dim

    def _distance(self, x: Tensor) -> Tensor:
        return length(x - self.center.to(x)) - self.radius

    def _contains(self, x: Tensor) -> Tensor:
        return torch.le((x - self.center).norm(dim=1), self.radius)


class Disk(_Ball):
    """The points of a plane within `radius` of `center`."""

    dim = 2

    def __init__(self, center: Sequence[float] = (0.0, 0.0), radius: float = 1.0) -> None:
        super().__init__(center, radius)

    def _inside(self, unit: Tensor) -> Tensor:
        return self.center + self.radius * unit[:, 1:].sqrt() * _on_circle(unit[:, 0])

    def _surface(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        normals = _on_circle(unit[:, 0])
        return self.center + self.radius * normals, normals


class Sphere(_Ball):
    """The points of space within `radius` of `center`."""

    dim = 3

    def __init__(self, center: Sequence[float] = (0.0, 0.0, 0.0), radius: float = 1.0) -> None:
        super().__init__(center, radius)

    def _inside(self, unit: Tensor) -> Tensor:
        return self.center + self.radius * unit[:, 2:] ** (1 / 3) * self._surface(unit)[1]

    def _surface(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        # Slices of a sphere that are equally thick have equal areas.
        z = 2 * unit[:, 1:2] - 1
        normals = torch.cat([(1 - z**2).sqrt() * _on_circle(unit[:, 0]), z], 1)
        return self.center + self.radius * normals, normals


class Cylinder(Domain):
    """A solid round cylinder, whose flat ends have their centres at `start` and `end`."""

    dim = 3

    def __init__(self, start: Sequence[float], end: Sequence[float], radius: float) -> None:
        self.start = checks.finite_tensor(start, "start").double()
        self.end = checks.finite_tensor(end, "end").double()
        self.radius = checks.non_negative(radius, "radius")
        in_space = self.start.shape == self.end.shape == (3,)
        if not in_space or self.start.equal(self.end) or not radius:
            raise InputError(
                "A cylinder has two different ends (x, y, z) and a radius above 0: "
                f"{start}, {end}, {radius}."
            )
        self._height = float((self.end - self.start).norm())
        self._axis = (self.end - self.start) / self._height
        across = torch.linalg.cross(self._axis, torch.eye(3).double()[self._axis.abs().argmin()])
        across /= across.norm()
        self._plane = torch.stack([across, torch.linalg.cross(self._axis, across)])
        reach = self.radius * self._plane.norm(dim=0)
        self.bounds = self.start.minimum(self.end) - reach, self.start.maximum(self.end) + reach
        cap, wall = math.pi * self.radius**2, 2 * math.pi * self.radius * self._height
        self._areas = torch.tensor([cap, wall, cap], dtype=torch.float64)
        self.volume, self.surface_area = cap * self._height, 2 * cap + wall

    def _inside(self, unit: Tensor) -> Tensor:
        outwards = _on_circle(unit[:, 1]) @ self._plane
        middle = torch.lerp(self.start, self.end, unit[:, :1])
        return middle + self.radius * unit[:, 2:].sqrt() * outwards

    def _surface(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        face, share = pick(unit[:, 0], self._areas)
        wall = face == 1
        placed = torch.stack([share.where(wall, face / 2), unit[:, 1], share.where(~wall, 1)], 1)
        outwards = _on_circle(unit[:, 1]) @ self._plane
        return self._inside(placed), outwards.where(wall[:, None], (face[:, None] - 1) * self._axis)

    def _distance(self, x: Tensor) -> Tensor:
        # Sums in place of matrix products, which autocast and TF32 would round.
        offset = x - self.start.to(x)
        along = (offset * self._axis.to(x)).sum(1)
        radial = length(offset - along[:, None] * self._axis.to(x)) - self.radius
        return across_slabs(torch.stack([radial, torch.maximum(-along, along - self._height)], 1))


def _on_circle(turns: Tensor) -> Tensor:
    angle = 2 * math.pi * turns
    return torch.stack([angle.cos(), angle.sin()], dim=1)
