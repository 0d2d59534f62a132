"""Reading, comparing and setting the attributes that hold plain data: numbers, strings, tensors,
arrays and generators, in lists, tuples, sets and dicts."""

import random
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onward.distributed import is_sharded
from onward.torchutil.modules import write_into
from onward.torchutil.tree import digest

_SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype)
_SEQUENCES = (list, tuple, deque, torch.Size)
_MAPPINGS = (dict, OrderedDict, Counter, defaultdict)
_FACTORIES = (list, dict, set, int, float)
_MAX_DEPTH = 16

SAMPLE = 2**22
"""Of a larger tensor, only this many evenly spread elements are compared."""


class Opaque(Exception):
    """A value holds something other than plain data."""


def fingerprint(value: Any, sample: int = SAMPLE, depth: int = 0) -> Any:
    """Equal for equal values. Raises Opaque for one that can't be saved."""
    kind = type(value)
    if kind in _SCALARS:
        return hex(value) if kind is int else repr(value)  # Python won't print a huge integer.
    if depth > _MAX_DEPTH:
        raise Opaque
    if kind is Tensor:
        return layout_of(value), digest(_sample(value, sample))
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        return value.dtype.str, value.shape, digest(value.flat[:: value.size // sample + 1])
    if kind in _SEQUENCES:
        return kind, hash(tuple(fingerprint(item, sample, depth + 1) for item in value))
    if kind in (set, frozenset):
        return kind, hash(frozenset(fingerprint(item, sample, depth + 1) for item in value))
    if kind in _MAPPINGS and getattr(value, "default_factory", list) in _FACTORIES:
        return kind, fingerprint([*value.items()], sample, depth)
    if kind in (torch.Generator, np.random.Generator, np.random.RandomState, random.Random):
        return kind, digest(_generator_state(value))
    raise Opaque


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    if is_sharded(tensor) or nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_nested:
        raise Opaque
    if tensor.layout == torch.strided and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise Opaque  # FSDP frees the memory behind its views.
    return tensor.dtype, tensor.shape, tensor.layout == torch.strided and tensor.stride()


def _sample(tensor: Tensor, most: int) -> Tensor:
    if tensor.numel() <= most or tensor.layout != torch.strided or tensor.is_quantized:
        return tensor
    return tensor.detach().flatten()[:: tensor.numel() // most | 1]  # odd, to meet every column


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def refill(target: Any, value: Any) -> bool:
    """Give `target` that value in place, so whoever shares it sees it too. False if it can't."""
    if isinstance(target, Tensor) and isinstance(value, Tensor):
        fits = (target.dtype, target.shape, target.layout) == (
            value.dtype,
            value.shape,
            value.layout,
        )
        if fits and target.layout == torch.strided and not target.is_quantized:
            write_into(target, value)
        else:
            return False
    elif type(target) is not type(value):
        return False
    elif isinstance(target, np.ndarray):
        if (target.dtype, target.shape) != (value.dtype, value.shape) or not target.flags.writeable:
            return False
        target[...] = value
    elif isinstance(target, list | deque):
        target.clear()
        target.extend(value)
    elif isinstance(target, dict | set):
        target.clear()
        target.update(value)
    elif isinstance(target, np.random.Generator):
        target.bit_generator.state = _generator_state(value)
    elif isinstance(target, random.Random):
        target.setstate(_generator_state(value))
    elif isinstance(target, torch.Generator | np.random.RandomState):
        target.set_state(_generator_state(value))
    else:
        return False
    return True
