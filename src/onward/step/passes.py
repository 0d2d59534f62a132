"""The first part of a step: a forward and a backward pass for each microbatch."""

from typing import Any

import torch

from onward.conf import TrainingConf
from onward.data.batching import Microbatch
from onward.errors import InputError
from onward.metrics.scalars import Scalar
from onward.step import gradients
from onward.step.loss import Loss
from onward.step.loss_scale import Unscaled
from onward.step.reduction import Reduction
from onward.step.tally import Tally
from onward.torchutil import rng

_FORWARD = rng.Purpose.FORWARD


class Passes:
    """Runs the user's loss eagerly. `turn` tells the random numbers of several losses apart."""

    def __init__(
        self, loss: Loss, reduction: Reduction, scale: Unscaled, conf: TrainingConf, turn: int
    ) -> None:
        self._loss, self._reduction, self._scale = loss, reduction, scale
        self._conf, self._turn = conf, turn  # A callback may change the seed.

    def run(self, step: int, microbatches: list[Microbatch], examples: int) -> Tally:
        """Leave in `.grad` the weighted sum over all ranks, divided by the tally's `divisor`."""
        loss, reduction, scale, tally = self._loss, self._reduction, self._scale.value, Tally()
        # The total weight isn't known until the end, so divide by a guess and correct it then.
        guess = examples * self._scale.weight_per_example
        known_at_once = reduction.ranks == len(microbatches) == 1 and not loss.defers
        share = None
        for microbatch in microbatches:
            if share is not None:
                reduction.accumulate(share)
            seed = rng.derive(self._conf.seed, _FORWARD, step, microbatch.offset, self._turn)
            rng.seed_all(seed, loss.device)
            output = loss.measure(microbatch.batch, microbatch.size, tally.means)
            tally.add(microbatch, output)
            if known_at_once:
                guess = output.weight or guess
            # The reduction over ranks is a mean, where a sum is wanted.
            share = self._share(output.loss, output.weight * (reduction.ranks * scale) / guess)
            del output  # Its outputs would hold memory through the backward pass.
        reduction.finish(share, tally)
        tally.divisor = guess / scale
        return tally

    def _share(self, loss: Any, factor: Scalar) -> torch.Tensor | None:
        """What to differentiate for one microbatch; None if it adds nothing."""
        deferred = isinstance(factor, torch.Tensor)
        if not deferred and factor == 0 and not self._reduction.needs_every_pass:
            return None
        if not isinstance(loss, torch.Tensor) or not loss.requires_grad:
            raise InputError(
                "The loss doesn't depend on any trainable parameter. loss_fn must return the "
                "tensor itself, without .item(), .detach() or torch.no_grad()."
            )
        if not deferred and factor == 1:
            return loss
        # A loss scale doesn't fit in float16.
        share: torch.Tensor = (loss.float() if loss.element_size() < 4 else loss) * factor
        if deferred or factor == 0:
            gradients.gate(share, torch.as_tensor(factor > 0))
        return share
