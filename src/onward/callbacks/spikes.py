"""Leaving out the updates that would throw a run off."""

import math
from typing import Any

import numpy as np

from onward.callbacks.base import Callback
from onward.callbacks.run import Run
from onward.checks import whole_number
from onward.errors import InputError

# Where recent values hardly vary, a difference in their last digits is still no spike.
_LEAST_SPREAD = 0.01


class SpikeGuard(Callback):
    """Leaves out an update whose loss or gradient norm is far above those of the recent steps.

    Args:
        window: how many of the last applied updates to compare with.
        sigmas: a spike lies this many of their standard deviations above the highest of them.
        warmup: how many updates it must have seen before it leaves one out.
        patience: after this many spikes in a row, it takes the new level for normal, and warms up
            again. Otherwise a lasting change in the data would end all training.
    """

    def __init__(
        self, window: int = 128, sigmas: float = 6.0, *, warmup: int = 10, patience: int = 10
    ) -> None:
        self._window = whole_number(window, "window", 2)
        self._warmup = min(whole_number(warmup, "warmup", 2), self._window)
        self._patience = whole_number(patience, "patience")
        if not isinstance(sigmas, int | float) or not 0 < sigmas < math.inf:
            raise InputError(f"sigmas must be a number above 0, not {sigmas!r}.")
        self._sigmas = float(sigmas)
        # By the name of the loss, since a GAN's two have nothing in common.
        self._recent: dict[str, list[list[float]]] = {}
        self._in_a_row: dict[str, int] = {}

    def on_before_update(self, run: Run) -> None:
        name, figures = run.update.name, [run.update.loss, run.update.gradient_norm]
        if not all(map(math.isfinite, figures)):
            return  # `on_nonfinite` decides.
        recent = self._recent.get(name, [])[-self._window :]
        if self._is_spike(figures, recent):
            if (earlier := self._in_a_row.get(name, 0)) < self._patience:
                self._in_a_row[name] = earlier + 1
                run.skip()
                return
            recent = []
        self._recent[name], self._in_a_row[name] = [*recent, figures][-self._window :], 0

    def _is_spike(self, figures: list[float], recent: list[list[float]]) -> bool:
        if len(recent) < self._warmup:
            return False
        values = np.array(recent)
        spread = np.maximum(values.std(axis=0), _LEAST_SPREAD * abs(values).mean(axis=0))
        return bool((figures > values.max(axis=0) + self._sigmas * spread).any())

    def on_checkpoint_save(self, run: Run, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(recent=self._recent, in_a_row=self._in_a_row)

    def on_checkpoint_load(self, run: Run, checkpoint: dict[str, Any]) -> None:
        self._recent, self._in_a_row = checkpoint["recent"], checkpoint["in_a_row"]
