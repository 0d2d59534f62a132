"""Allen–Cahn: uₜ = 10⁻⁴·uₓₓ + 5u − 5u³, with u(x, 0) = x² cos πx, periodic on [−1, 1].

The problem and its grid are those of Raissi, Perdikaris and Karniadakis. Points are (x, t).
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from onward import Job, TrainState
from onward.physics import (
    MLP,
    AdamThenGaussNewton,
    Box,
    CausalWeights,
    Constraint,
    Interval,
    PeriodicConstraint,
    Problem,
    ResidualSampling,
    Validator,
    gradient,
)

DIFFUSIVITY, RATE = 1e-4, 5.0
PLACES, TIMES = 512, 201
GRID = Box([-1, 0], [1 - 2 / PLACES, 1]).grid(PLACES, TIMES)


def initial_shape(x: Tensor) -> Tensor:
    return x * x * (math.pi * x).cos()


def reference(finer: int = 8, substeps: int = 5) -> Tensor:
    """The solution on GRID, for scoring only. Diffusion and reaction each have an exact step, and
    Strang's splitting takes them in turn."""
    count, dt = PLACES * finer, 1 / ((TIMES - 1) * substeps)
    u = initial_shape(torch.arange(count, dtype=torch.float64) * 2 / count - 1)
    waves = math.pi * torch.arange(count // 2 + 1, dtype=torch.float64)
    decay = (-DIFFUSIVITY * waves**2 * dt).exp()

    def react_half_a_step(u: Tensor) -> Tensor:
        return u / (u * u + (1 - u * u) * math.exp(-RATE * dt)).sqrt()

    states = [u[::finer]]
    for _ in range(TIMES - 1):
        for _ in range(substeps):
            u = react_half_a_step(torch.fft.irfft(decay * torch.fft.rfft(react_half_a_step(u))))
        states.append(u[::finer])
    return torch.stack(states, dim=1).flatten()


class AllenCahnNet(MLP):
    """Meets the initial condition whatever its weights are."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__(2, 1, width, depth)

    def forward(self, points: Tensor) -> Tensor:
        x, t = points.unbind(1)
        return initial_shape(x) + t * super().forward(points)[:, 0]


def fade(points: Tensor) -> Tensor:
    """0 at the two ends when t = 0, and 1 beyond the equation's own length and time from there.
    The initial slopes at the ends differ, and periodic ones can't, so no smooth field fits."""
    x, t = points.detach().unbind(1)
    return torch.hypot((1 - x.abs()) / (2 * math.sqrt(DIFFUSIVITY)), RATE * t).clamp(max=1)


def residual(model: nn.Module, points: Tensor) -> Tensor:
    u: Tensor = model(points)
    u_x, u_t = gradient(u, points).unbind(1)
    return fade(points) * (u_t - DIFFUSIVITY * gradient(u_x, points)[:, 0] - RATE * (u - u**3))


def value_and_slope(model: nn.Module, points: Tensor) -> dict[str, Tensor]:
    """The slope counts more as time passes, for the same reason."""
    u: Tensor = model(points)
    return {"u": u, "u_x": points.detach()[:, 1] * gradient(u, points)[:, 0]}


def build(config: Any, place: Callable[[nn.Module], nn.Module]) -> Job:
    model, data = place(AllenCahnNet(**config.model).double()), config.data
    ring = Interval(-1, 1).during(0, 1)
    constraints = {
        "pde": Constraint(
            residual,
            ring.interior("sobol"),
            batch_size=data.interior_points,
            adapt=None if data.adapt is None else ResidualSampling(**data.adapt),
            causal=None if data.causal is None else CausalWeights(**data.causal),
        ),
        "ends": PeriodicConstraint(
            value_and_slope,
            ring.boundary("sobol", where=lambda points: points[:, 0] < 0),
            shift=[2, 0],
            batch_size=data.edge_points,
            weight={"u_x": DIFFUSIVITY},  # A slope times the length of diffusion is a value.
        ),
    }
    return Problem(constraints, config.training).job(
        TrainState(model, AdamThenGaussNewton(model.parameters(), **config.optimizer)),
        [Validator(GRID, reference(), labels=("x", "t"))],
    )
