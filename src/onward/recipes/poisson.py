"""Poisson's equation in weak form: −u″ = f on [−1, 1], where u = 0.1 sin 8πx + tanh 80x.

The problem and its elements are those of Kharazmi, Zhang and Karniadakis's hp-VPINNs.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from onward import Job, TrainState
from onward.physics import (
    MLP,
    AdamThenLBFGS,
    Constraint,
    Interval,
    Problem,
    Validator,
    WeakConstraint,
    gradient,
)


def source(x: Tensor) -> Tensor:
    step = (80 * x).tanh()
    return 0.1 * (8 * math.pi) ** 2 * (8 * math.pi * x).sin() + 2 * 80**2 * step * (1 - step**2)


def reference(x: Tensor) -> Tensor:
    """For scoring, and for the two boundary values."""
    return 0.1 * (8 * math.pi * x).sin() + (80 * x).tanh()


class SineNet(MLP):
    def __init__(self, width: int, depth: int, frequency: float) -> None:
        super().__init__(1, 1, width, depth, torch.sin)
        self.frequency = frequency

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.frequency * x)


def weak_form(model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """∫ (u′v′ − f v) = 0."""
    return gradient(model(x), x), -source(x)


def build(config: Any, place: Callable[[nn.Module], nn.Module]) -> Job:
    model = place(SineNet(**config.model).double())
    meshes = {
        name: WeakConstraint(weak_form, [*mesh.edges], functions=mesh.functions, points=mesh.points)
        for name, mesh in config.data.items()
    }
    constraints = {**meshes, "boundary": Constraint(None, [-1.0, 1.0], target=reference)}
    return Problem(constraints, config.training).job(
        TrainState(model, AdamThenLBFGS(model.parameters(), **config.optimizer)),
        [Validator(Interval(-1, 1).grid(2001), reference, labels=["x"])],
    )
