"""The Hugging Face streams inside a user's stream, whose saved states can't be taken on trust."""

import gc
import sys
from collections import deque
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

# These bound the search. What holds more entries than that is data, not a list of sources.
_MOST_OBJECTS, _MOST_ENTRIES = 100_000, 2_000


def streams_inside(*roots: Any) -> list[Any]:
    """The Hugging Face streams that `roots` reach, by attributes, items, closures or globals."""
    if (module := sys.modules.get("datasets.iterable_dataset")) is None:
        return []
    found, waiting, seen = [], deque(roots), {id(root) for root in roots}
    while waiting and len(seen) < _MOST_OBJECTS:
        node = waiting.popleft()
        # Not isinstance(), which would wake lazy modules and proxies.
        if issubclass(type(node), module.IterableDataset):
            found.append(node)
            continue
        for child in _children(node):
            if gc.is_tracked(child) and id(child) not in seen:
                seen.add(id(child))
                waiting.append(child)
    return found


def _children(node: Any) -> Iterable[Any]:
    kind = type(node)
    if kind is FunctionType:
        named = [node.__globals__.get(name) for name in node.__code__.co_names]
        return [node.__closure__, node.__defaults__, *named]
    if issubclass(kind, type):  # Any state that it passes on goes through this method.
        return [vars(base).get("state_dict") for base in node.__mro__]
    if issubclass(kind, ModuleType) or (kind is dict and "__builtins__" in node):
        return ()
    if kind in (list, tuple, dict, set, deque) and len(node) > _MOST_ENTRIES:
        return ()
    return gc.get_referents(node)


def has_shuffle_buffer(stream: Any) -> bool:
    """The state leaves that buffer out, so a stream that loads it loses the examples in there."""
    stages: list[Any] = [getattr(stream, "_ex_iterable", None)]
    while stages:
        stage = stages.pop()
        if "BufferShuffled" in type(stage).__name__:
            return True
        stages += getattr(stage, "ex_iterables", [])
        stages += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []
    return False


def forget_loaded_states(root: Any, *, only_at_end: bool = False) -> None:
    """Until its `set_epoch` is called, which a wrapper may never do, a stream begins every pass
    at the state that it once loaded. `only_at_end` spares one that has more to give from there,
    since a wrapper's epoch may be only a stretch of it."""
    for stream in streams_inside(root):
        if stream is not root and not (only_at_end and any(True for _ in stream)):
            stream.load_state_dict({})
