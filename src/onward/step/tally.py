"""What the parts of a step hand to each other, beside the gradient."""

from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from onward.data.batching import Microbatch
from onward.metrics.deferred import Deferred
from onward.metrics.scalars import Means, Scalar
from onward.step.loss import Measured, Output


class Verdict(Enum):
    APPLY = auto()
    EMPTY = auto()  # The step has no weight at all.
    OVERFLOW = auto()
    NONFINITE = auto()
    SKIPPED = auto()  # by a callback


class Share(NamedTuple):
    """A microbatch's part in the gradient: that of `loss`, times `seed` if there is one."""

    loss: Tensor
    seed: Tensor | None
    weight: Tensor | None
    """If it may be 0. Then the microbatch must add nothing, whatever its gradient is."""


class Tally:
    """The sums over one evaluation of a loss. After the reduction, they cover all ranks.

    Before `read`, only the counts and the weight are known, and the weight may be a tensor.
    """

    total = 0.0
    """The weighted losses."""
    weight: Scalar = 0
    images = videos = 0
    divisor: float | None = None
    """What the gradient has been divided by so far. None stands for the weight itself."""
    norm: Scalar | None = None
    """The gradient's norm before clipping, if it was computed."""
    step_length: float | None = None
    """What the optimizer's line search found, if it says so and uses no learning rate."""
    verdict = Verdict.APPLY
    """The same on every rank."""
    _is_read = False
    _over_ranks: tuple[Scalar, Scalar] | None = None

    def __init__(self) -> None:
        self.means = Means()
        """This rank's figures for the log."""
        self.batches: list[tuple[int, int, Measured]] = []
        """The offset, the size and the numbers of each of this rank's microbatches."""

    def add(self, microbatch: Microbatch, output: Output) -> None:
        weight = output.measured.weight_for_arithmetic()
        self.weight = self.weight + weight if self.batches else weight
        self.batches.append((microbatch.offset, microbatch.size, output.measured))
        self.images += output.images
        self.videos += output.videos

    def total_on_device(self) -> Scalar:
        """This rank's, without waiting for it."""
        total: Scalar = 0.0
        for _, _, measured in self.batches:
            loss, weight = measured.loss, measured.weight
            loss = loss.tensor if type(loss) is Deferred else loss
            if type(weight) is Deferred:
                total = total + torch.where(weight.tensor > 0, loss * weight.tensor, 0.0)
            elif weight:
                total = total + loss * weight
        return total

    def cover_all_ranks(self, total: Scalar, weight: Scalar) -> None:
        self._over_ranks = total, weight
        self.weight = weight.tensor if type(weight) is Deferred else weight

    def read(self) -> None:
        """Make every number a Python one. On a GPU this waits until they have arrived."""
        if not self._is_read:
            self._is_read, self.weight = True, 0
            for _, _, measured in self.batches:
                self.total += measured.add_to(self.means)
                self.weight += measured.weight
        if self._over_ranks is not None:
            self.total, self.weight = map(float, self._over_ranks)
        if self.norm is not None:
            self.norm = float(self.norm)
