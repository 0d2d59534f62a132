"""Comparing and setting the attributes that hold plain data: numbers, strings, tensors, arrays and
generators, in lists, tuples, sets and dicts. Anything else is an object."""

import pickle
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from onward.checkpoint.codec import FACTORIES
from onward.distributed import is_sharded
from onward.torchutil.modules import write_into
from onward.torchutil.tree import COMPRESSED_LAYOUTS, digest

CONSTANTS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type(Path())}
    | {torch.Size, torch.dtype, torch.device}
)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# How far into an attribute to look for containers and tensors that others may share.
_MAX_DEPTH, _MAX_ITEMS = 3, 256

SAMPLE = 2**22
"""Of a larger tensor, only this many evenly spread elements are compared."""

Place = tuple[str | int, ...]
"""The keys that lead to something inside an attribute."""


def fingerprint(value: Any, sample: int = SAMPLE) -> tuple[str, list[Any]]:
    """A text that is equal for equal data, and the objects in `value`, which count by identity."""
    if type(value) in CONSTANTS:  # Python won't print a huge integer.
        return hex(value) if type(value) is int else repr(value), []
    hasher = _Hasher(sample)
    try:
        hasher.dump(value)
    except (RecursionError, ValueError):  # It holds itself.
        return str(id(value)), [value]
    return hasher.hash.hexdigest(), hasher.objects


def objects_in(value: Any) -> list[Any]:
    return fingerprint(value, sample=0)[1]


class _Hasher(pickle.Pickler):
    """Pickle walks a vocabulary of a million words a hundred times as fast as Python code does. Its
    output is only hashed, and it runs no code of the values' classes."""

    def __init__(self, sample: int) -> None:
        self.hash, self.objects, self._sample = xxhash.xxh3_128(), list[Any](), sample
        super().__init__(SimpleNamespace(write=self.hash.update))
        self.fast = True  # Equal values hash alike, whether or not they share their parts.

    def reducer_override(self, value: Any) -> Any:
        """Pickle asks this about all but Python's own numbers, strings and containers."""
        return NotImplemented if value is tuple else (tuple, (self._describe(value),))

    def _describe(self, value: Any) -> Any:
        kind, sample = type(value), self._sample
        if kind in CONSTANTS:
            return repr(value)
        if kind is Tensor and (layout := layout_of(value)):
            return layout, sample and digest(_sample(value, sample))
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
            some = sample and digest(value.flat[:: value.size // sample + 1])
            return value.dtype.str, value.shape, some
        if kind in _GENERATORS:
            return digest(_generator_state(value))
        if kind is deque:
            return "deque", [*value]
        if kind in (OrderedDict, Counter, defaultdict):
            factory = getattr(value, "default_factory", list)
            return kind.__name__, factory in FACTORIES.values() or factory, dict(value)
        self.objects.append(value)
        return id(value)


def layout_of(tensor: Tensor) -> str | None:
    """None for a tensor whose values can't be read."""
    if is_sharded(tensor) or nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_nested:
        return None
    if tensor.layout != torch.strided:
        stored = tensor.values().shape if tensor.layout in COMPRESSED_LAYOUTS else None
        return f"{tensor.dtype} {tensor.shape} {stored}"
    try:
        freed = tensor.numel() and not tensor.untyped_storage().nbytes()  # as FSDP leaves its views
    except NotImplementedError:  # It has outlived a transform of torch.func.
        return None
    return None if freed else f"{tensor.dtype} {tensor.shape} {tensor.stride()}"


def tensor_ids_in(tree: Any) -> set[int]:
    if isinstance(tree, Mapping | list | tuple):  # Not leaves(), which would print each parameter.
        items = tree.values() if isinstance(tree, Mapping) else tree
        return {identity for item in items for identity in tensor_ids_in(item)}
    return {id(tree)} if isinstance(tree, Tensor) else set()


def mutable_parts(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """What can change in place in `value`, itself included, and where."""
    if type(value) not in CONSTANTS:
        yield place, value
        for key, item in _children(value) if len(place) < _MAX_DEPTH else ():
            yield from mutable_parts(item, (*place, key))


def _children(value: Any) -> list[tuple[str | int, Any]]:
    if not isinstance(value, dict | list) or len(value) > _MAX_ITEMS:
        return []
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [(key, item) for key, item in items if type(key) in (str, int)]


def refilled(current: Any, value: Any, kept: Collection[Place], place: Place = ()) -> Any:
    """`value`, made of the parts of `current` at the places `kept`, which others may share."""
    if place not in kept or current is value:
        return value
    if type(current) is type(value):
        before = dict(_children(current))
        for key, item in _children(value):
            value[key] = refilled(before.get(key), item, kept, (*place, key))
    return current if refill(current, value) else value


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
        dense = target.layout == value.layout == torch.strided and not target.is_quantized
        if not dense or (target.dtype, target.shape) != (value.dtype, value.shape):
            return False
        write_into(target, value)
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
