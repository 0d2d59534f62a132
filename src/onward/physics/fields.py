"""Fields: values at points, beside what they should be."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from onward.errors import InputError


@dataclass
class Fields:
    inputs: Tensor
    prediction: Tensor
    target: Tensor

    @property
    def residual(self) -> Tensor:
        return self.prediction - self.target


def shaped_like(prediction: Tensor, target: Any) -> Tensor:
    """`target` in the prediction's shape. Broadcasting [N] against [N, 1] would make it [N, N]."""
    values = torch.as_tensor(target, dtype=prediction.dtype, device=prediction.device)
    if values.numel() == 1:
        return values.reshape(()).expand_as(prediction)
    if values.shape == (1, *prediction.shape[1:]):
        return values.expand_as(prediction)
    if values.squeeze().shape != prediction.squeeze().shape:
        raise InputError(
            f"The prediction has the shape {[*prediction.shape]}, and what it is compared with "
            f"{[*values.shape]}. They need the same rows and columns. One vector for all points is "
            "written as one row, such as [[1, 0]]."
        )
    return values.reshape(prediction.shape)


def named_tensors(result: Any, default: str) -> dict[str, Tensor]:
    """What a user's function returned, a tensor or a dict of them, as a dict without graphs."""
    named = result if isinstance(result, Mapping) else {default: result}
    if "inputs" in named:
        raise InputError('The inputs are saved as "inputs". Give the field another name.')
    for name, value in named.items():
        if not isinstance(value, Tensor) or not value.ndim:
            raise InputError(f"{name!r} must be a tensor with a row for each input: {value!r:.80}")
    return {str(name): value.detach().cpu() for name, value in named.items()}
