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
from onward.physics import (
    MLP,
    AdamThenGaussNewton,
    Box,
    Constraint,
    FourierFeatures,
    Interval,
    Problem,
    Validator,
    gradient,
    hessian,
)

SPEED = 2.0


def initial_shape(points: Tensor) -> Tensor:
    x = math.pi * points[:, 0]
    return x.sin() + 0.5 * (4 * x).sin()


def reference(points: Tensor) -> Tensor:
    """For scoring only."""
    x, t = (math.pi * points).unbind(1)
    return x.sin() * (2 * t).cos() + 0.5 * (4 * x).sin() * (8 * t).cos()


class FourierNet(MLP):
    """An MLP on random Fourier features, which let it learn fast oscillations."""

    frequencies: Tensor

    def __init__(self, features: int, scales: list[float], width: int, depth: int) -> None:
        super().__init__(2 * features, 1, width, depth)
        # The model's own buffer, because saved runs of this recipe have it under that name.
        self.register_buffer("frequencies", FourierFeatures(2, features, [*scales]).frequencies)

    def forward(self, points: Tensor) -> Tensor:
        angles = points @ self.frequencies
        return super().forward(torch.cat([angles.sin(), angles.cos()], dim=1))[:, 0]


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
    problem = Problem(constraints, config.training)
    score = Validator(Box([0, 0], [1, 1]).grid(201), reference, labels=("x", "t"))
    too_large = sum(map(torch.numel, model.parameters())) > AdamThenGaussNewton.MAX_PARAMETERS
    if too_large or not config.get("gauss_newton"):
        adam = torch.optim.Adam(model.parameters(), **config.optimizer)
        schedule = CosineSchedule(min_lr=0, warmup_steps=200)
        return problem.job(TrainState(model, adam), [score, schedule])
    newton = AdamThenGaussNewton(
        model.double().parameters(), **config.optimizer, **config.gauss_newton
    )
    return problem.job(TrainState(model, newton), [score])
