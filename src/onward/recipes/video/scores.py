"""Held-out PSNR, of the model and of what it has to beat."""

import math
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from torch import Tensor

from onward import Callback
from onward.errors import needs_extra
from onward.metrics import Metric
from onward.recipes.video.data import Patches

with needs_extra("recipes"):
    from scipy.ndimage import gaussian_filter

_SIGMAS_IN_SPACE = (0.5, 0.7, 0.85, 1.0, 1.25, 1.5, 2.0, 3.0)
_SIGMAS_IN_TIME = (0.0, 0.5, 1.0, 2.0)


def decibels(mean_squared_error: float) -> float:
    return -10 * math.log10(max(mean_squared_error, 1e-12))


class PSNR(Metric):
    """Of the mean squared error over all images, and over all clips."""

    def __init__(self) -> None:
        super().__init__()
        for kind in ("images", "clips"):
            self.add_state(f"{kind}_error", 0.0, reduce="sum")
            self.add_state(f"{kind}_frames", 0, reduce="sum")

    def update(self, **errors: Tensor) -> None:
        for kind, each in errors.items():
            for name, more in (("error", float(each.double().sum())), ("frames", len(each))):
                setattr(self, f"{kind}_{name}", getattr(self, f"{kind}_{name}") + more)

    def compute(self) -> dict[str, Any]:
        return {
            kind: decibels(getattr(self, f"{kind}_error") / frames)
            for kind in ("images", "clips")
            if (frames := getattr(self, f"{kind}_frames"))
        }


class Baselines(Callback):
    """Logs the PSNR of the noisy input, and of the Gaussian blur that suits these patches best."""

    def __init__(self, patches: Patches) -> None:
        self._patches = patches

    @cached_property
    def figures(self) -> dict[str, float]:
        examples, figures = [self._patches[i] for i in range(len(self._patches))], {}
        for kind, times in (("images", (0.0,)), ("clips", _SIGMAS_IN_TIME)):
            if pairs := [pair for pair in examples if (len(pair[0]) == 1) == (kind == "images")]:
                noisy, clean = (np.stack(part) for part in zip(*pairs, strict=True))
                sigmas = product(times, _SIGMAS_IN_SPACE)
                blurs = (gaussian_filter(noisy, (0, t, 0, s, s)) for t, s in sigmas)
                for name, guesses in (("noisy", [noisy]), ("blurred", blurs)):
                    error = min(np.square(guess - clean).mean(dtype=float) for guess in guesses)
                    figures[f"validation/{name}_psnr_{kind}"] = decibels(error)
        return figures

    def on_validation_end(self, run: Any, metrics: dict[str, float]) -> None:
        metrics.update(self.figures)
