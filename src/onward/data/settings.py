"""The attributes of a dataset that a callback may set, as a curriculum does."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from onward.data.spec import Data
from onward.torchutil.tree import digest

_MOST_PLACES = 4096
_MOST_ITEMS = 64  # A longer list holds examples, not settings.
_MOST_CHARACTERS = 4096

Changes = dict[str, str | None]
"""By path, a digest of each value that isn't as it was built. None stands for a new object."""


class _Place(NamedTuple):
    holder: Any
    key: Any
    value: Any


class DataSettings:
    """Make it before any callback has run."""

    def __init__(self, data: Data) -> None:
        self._data = data
        # Kept alive: once a built value is freed, a new one may get its id().
        self._built_places = self._places()
        self._built = {path: _look(place.value) for path, place in self._built_places.items()}

    def _places(self) -> dict[str, _Place]:
        return dict(islice(_walk(self._data), _MOST_PLACES))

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
    if isinstance(value, str):  # It may be a whole corpus.
        return digest(value) if len(value) <= _MOST_CHARACTERS else id(value)
    if isinstance(value, int | float | None):
        return digest(value)
    if isinstance(value, tuple) and len(value) <= _MOST_ITEMS:
        parts = [*map(_look, value)]
        return digest(parts) if all(isinstance(part, str) for part in parts) else id(value)
    return id(value)


def _walk(data: Data) -> Iterator[tuple[str, _Place]]:
    """The nearest first."""
    pending = deque([("dataset", data.dataset), ("collate_fn", data.collate_fn)])
    pending.append(("transform", data.transform))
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
