"""NumPy's arrays, scalars and dtypes as nodes of a skeleton, and back."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from onward.torchutil.tree import raw_bytes

_PLAIN_KINDS = "biufcSUmM"


def encode(value: Any, put: Callable[[torch.Tensor], Any]) -> dict[str, Any] | None:
    """The node of a NumPy value. None for any other, and for dtypes with objects or fields."""
    if isinstance(value, np.dtype) and value.kind in _PLAIN_KINDS:
        return {"$": "numpy_dtype", "v": _name(value)}
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in _PLAIN_KINDS:
        return None
    if type(value) is value.dtype.type:
        # In the skeleton itself: a score for each example would overfill a safetensors header.
        return {"$": "scalar", "dtype": _name(value.dtype), "v": value.tobytes().hex()}
    if type(value) is not np.ndarray:
        return None
    node: dict[str, Any] = {"$": "numpy", "dtype": _name(value.dtype), "shape": [*value.shape]}
    if not value.flags.c_contiguous:
        node["axes"] = sorted(range(value.ndim), key=lambda axis: -abs(value.strides[axis]))
    data = value.copy(order="C").reshape(-1).view(np.uint8) if value.nbytes else np.empty(0, "B")
    return node | {"v": put(torch.from_numpy(data))}


def _name(dtype: np.dtype[Any]) -> str:
    # long and long long are two types of one size, which only their letters tell apart.
    return dtype.str if np.dtype(dtype.str).type is dtype.type else dtype.str[0] + dtype.char


def dtype_named(name: str) -> np.dtype[Any]:
    dtype = np.dtype(name)
    if dtype.kind not in _PLAIN_KINDS:
        raise ValueError(f"{name!r} is no plain NumPy dtype")
    return dtype


def decode_scalar(node: dict[str, Any]) -> Any:
    (scalar,) = np.frombuffer(bytes.fromhex(node["v"]), dtype_named(node["dtype"]))
    return scalar


def decode_array(node: dict[str, Any], data: torch.Tensor) -> Any:
    array = np.frombuffer(raw_bytes(data), dtype_named(node["dtype"])).reshape(node["shape"])
    axes = node.get("axes", range(array.ndim))  # from the outermost in memory
    array = array.transpose(axes).copy().transpose(np.argsort(axes))
    return array[()] if node.get("scalar") else array  # Format 1 has scalars in this form.
