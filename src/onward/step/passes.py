"""The first part of a step: a forward and a backward pass for each microbatch."""

from typing import Any

import torch

from onward.conf import TrainingConf
from onward.data.batching import Microbatch, Microbatches
from onward.errors import InputError
from onward.metrics.scalars import Scalar
from onward.step.loss import Loss, Output
from onward.step.loss_scale import Scale
from onward.step.reduction import Reduction
from onward.step.tally import Share, Tally
from onward.torchutil import rng

_FORWARD = rng.Purpose.FORWARD


class Passes:
    """Runs the user's loss eagerly. `turn` tells the random numbers of several losses apart."""

    def __init__(
        self, loss: Loss, reduction: Reduction, scale: Scale, conf: TrainingConf, turn: int
    ) -> None:
        self._loss, self._reduction, self._scale = loss, reduction, scale
        self._conf, self._turn = conf, turn  # A callback may change the seed.

    def run(self, step: int, microbatches: Microbatches, examples: int) -> Tally:
        """Leave in `.grad` the weighted sum over all ranks, divided by the tally's `divisor`."""
        reduction, scale, tally = self._reduction, self._scale.value, Tally()
        # The total weight isn't known until the end, so divide by a guess and correct it then.
        guess = examples * self._scale.weight_per_example
        # The reduction over ranks is a mean, where a sum is wanted.
        times = reduction.ranks * scale
        alone = reduction.sees_every_batch and len(microbatches) == 1
        share, tally.divisor = None, guess / scale
        for microbatch in microbatches:
            if tally.batches:
                reduction.accumulate(share)
            output = self._measure(step, microbatch)
            tally.add(microbatch, output)
            weight = output.measured.weight_for_arithmetic()
            if not isinstance(weight, torch.Tensor):
                if alone and weight:  # Then there is nothing to guess.
                    guess, tally.divisor = weight, weight / scale
                share = self._share(output.loss, weight * times / guess)
            elif alone and scale == 1:
                share, tally.divisor = Share(_differentiable(output.loss), None, weight), None
            else:
                share = _share_on_device(output.loss, weight, times / guess)
            del output  # Its outputs would hold memory through the backward pass.
        reduction.finish(share, tally)
        return tally

    def _measure(self, step: int, microbatch: Microbatch) -> Output:
        seed = rng.derive(self._conf.seed, _FORWARD, step, microbatch.offset, self._turn)
        rng.seed_all(seed, self._loss.device)
        return self._loss.measure(microbatch.batch, microbatch.size)

    def _share(self, loss: Any, factor: float) -> Share | None:
        """None if the microbatch adds nothing, and nobody else counts on its backward pass."""
        if factor == 0 and not self._reduction.needs_every_pass:
            return None
        loss = _differentiable(loss)
        if factor == 1:
            return Share(loss, None, None)
        # A loss scale doesn't fit in float16.
        dtype = torch.float64 if loss.dtype == torch.float64 else torch.float32
        seed = torch.ones_like(loss, dtype=dtype) * factor
        return Share(loss, seed, None if factor else torch.zeros((), device="cpu"))


def _share_on_device(loss: Any, weight: Scalar, factor: float) -> Share:
    loss, seed = _differentiable(loss), weight * factor
    return Share(loss, seed.view(loss.shape) if loss.dim() else seed, weight)


def _differentiable(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or not loss.requires_grad:
        raise InputError(
            "The loss doesn't depend on any trainable parameter. loss_fn must return the "
            "tensor itself, without .item(), .detach() or torch.no_grad()."
        )
    return loss
