"""What a sampler carries from one epoch into the next: a generator, a counter, a shuffled list.

If it carries nothing, any epoch can be read directly. Otherwise the epochs are read in order, and
going back means undoing what that has changed.
"""

import io
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from operator import is_
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from onward.data.kinds import is_indexed
from onward.torchutil.tree import digest

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

_CONTAINERS = (dict, list, set, deque)
_CONSTANTS = frozenset({int, float, bool, str, bytes, range, type(None)})
_LARGEST_ARRAY = 2**28  # In bytes. A larger one holds examples, not their order.


def samplers_in(sampler: Any, dataset: Any) -> list[Any]:
    """The sampler and those that it wraps, the outermost first."""
    found = [sampler] if hasattr(sampler, "__dict__") else []
    for outer in found:
        for value in vars(outer).values():
            wrapped = isinstance(value, Iterable) and hasattr(value, "__dict__")
            if wrapped and not is_indexed(value) and all(value is not s for s in (dataset, *found)):
                found.append(value)
    return found


class SamplerMemory:
    """As a bool, it tells whether reading an epoch has changed the sampler, or may have."""

    def __init__(self, sampler: Any, dataset: Any) -> None:
        self._sampler, self._dataset = sampler, dataset
        self._as_built: dict[int, tuple[Any, Any]] = {}
        self.can_undo = True
        """An iterator that the sampler keeps can neither be looked into nor be put back."""

    def __bool__(self) -> bool:
        return bool(self._as_built) or not self.can_undo

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Only what changes in the block counts, and not what a callback sets in between."""
        things = self._reachable()
        self.can_undo &= not any(isinstance(thing, Iterator) for thing in things)
        before = [(thing, state) for thing in things if (state := _state(thing)) is not None]
        try:
            yield
        finally:
            for thing, state in before:
                if id(thing) not in self._as_built and not _same(thing, state):
                    self._as_built[id(thing)] = thing, state

    def undo(self) -> None:
        for thing, state in self._as_built.values():
            _put_back(thing, state)
        self._as_built = {}

    def _reachable(self) -> list[Any]:
        found, seen = [self._sampler], {id(self._sampler), id(self._dataset)}
        for thing in found:
            for part in _parts(thing):
                if type(part) not in _CONSTANTS and id(part) not in seen and _may_matter(part):
                    seen.add(id(part))
                    found.append(part)
        return found


def _may_matter(thing: Any) -> bool:
    if isinstance(thing, (*_CONTAINERS, tuple, np.ndarray, torch.Tensor)):
        return True
    unrelated = isinstance(thing, type | ModuleType | io.IOBase | torch.nn.Module)
    return not (unrelated or is_indexed(thing))


def _parts(thing: Any) -> Iterable[Any]:
    if isinstance(thing, (*_CONTAINERS, tuple)):
        return thing.values() if isinstance(thing, dict) else thing
    if isinstance(thing, MethodType):
        return thing.__self__, thing.__func__
    if isinstance(thing, FunctionType):
        named = [thing.__globals__.get(name) for name in thing.__code__.co_names]
        return thing.__closure__, thing.__defaults__, *named
    if isinstance(thing, CellType):
        return _state(thing) or ()
    return getattr(thing, "__dict__", None), getattr(type(thing), "__iter__", None)


def _state(thing: Any) -> Any:
    """A copy of the state of `thing`, or None if it has none of its own."""
    if isinstance(thing, _CONTAINERS):
        return [*thing, *thing.values()] if isinstance(thing, dict) else [*thing]
    if isinstance(thing, CellType):
        with suppress(ValueError):  # It is empty.
            return [thing.cell_contents]
    if isinstance(thing, np.ndarray | torch.Tensor) and thing.nbytes <= _LARGEST_ARRAY:
        return thing.copy() if isinstance(thing, np.ndarray) else thing.detach().clone()
    if isinstance(thing, torch.Generator):
        return thing.get_state().numpy().tobytes()
    if isinstance(thing, np.random.Generator):
        return thing.bit_generator.state
    if isinstance(thing, np.random.RandomState):
        return thing.get_state(legacy=False)
    return thing.getstate() if type(thing) is random.Random else None


def _same(thing: Any, state: Any) -> bool:
    now = thing if isinstance(thing, np.ndarray | torch.Tensor) else _state(thing)
    if isinstance(state, list):
        return len(now or ()) == len(state) and all(map(is_, now, state))
    return digest(now) == digest(state)


def _put_back(thing: Any, state: Any) -> None:
    """In place, since several samplers may share it."""
    if isinstance(thing, _CONTAINERS):
        thing.clear()
        if isinstance(thing, dict):
            for key, value in zip(state, state[len(state) // 2 :], strict=False):
                thing[key] = value
        else:
            (thing.update if isinstance(thing, set) else thing.extend)(state)
    elif isinstance(thing, CellType):
        (thing.cell_contents,) = state
    elif isinstance(thing, np.ndarray | torch.Tensor):
        thing[...] = state
    elif isinstance(thing, torch.Generator):
        thing.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(thing, np.random.Generator):
        thing.bit_generator.state = state
    else:
        (thing.setstate if isinstance(thing, random.Random) else thing.set_state)(state)
