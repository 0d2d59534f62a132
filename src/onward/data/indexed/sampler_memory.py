"""What a sampler carries from one epoch into the next: a generator, a counter, a shuffled list.

It is kept here, and the sampler is left as it was built, so any epoch can be reached again.
"""

import pickle
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Number
from typing import Any

import numpy as np
import torch

from onward.data.kinds import is_indexed

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

_MISSING = object()


def samplers_in(sampler: Any, dataset: Any) -> list[Any]:
    """It and those that it wraps, the outermost first."""
    found = [sampler] if hasattr(sampler, "__dict__") else []
    for outer in found:
        for value in vars(outer).values():
            wrapped = isinstance(value, Iterable) and hasattr(value, "__dict__")
            if wrapped and not is_indexed(value) and all(value is not s for s in (dataset, *found)):
                found.append(value)
    return found


class SamplerMemory:
    def __init__(self, samplers: list[Any], dataset: Any) -> None:
        self._samplers, self._dataset = samplers, dataset
        self._carried: list[dict[str, Any]] = [{} for _ in samplers]

    def __bool__(self) -> bool:
        return any(self._carried)

    def clear(self) -> None:
        self._carried = [{} for _ in self._samplers]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """In the block, the samplers are as the last block left them."""
        built = [_Built(vars(sampler), self._dataset) for sampler in self._samplers]
        for sampler, carried in zip(self._samplers, self._carried, strict=True):
            vars(sampler).update(carried)
        try:
            yield
        finally:
            self._carried = [attributes.put_back() for attributes in built]


class _Built:
    """An object's attributes as they are now."""

    def __init__(self, attributes: dict[str, Any], dataset: Any) -> None:
        self._attributes, self._values = attributes, dict(attributes)
        self._pickled = {
            name: pickle.dumps(value)
            for name, value in attributes.items()
            if value is not dataset and _may_be_memory(value)
        }

    def put_back(self) -> dict[str, Any]:
        """Returns the values that had changed."""
        changed = {name: now for name, now in self._attributes.items() if self._differs(name, now)}
        for name in changed:
            if name in self._pickled:  # It may have changed in place.
                self._attributes[name] = pickle.loads(self._pickled[name])
            elif name in self._values:
                self._attributes[name] = self._values[name]
            else:
                del self._attributes[name]
        return changed

    def _differs(self, name: str, value: Any) -> bool:
        if name in self._pickled and _may_be_memory(value):
            return pickle.dumps(value) != self._pickled[name]
        return value is not self._values.get(name, _MISSING)


def _may_be_memory(value: Any) -> bool:
    """Numbers and generators, in any containers. The first item stands for the others."""
    while isinstance(value, list | tuple | dict):
        value = next(iter(value.values() if isinstance(value, Mapping) else value), None)
    plain = isinstance(value, (Number, np.ndarray, torch.Tensor, *GENERATORS))
    return value is None or (plain and not isinstance(value, np.memmap))
