"""Reading the numbers that a callback hands over as an image or a histogram."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from onward.distributed.shards import is_sharded
from onward.errors import InputError

Array = NDArray[Any]


def as_numbers(values: Any, what: str) -> torch.Tensor | Array:
    """A dense tensor or an array of real numbers. A large one isn't copied."""
    if is_sharded(values):
        raise InputError(f"{what} is a DTensor. Call .full_tensor() on every rank, and pass that.")
    if isinstance(values, torch.Tensor):
        if values.is_complex() or values.is_meta or values.is_nested:
            kind = "complex" if values.is_complex() else "meta" if values.is_meta else "nested"
            raise InputError(f"{what} must hold real numbers, but it is a {kind} tensor.")
        return values.detach().dequantize() if values.is_quantized else values.detach().to_dense()
    try:
        array = np.asarray(_with_arrays(values))
    except InputError:
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{what} is no array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        found = array.dtype if isinstance(values, np.ndarray) else type(values).__name__
        raise InputError(f"{what} must be a tensor or an array of real numbers, not {found}.")
    return array


def as_array(numbers: torch.Tensor | Array) -> Array:
    if not isinstance(numbers, torch.Tensor):
        return numbers
    numbers = numbers.cpu()
    # NumPy has neither bfloat16 nor float8.
    narrow = numbers.is_floating_point() and numbers.dtype.itemsize < 4
    return (numbers.float() if narrow else numbers).numpy(force=True)


def _with_arrays(values: Any) -> Any:
    """NumPy can't read a list's tensors if they have gradients, or are on a GPU."""
    if not isinstance(values, list | tuple):
        return values
    return [as_array(as_numbers(v, "A list's item")) if torch.is_tensor(v) else v for v in values]
