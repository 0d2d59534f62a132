"""Between the reduction and the update: normalise the gradient, give the verdict, and clip it."""

import math

import torch
from torch import Tensor

from onward.conf import TrainingConf
from onward.step import gradients
from onward.step.loss import Loss
from onward.step.tally import Tally, Verdict
from onward.torchutil.private import finite_check


class GradientCheck:
    """Reads the step's numbers at once, so that a bad gradient is never applied.

    `on_host` says that the gradients are whole tensors that can be read without waiting.
    """

    def __init__(self, conf: TrainingConf, loss: Loss, *, on_host: bool) -> None:
        self._conf, self._loss = conf, loss  # A callback may change the limit of the norm.
        # Elsewhere the norm is the quickest way to one answer for all tensors and all ranks.
        self._all_finite = finite_check() if on_host else None

    def normalise(self, found: list[Tensor], tally: Tally) -> None:
        """Make the gradient that of the weighted mean."""
        tally.read()
        _normalise(found, tally)

    def judge(self, found: list[Tensor], tally: Tally) -> Tensor | None:
        """Find out whether all is finite. Returns the gradient's norm, if that took it."""
        norm = None
        if self._all_finite is not None and self._conf.grad_clip_max_norm is None:
            finite = self._all_finite(found)
        else:
            norm = gradients.norm(found, self._loss.device)
            finite = math.isfinite(value := norm.item())
            tally.norm = value if finite else None
        if tally.verdict is Verdict.APPLY and not (finite and math.isfinite(tally.total)):
            tally.verdict = Verdict.NONFINITE
        return norm

    def judge_and_clip(self, found: list[Tensor], tally: Tally) -> None:
        norm, limit = self.judge(found, tally), self._conf.grad_clip_max_norm
        if norm is not None and limit is not None and tally.verdict is Verdict.APPLY:
            factor = (limit / (norm + 1e-6)).clamp(max=1.0)
            gradients.multiply(found, factor if self._loss.defers else factor.item())


class DeferredGradientCheck(GradientCheck):
    """Never waits for the GPU. Every update is applied, and step/backlog.py finds a bad one later.

    Only while bad steps are to be skipped, which a callback may change, does it read them at once.
    """

    def normalise(self, found: list[Tensor], tally: Tally) -> None:
        if self._conf.on_nonfinite == "skip":
            super().normalise(found, tally)
        elif not isinstance(tally.weight, Tensor):
            _normalise(found, tally)
        elif tally.divisor is not None:  # With no weight at all, the gradient is 0 and stays so.
            gradients.multiply(found, torch.div(tally.divisor, tally.weight).nan_to_num(0, 0, 0))

    def judge(self, found: list[Tensor], tally: Tally) -> Tensor | None:
        if self._conf.on_nonfinite == "skip":
            tally.read()  # on_before_update may only just have asked for that.
            return super().judge(found, tally)
        norm = gradients.norm(found, self._loss.device)
        (tally.norm,) = self._loss.scalars.collect([norm])
        return norm


def _normalise(found: list[Tensor], tally: Tally) -> None:
    if not tally.weight:
        tally.verdict = Verdict.EMPTY
    elif tally.divisor is not None and tally.weight != tally.divisor:
        gradients.multiply(found, tally.divisor / tally.weight)
