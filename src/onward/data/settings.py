"""The attributes of a dataset that a callback may set, as a curriculum does."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, islice
from operator import is_
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from onward.data.spec import Data
from onward.torchutil.tree import digest

_ROOTS = ("dataset", "collate_fn", "transform")
_MOST_PLACES = 4096
_MOST_PLACES_WATCHED = 256
_MOST_ITEMS = 64  # A longer list holds examples, not settings.
_MOST_CHARACTERS = 4096

Changes = dict[str, str | None]
"""By path, a digest of each value that isn't as it was built. None stands for a new object."""


class _Place(NamedTuple):
    holder: Any
    key: Any
    value: Any


class DataSettings:
    """Tells which attributes of the data aren't as built. Make it before any callback has run."""

    def __init__(self, data: Data) -> None:
        self._data = data
        # Kept alive: once a built value is freed, a new one may get its id().
        self._built_places = self._places()
        self._built = {path: _look(place.value) for path, place in self._built_places.items()}

    def _places(self) -> dict[str, _Place]:
        return dict(islice(_walk({key: getattr(self._data, key) for key in _ROOTS}), _MOST_PLACES))

    def changes(self) -> Changes:
        looks = {path: _look(place.value) for path, place in self._places().items()}
        return {
            path: look if isinstance(look, str) else None
            for path, look in looks.items()
            if self._built.get(path, look) != look
        }

    @contextmanager
    def noticing_assignments(self, saved: Changes) -> Iterator[set[str]]:
        """Of the settings that aren't as they were `saved`, those that the block may have set.

        Their values can't tell, since a callback may assign the one that is there already. So for
        the length of the block, their classes report assignments.
        """
        now, assigned = self.changes(), set[str]()
        watched: dict[tuple[int, Any], str] = {}
        with ExitStack() as stack:
            for path, (holder, key, _) in self._places().items():
                before = saved.get(path, "")
                if before is not None and before == now.get(path, ""):
                    continue
                if isinstance(holder, dict | list | tuple):  # Nothing reports on items.
                    assigned.add(path)
                    continue
                watched[id(holder), key] = path
                try:
                    stack.enter_context(_reporting(type(holder), watched, assigned))
                except TypeError:  # Nor can a built-in class be made to.
                    assigned.add(path)
            yield assigned


class Watch:
    """Tells whether anything near a stream was assigned, quickly enough to ask at every step."""

    def __init__(self, stream: Any) -> None:
        places = islice(_walk({"": stream}), _MOST_PLACES_WATCHED)
        objects = [stream, *(place.value for _, place in places)]
        holders = [vars(o) if type(o).__dictoffset__ and _children(o) else o for o in objects]
        self._holders = [h for h in holders if isinstance(h, dict | list) and len(h) <= _MOST_ITEMS]
        self._holders += [getattr(stream, "__dict__", {})]  # It may have no attribute yet.
        self._arrays = [o for o in objects if _is_a_small_array(o)]
        self.reset()

    def _look(self) -> tuple[list[Any], list[Any]]:
        items = (h.values() if isinstance(h, dict) else h[:_MOST_ITEMS] for h in self._holders)
        return [*chain.from_iterable(items)], [array.tolist() for array in self._arrays]

    def reset(self) -> None:
        self._values, self._numbers = self._look()

    def saw_a_change(self) -> bool:
        values, numbers = self._look()
        same = len(values) == len(self._values) and all(map(is_, values, self._values))
        return not same or numbers != self._numbers


def _is_a_small_array(value: Any) -> bool:
    on_host = isinstance(value, np.ndarray) or (isinstance(value, torch.Tensor) and value.is_cpu)
    return on_host and math.prod(value.shape) <= _MOST_ITEMS


@contextmanager
def _reporting(
    kind: Any, watched: Mapping[tuple[int, Any], str], assigned: set[str]
) -> Iterator[None]:
    own, assign = vars(kind).get("__setattr__"), kind.__setattr__

    def report(holder: Any, key: str, value: Any) -> None:
        if (id(holder), key) in watched:
            assigned.add(watched[id(holder), key])
        assign(holder, key, value)

    undo = (
        partial(setattr, kind, "__setattr__", own) if own else partial(delattr, kind, "__setattr__")
    )
    kind.__setattr__ = report
    try:
        yield
    finally:
        undo()


def _look(value: Any) -> str | int:
    """A digest of a plain value, and the id of any other."""
    if isinstance(value, str):  # It may be a whole corpus.
        return digest(value) if len(value) <= _MOST_CHARACTERS else id(value)
    if isinstance(value, int | float | None):
        return digest(value)
    if isinstance(value, tuple) and len(value) <= _MOST_ITEMS:
        parts = [*map(_look, value)]
        return digest(parts) if all(isinstance(part, str) for part in parts) else id(value)
    return id(value)


def _walk(roots: Mapping[str, Any]) -> Iterator[tuple[str, _Place]]:
    """The attributes and items that `roots` reach, each with its path, the nearest first."""
    pending = deque(roots.items())
    seen = set()
    while pending:
        path, holder = pending.popleft()
        if id(holder) not in seen:
            seen.add(id(holder))
            for key, value in _children(holder):
                yield f"{path}.{key}", _Place(holder, key, value)
                pending.append((f"{path}.{key}", value))


def _children(holder: Any) -> list[tuple[Any, Any]]:
    if isinstance(holder, dict | list | tuple):
        items = holder.items() if isinstance(holder, dict) else enumerate(holder)
        return [*items] if len(holder) <= _MOST_ITEMS else []
    if isinstance(holder, type | ModuleType | FunctionType) or not type(holder).__dictoffset__:
        return []
    # A default in the class counts, since a callback may set it on the instance later.
    defaults = {
        key: value
        for kind in reversed(type(holder).__mro__)
        for key, value in vars(kind).items()
        if isinstance(value, int | float | str | tuple | None) and not key.startswith("__")
    }
    return [*(defaults | vars(holder)).items()]
