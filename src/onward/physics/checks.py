"""Checks and conversions of what users hand to the physics classes."""

import math
import re
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onward.checks import whole_number
from onward.errors import InputError

MAX_POINTS = 10**8


def whole(value: Any, name: str, least: int = 1, most: int = MAX_POINTS) -> int:
    return whole_number(value, name, least, most)


def non_negative(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be a finite number of at least 0, not {value!r}.")
    return float(value)


def plain_name(value: Any, what: str) -> str:
    """A name that becomes part of a file's name and of a logged key."""
    if not isinstance(value, str) or not re.fullmatch(r"\w[\w.-]{0,99}", value):
        raise InputError(
            f"{what} becomes a file name, so it must be up to 100 letters, digits, and the signs "
            f"_ . - after the first, not {value!r}."
        )
    return value


def finite_tensor(values: Any, name: str) -> Tensor:
    """`values` on the CPU. Python's floats keep all their digits."""
    try:
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (TypeError, ValueError):
        raise InputError(f"{name} must be an array of numbers, not {values!r:.80}.") from None
    if tensor.is_complex() or not tensor.numel():
        raise InputError(f"{name} must hold real numbers, and at least one.")
    if not tensor.isfinite().all():
        raise InputError(f"{name} holds NaN or infinity. Leave those rows out.")
    return tensor.detach().cpu()


def rows(values: Any, name: str) -> Tensor:
    """A row for each point. A flat array is points on a line."""
    tensor = finite_tensor(values, name)
    return tensor.reshape(-1, 1) if tensor.ndim < 2 else tensor


def for_model(tensor: Tensor, model: nn.Module) -> Tensor:
    """On the model's device and, if it holds floats, in the model's precision."""
    like = next(model.parameters(), tensor)
    return tensor.to(like.device, like.dtype if tensor.is_floating_point() else None)
