"""Means over elements, summed in double precision and counted in integers."""

from typing import Any

import torch

from onward.errors import InputError
from onward.metrics.base import Metric


def _double(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor) and value.is_mps:  # That device has no float64.
        value = value.cpu()
    return torch.as_tensor(value, dtype=torch.float64).detach()


class MeanMetric(Metric):
    """The mean of all elements given to `update`, or `nan_value` if there were none.

    `device` and `group` are as for `Metric`.
    """

    total: torch.Tensor
    count: int

    def __init__(
        self, nan_value: float = 0, device: torch.device | str | None = None, group: Any = None
    ) -> None:
        super().__init__(device, group)
        self.nan_value = nan_value
        self.add_state("total", torch.zeros((), dtype=torch.float64), reduce="sum")
        self.add_state("count", 0, reduce="sum")

    def update(self, value: Any) -> None:
        """Add a number, or each element of a tensor or an array."""
        values = _double(value)
        total = values.sum()
        self.total = self.total + (total if self.device is None else total.to(self.device))
        self.count += values.numel()

    def compute(self) -> dict[str, Any]:
        """Return the mean over all ranks, under the key "value"."""
        return {"value": float(self.total) / self.count if self.count else self.nan_value}


class MeanAbsoluteError(MeanMetric):
    """The mean of `abs(prediction - target)` over all elements."""

    def update(self, prediction: Any, target: Any) -> None:  # type: ignore[override]
        """Add a batch. The two must have the same shape, apart from dimensions of size 1."""
        prediction, target = _double(prediction), _double(target)
        # Broadcasting [N, 1] against [N] would silently compare every pair.
        if prediction.squeeze().shape != target.squeeze().shape:
            raise InputError(
                f"The prediction has shape {[*prediction.shape]}, but the target {[*target.shape]}."
            )
        super().update((prediction.squeeze() - target.squeeze()).abs())
