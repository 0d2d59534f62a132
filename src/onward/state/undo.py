"""Putting a job's objects back as they were, after work that must leave no mark on them.

A checkpoint wouldn't do: it holds only what a run has changed, and so can't take a change back.
"""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from onward.distributed.shards import is_sharded, local
from onward.state.inventory import is_onwards, is_optimizer, is_users
from onward.torchutil.modules import write_into


@contextmanager
def undoing_changes(holders: Iterable[Any]) -> Iterator[None]:
    """Covers the attributes of `holders`, and the containers, tensors, generators, modules and
    plain objects in those. The tensors' values wait in the host's memory."""
    pending = [*holders]
    given, seen = {*map(id, pending)}, dict[int, Any]()
    with ExitStack() as stack:
        while pending:
            if id(node := pending.pop()) in seen:
                continue
            seen[id(node)] = node  # Kept alive, so that no other object gets its id().
            if (undo := _undo_for(node)) is not None:
                stack.callback(undo)
            if isinstance(node, dict):
                pending += node.values()
            elif isinstance(node, list | tuple | deque):
                pending += node
            elif hasattr(node, "__dict__") and (id(node) in given or _may_hold_state(node)):
                pending.append(vars(node))
        yield


def _may_hold_state(node: Any) -> bool:
    kind = type(node)
    if isinstance(node, nn.Module | LRScheduler) or is_optimizer(node):
        return True
    is_data = hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")
    return not (is_data or isinstance(node, type)) and (
        kind.__module__.startswith(("onward.state.", "onward.callbacks.", "onward.metrics."))
        or (is_users(kind) and not is_onwards(kind))
    )


def _undo_for(node: Any) -> Callable[[], object] | None:
    if isinstance(node, Tensor):
        plain = node.layout == torch.strided and not (node.is_meta or node.is_inference())
        return _undo_for_tensor(node) if plain and not node.is_quantized else None
    if isinstance(node, np.ndarray) and node.flags.writeable and not isinstance(node, np.memmap):
        return partial(np.copyto, node, node.copy())
    if type(node).__module__ in ("builtins", "collections"):
        if isinstance(node, dict):
            return partial(_refill, node, dict(node), _update)
        if isinstance(node, list | deque):
            return partial(_refill, node, [*node], type(node).extend)
        if isinstance(node, set):
            return partial(_refill, node, [*node], set.update)
    if isinstance(node, torch.Generator | np.random.RandomState):
        generator: Any = node
        return partial(generator.set_state, generator.get_state())
    if isinstance(node, np.random.Generator):
        return partial(setattr, node.bit_generator, "state", node.bit_generator.state)
    return partial(node.setstate, node.getstate()) if type(node) is random.Random else None


def _update(target: dict[Any, Any], items: dict[Any, Any]) -> None:
    for key, value in items.items():  # not update(), which a Counter takes for adding
        target[key] = value


def _refill(container: Any, content: Any, fill: Callable[[Any, Any], None]) -> None:
    container.clear()
    fill(container, content)


def _undo_for_tensor(tensor: Tensor) -> Callable[[], None]:
    memory, values = local(tensor), local(tensor).to("cpu", copy=True)
    trains, gradient = tensor.requires_grad, tensor.grad if tensor.is_leaf else None

    def undo() -> None:
        write_into(memory, values)
        if tensor.is_leaf:
            if not is_sharded(tensor):
                tensor.data = memory
            tensor.requires_grad_(trains).grad = gradient

    return undo
