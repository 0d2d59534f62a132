"""Showing the step's gradient to the callbacks, which may leave the update out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from onward.step import gradients
from onward.step.loss import Loss
from onward.step.tally import Tally


@dataclass(frozen=True)
class ReviewedUpdate:
    """What callbacks see as `run.update`: a PendingUpdate, which describes it."""

    _loss: Loss
    turn: int
    parameters: Sequence[Tensor]
    tally: Tally

    @property
    def name(self) -> str:
        return self._loss.name

    @property
    def loss(self) -> float:
        self.tally.read()
        return float(self.tally.total / self.tally.weight) if self.tally.weight else math.nan

    @property
    def gradient_norm(self) -> float:
        return gradients.norm(gradients.gradients_of(self.parameters), self._loss.device).item()


Review = Callable[[ReviewedUpdate], bool]
"""False leaves the update out. It must say the same on every rank."""
