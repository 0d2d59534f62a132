"""Giving a tensor the strides that it was saved with.

Kernels choose their order of summation by the strides, so equal values under other strides give
other bits. Files hold the values densely, and the strides are in the skeleton.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch

# A slice needs room for its gaps, and no bytes on disk vouch for that room. Each tensor may span
# this many times its size, and those of one section may share the spare bytes beyond that.
_SPAN_FACTOR = 8
_SPARE_BYTES = 64 * 2**20


def marks(tensor: torch.Tensor) -> dict[str, Any]:
    """What a tensor's node must say about its layout. For most tensors that is nothing."""
    strides = tensor.stride()
    found: dict[str, Any] = {} if strides == _row_major(tensor.shape) else {"strides": [*strides]}
    return found | {"conj": True} if tensor.is_conj() else found


@lru_cache(maxsize=1024)
def _row_major(shape: torch.Size) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


class Allocator:
    """Makes the tensors of one section, in bounded memory whatever strides they claim."""

    def __init__(self) -> None:
        self._spare = _SPARE_BYTES

    def restore(
        self, values: torch.Tensor, node: Mapping[str, Any], device: torch.device
    ) -> torch.Tensor:
        """A copy of `values`, laid out as the `marks` in `node` say."""
        if node.get("conj"):
            return self._copy(values.conj().resolve_conj(), node.get("strides"), device).conj()
        return self._copy(values, node.get("strides"), device)

    def _copy(
        self, values: torch.Tensor, strides: Sequence[int] | None, device: torch.device
    ) -> torch.Tensor:
        shape = values.shape
        if strides is None:
            return torch.empty(shape, dtype=values.dtype, device=device).copy_(values)
        if len(strides) != len(shape) or any(type(n) is not int or n < 0 for n in strides):
            raise ValueError("the strides of a tensor don't fit its shape")
        excess = (_span(shape, strides) - _SPAN_FACTOR * values.numel()) * values.element_size()
        if excess > self._spare:
            strides = _with_narrow_gaps(shape, strides)
        else:
            self._spare -= max(excess, 0)
        result = torch.empty_strided(shape, strides, dtype=values.dtype, device=device)
        # An expanded dimension has one element, and torch refuses to write it many times.
        once = tuple(slice(1) if stride == 0 else slice(None) for stride in strides)
        result[once].copy_(values[once])
        return result


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _with_narrow_gaps(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Strides in the same order that leave a gap of one element where these leave any. That is
    what kernels look at, and it takes at most three times the dense size."""
    narrow = [min(stride, 1) for stride in strides]
    dense_before, dense_now = 1, 1
    for dim in sorted(range(len(shape)), key=strides.__getitem__):
        if strides[dim] > 0:
            narrow[dim] = dense_now
            if shape[dim] > 1:
                narrow[dim] += strides[dim] != dense_before
                dense_before, dense_now = strides[dim] * shape[dim], narrow[dim] * shape[dim]
    return narrow
