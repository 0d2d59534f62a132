"""Between the reduction and the update: normalise and clip the gradient, and give the verdict."""

import math
from typing import Any

import torch
from torch import Tensor

from onward.conf import TrainingConf
from onward.step import gradients
from onward.step.tally import Tally, Verdict
from onward.torchutil.private import finite_check


class GradientCheck:
    """Reads the step's numbers at once, so that a bad gradient is never applied.

    `on_host` says that the gradients are whole tensors that can be read without waiting.
    """

    def __init__(self, conf: TrainingConf, device: torch.device, *, on_host: bool) -> None:
        self._conf, self._device = conf, device  # A callback may change the limit of the norm.
        # Elsewhere the norm is the quickest way to one answer for all tensors and all ranks.
        self._all_finite = finite_check() if on_host else None

    def __call__(self, step: int, found: list[Tensor], tally: Tally) -> None:
        if isinstance(tally.total, Tensor) or isinstance(tally.weight, Tensor):
            tally.total, tally.weight = float(tally.total), float(tally.weight)
        if not _normalise(found, tally):
            return
        if self._all_finite is not None and self._conf.grad_clip_max_norm is None:
            finite = self._all_finite(found)
        else:
            norm = gradients.norm(found, self._device)
            if finite := bool(norm.isfinite()):
                self._clip(found, norm, tally)
        if not (finite and math.isfinite(tally.total)):
            tally.verdict = Verdict.NONFINITE

    def _clip(self, found: list[Tensor], norm: Tensor, tally: Tally) -> None:
        if (limit := self._conf.grad_clip_max_norm) is not None:
            factor = (limit / (norm + 1e-6)).clamp(max=1.0)
            gradients.multiply(found, factor.item() if factor.is_cpu else factor)
        tally.norm = norm

    def first_missed(self) -> int | None:
        """The first step whose update was applied although it wasn't finite."""
        return None


class DeferredGradientCheck(GradientCheck):
    """Never waits for the GPU. Every update is applied, and a bad one is found out later.

    Only while bad steps are to be skipped, which a callback may change, does it read them at once.
    """

    _first_nonfinite: Any = -1

    def __call__(self, step: int, found: list[Tensor], tally: Tally) -> None:
        if self._conf.on_nonfinite == "skip":
            super().__call__(step, found, tally)
            return
        if isinstance(weight := tally.weight, Tensor):
            gradients.multiply(found, torch.where(weight > 0, tally.divisor / weight, 0.0))
        elif not _normalise(found, tally):
            return
        norm, first = gradients.norm(found, self._device), self._first_nonfinite
        finite = norm.isfinite() & torch.isfinite(tally.total + 0 * norm)
        self._first_nonfinite = torch.where(finite | (first >= 0), first, step)
        self._clip(found, norm, tally)

    def first_missed(self) -> int | None:
        return step if (step := int(self._first_nonfinite)) >= 0 else None


def _normalise(found: list[Tensor], tally: Tally) -> bool:
    """Make the gradient that of the weighted mean. False if there is no weight to divide by."""
    if not tally.weight:
        tally.verdict = Verdict.EMPTY
        return False
    if tally.weight != tally.divisor:
        gradients.multiply(found, tally.divisor / tally.weight)
    return True
