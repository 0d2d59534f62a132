"""Burgers' equation, uₜ + u·uₓ = ν·uₓₓ, with u(x, 0) = −sin πx and u(±1, t) = 0.

The problem and its grid are those of Raissi, Perdikaris and Karniadakis. Points are (x, t).
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onward import Job, TrainState
from onward.physics import (
    MLP,
    AdamThenGaussNewton,
    AdamThenLBFGS,
    Box,
    Constraint,
    Interval,
    Monitor,
    Problem,
    ResidualSampling,
    Validator,
    gradient,
)

VISCOSITY = 0.01 / math.pi


def collocation(focus: float) -> Callable[[int], Tensor]:
    """Even points; or with a `focus`, points that crowd where the shock is known to form."""
    even = Interval(-1, 1).during(0, 1).interior("sobol")

    def sample(count: int) -> Tensor:
        x, t = even(count).unbind(1)
        return torch.stack([(focus * x).sinh() / math.sinh(focus) if focus else x, t], dim=1)

    return sample


def reference(points: Tensor) -> Tensor:
    """The Cole–Hopf solution, by Gauss–Hermite quadrature. It is for scoring only."""
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite.hermgauss(100))
    origins = points[:, :1] - (4 * VISCOSITY * points[:, 1:]).sqrt() * nodes
    heat = weights.log() - (math.pi * origins).cos() / (2 * math.pi * VISCOSITY)
    return -((math.pi * origins).sin() * heat.softmax(1)).sum(1)


class BurgersNet(MLP):
    """Meets the initial and boundary conditions whatever its weights are."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__(2, 1, width, depth)

    def forward(self, points: Tensor) -> Tensor:
        x, t = points.unbind(1)
        return t * (1 - x * x) * super().forward(points)[:, 0] - (math.pi * x).sin()


def residual(model: nn.Module, points: Tensor) -> Tensor:
    u: Tensor = model(points)
    u_x, u_t = gradient(u, points).unbind(1)
    return u_t + u * u_x - VISCOSITY * gradient(u_x, points)[:, 0]


def steepness(model: nn.Module) -> dict[str, Tensor]:
    """uₓ in the middle of the shock, when it is steepest."""
    point = torch.tensor([[0.0, 1.6037 / math.pi]]).to(next(model.parameters())).requires_grad_()
    return {"shock_slope": gradient(model(point), point)[0, 0]}


def optimizer_for(model: nn.Module, config: Any) -> torch.optim.Optimizer:
    """Gauss–Newton, unless the config has settings for L-BFGS."""
    settings = config.optimizer
    if settings.iterations is None and settings.history is None:
        adam = {k: v for k, v in settings.items() if k not in ("iterations", "history")}
        return AdamThenGaussNewton(model.parameters(), **adam, **config.gauss_newton)
    iterations = 20 if settings.iterations is None else settings.iterations
    return AdamThenLBFGS(model.parameters(), **{**settings, "iterations": iterations})


def build(config: Any, place: Callable[[nn.Module], nn.Module]) -> Job:
    data = config.data
    model = place(BurgersNet(**config.model).double())
    pde = Constraint(
        residual,
        collocation(data.focus),
        batch_size=data.points,
        resample_every=data.resample_every,
        adapt=ResidualSampling(**data.adapt) if data.get("adapt") and data.resample_every else None,
    )
    grid = Box([-1, 0], [1, 0.99]).grid(256, 100)
    return Problem({"pde": pde}, config.training).job(
        TrainState(model, optimizer_for(model, config)),
        [Validator(grid, reference, labels=("x", "t")), Monitor(steepness)],
    )
