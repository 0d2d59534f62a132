"""Steady flow in a unit square whose lid slides to the right, at a Reynolds number of 100.

The network gives the velocity (u, v) and the pressure p. Points are (x, y).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from onward import Job, TrainState
from onward.physics import (
    MLP,
    AdamThenGaussNewton,
    Box,
    Constraint,
    Inferencer,
    Problem,
    Validator,
    divergence,
    gradient,
)

REYNOLDS = 100
CAVITY = Box([0, 0], [1, 1])

# (y, u) along x = 0.5, from Table I of Ghia, Ghia and Shin, J. Comput. Phys. 48 (1982).
CENTRELINE = [
    (0.0000, 0.00000),
    (0.0547, -0.03717),
    (0.0625, -0.04192),
    (0.0703, -0.04775),
    (0.1016, -0.06434),
    (0.1719, -0.10150),
    (0.2813, -0.15662),
    (0.4531, -0.21090),
    (0.5000, -0.20581),
    (0.6172, -0.13641),
    (0.7344, 0.00332),
    (0.8516, 0.23151),
    (0.9531, 0.68717),
    (0.9609, 0.73722),
    (0.9688, 0.78871),
    (0.9766, 0.84123),
    (1.0000, 1.00000),
]


def fade(points: Tensor) -> Tensor:
    """0 at the lid's two corners, and 1 away from them. The walls' velocity jumps there, so no
    smooth field fits, and trying would spoil the rest."""
    x, y = points.detach().unbind(1)
    return (torch.minimum(x, 1 - x).hypot(1 - y) / 0.1).clamp(max=1)


def navier_stokes(model: nn.Module, points: Tensor) -> dict[str, Tensor]:
    u, v, p = model(points).unbind(1)
    du, dv, dp = gradient(u, points), gradient(v, points), gradient(p, points)
    equations = {
        "continuity": du[:, 0] + dv[:, 1],
        "momentum_x": u * du[:, 0] + v * du[:, 1] + dp[:, 0] - divergence(du, points) / REYNOLDS,
        "momentum_y": u * dv[:, 0] + v * dv[:, 1] + dp[:, 1] - divergence(dv, points) / REYNOLDS,
    }
    return {name: fade(points) * residual for name, residual in equations.items()}


def slip(model: nn.Module, points: Tensor) -> Tensor:
    """The fluid's velocity less the wall's."""
    u, v, _ = model(points).unbind(1)
    on_the_lid = (points[:, 1] == 1).to(u)
    return torch.stack([fade(points) * (u - on_the_lid), v], dim=1)


def fields(model: nn.Module, points: Tensor) -> dict[str, Tensor]:
    return dict(zip("uvp", model(points).unbind(1), strict=True))


class CavityNet(MLP):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__(2, 3, width, depth)

    def forward(self, points: Tensor) -> Tensor:
        return super().forward(2 * points - 1)


def build(config: Any, place: Callable[[nn.Module], nn.Module]) -> Job:
    model, data = place(CavityNet(**config.model).double()), config.data
    constraints = {
        "pde": Constraint(navier_stokes, CAVITY.interior("sobol"), batch_size=data.interior_points),
        "walls": Constraint(slip, CAVITY.boundary("sobol"), batch_size=data.wall_points, weight=10),
        # The equations leave a constant in the pressure free.
        "gauge": Constraint(lambda model, x: model(x)[:, 2], [[0.5, 0.5]]),
    }
    heights, speeds = zip(*CENTRELINE, strict=True)
    score = Validator([(0.5, y) for y in heights], speeds, lambda model, x: model(x)[:, 0])
    return Problem(constraints, config.training).job(
        TrainState(model, AdamThenGaussNewton(model.parameters(), **config.optimizer)),
        [score, Inferencer(CAVITY.grid(101), fields, labels=("x", "y"))],
    )
