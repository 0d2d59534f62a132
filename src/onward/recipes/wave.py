"""The wave equation uₜₜ = 4uₓₓ on a string that is held at both ends and let go from rest.

The problem is that of Wang, Yu and Perdikaris, arXiv:2007.14527. Its residual moves with the
parameters far faster than its other terms do, and NTK weights even that out. Points are (x, t).
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from onward import Job, TrainState
from onward.callbacks import CosineSchedule
from onward.physics import Box, Constraint, Interval, Problem, Validator, gradient, hessian

SPEED = 2.0


def initial_shape(points: Tensor) -> Tensor:
    x = math.pi * points[:, 0]
    return x.sin() + 0.5 * (4 * x).sin()


def reference(points: Tensor) -> Tensor:
    """For scoring only."""
    x, t = (math.pi * points).unbind(1)
    return x.sin() * (2 * t).cos() + 0.5 * (4 * x).sin() * (8 * t).cos()


class FourierNet(nn.Module):
    """An MLP on random Fourier features, which let it learn fast oscillations."""

    frequencies: Tensor

    def __init__(self, features: int, scales: list[float], width: int, depth: int) -> None:
        super().__init__()
        self.register_buffer(
            "frequencies", torch.randn(2, features) * torch.tensor(scales)[:, None]
        )
        sizes = [width if n else 2 * features for n in range(depth)]
        self.hidden = nn.ModuleList(nn.Linear(size, width) for size in sizes)
        self.last = nn.Linear(width, 1)

    def forward(self, points: Tensor) -> Tensor:
        angles = points @ self.frequencies
        features = torch.cat([angles.sin(), angles.cos()], dim=1)
        for layer in self.hidden:
            features = layer(features).tanh()
        u: Tensor = self.last(features)[:, 0]
        return u


def residual(model: nn.Module, points: Tensor) -> Tensor:
    second = hessian(model(points), points)
    return second[:, 1, 1] - SPEED**2 * second[:, 0, 0]


def velocity(model: nn.Module, points: Tensor) -> Tensor:
    return gradient(model(points), points)[:, 1]


def build(config: Any, place: Callable[[nn.Module], nn.Module]) -> Job:
    model = place(FourierNet(**config.model))
    string, method = Interval(0, 1).during(0, 1), "latin_hypercube"
    inside, edge = config.data.interior_points, config.data.edge_points
    constraints = {
        "pde": Constraint(residual, string.interior(method), batch_size=inside),
        "ends": Constraint(None, string.boundary(method), batch_size=edge),
        "shape": Constraint(None, string.initial(method), target=initial_shape, batch_size=edge),
        "rest": Constraint(velocity, string.initial(method), batch_size=edge),
    }
    grid = Box([0, 0], [1, 1]).grid(201)
    return Problem(constraints, config.training).job(
        TrainState(model, torch.optim.Adam(model.parameters(), **config.optimizer)),
        [Validator(grid, reference, labels=("x", "t")), CosineSchedule(min_lr=0, warmup_steps=200)],
    )
