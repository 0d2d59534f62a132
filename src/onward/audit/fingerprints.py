"""Short texts that are equal when two processes hold the same bits."""

import dataclasses
import random
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from onward.audit.trace import GENERATOR, Fingerprints
from onward.distributed.shards import local
from onward.state.inventory import is_users, variables_of
from onward.torchutil.tree import digest

_MAX_DEPTH = 12
# What the user's objects hold only explains a difference, so a sample of it will do.
_SAMPLE_NODES, _SAMPLE_ITEMS, _SAMPLE_ELEMENTS = 3000, 32, 2**20

Children = Iterable[tuple[str, Any]]


def of_values(name: str, tree: Any) -> Fingerprints:
    """Every tensor, number and string in a batch or a state dict."""
    found: Fingerprints = {}

    def visit(path: str, node: Any, above: tuple[int, ...]) -> None:
        if (text := _leaf(node)) is not None:
            found[path] = text
        elif id(node) not in above and len(above) < _MAX_DEPTH:
            is_record = dataclasses.is_dataclass(node) or hasattr(node, "to")  # such as a graph
            for suffix, child in _items(node) or (_attributes(node) if is_record else ()):
                visit(path + suffix, child, (*above, id(node)))

    visit(name, tree, ())
    return found


def of_object(name: str, root: Any, opaque: tuple[type, ...], seen: dict[int, Any]) -> Fingerprints:
    """What an object or a function holds, nearest first, but for what is `opaque` or `seen`."""
    found: Fingerprints = {}
    pending = deque([(name, root)])
    for _ in range(_SAMPLE_NODES):
        if not pending:
            break
        path, node = pending.popleft()
        if isinstance(node, np.ndarray) and node.size > _SAMPLE_ELEMENTS:
            continue
        if isinstance(node, torch.Tensor) and (is_lazy(node) or node.numel() > _SAMPLE_ELEMENTS):
            continue
        if (text := _leaf(node)) is not None:
            found[path] = text
        elif id(node) not in seen and not isinstance(node, (type, ModuleType, *opaque)):
            seen[id(node)] = node  # Kept alive, or another object could take its id.
            if isinstance(node, dict | list | deque | set):
                found[f"{path} (its length)"] = str(len(node))
            plain = isinstance(node, dict | list | tuple | deque)  # Others may read from disk.
            children = islice(_items(node) or (), _SAMPLE_ITEMS) if plain else _holdings(node)
            pending += [(path + suffix, child) for suffix, child in children]
    return found


def _leaf(node: Any) -> str | None:
    if isinstance(node, torch.Tensor):
        return None if node.is_meta else _tensor(local(node))
    if isinstance(node, np.ndarray | np.generic):
        return _hash(node.tolist()) if node.dtype.hasobject else _array(node)
    if node is None or isinstance(node, int | float | complex):
        return repr(node)
    if isinstance(node, str | bytes):
        return ascii(node) if len(node) <= 40 else f"{node[:30]!a}... {_hash(node)}"
    if (state := _generator_state(node)) is not None:
        return f"{GENERATOR} {_hash(state)}"
    return None


def _tensor(tensor: torch.Tensor) -> str:
    if tensor.is_nested:
        return f"nested {_hash(tensor.unbind())}"
    if tensor.is_quantized:
        return _array(tensor.dequantize())
    if tensor.layout != torch.strided:  # Made dense, a graph's adjacency might not fit in memory.
        entries = tensor.to_sparse_coo().coalesce()
        return f"sparse{[*tensor.shape]} {_hash([entries.indices(), entries.values()])}"
    return _array(tensor)


def _array(array: Any) -> str:
    dtype = str(array.dtype).removeprefix("torch.")
    return f"{dtype}{[*array.shape]} {_hash(array)}" if array.shape else repr(array.item())


def _hash(tree: Any) -> str:
    return f"#{digest(tree)[:12]}"


def _generator_state(node: Any) -> Any:
    if isinstance(node, np.random.Generator):
        return node.bit_generator.state
    if isinstance(node, torch.Generator | np.random.RandomState):
        return node.get_state()
    if isinstance(node, random.Random):
        return "the system's" if isinstance(node, random.SystemRandom) else node.getstate()
    return None


def _items(node: Any) -> Children | None:
    if isinstance(node, Mapping):
        # Another key's text may hold its address, which differs from process to process.
        return (
            (f"[{key!r}]" if isinstance(key, str | int) else f"[key {index}]", item)
            for index, (key, item) in enumerate(node.items())
        )
    if isinstance(node, list | tuple | deque):
        return ((f"[{index}]", item) for index, item in enumerate(node))
    return None


def _attributes(node: Any) -> Children:
    names = [*getattr(node, "__dict__", ())]
    if dataclasses.is_dataclass(node):
        names = [entry.name for entry in dataclasses.fields(node)]
    return [(f".{name}", getattr(node, name, None)) for name in names]


def _holdings(node: Any) -> Children:
    if isinstance(node, MethodType):
        return [("", node.__self__)]
    if isinstance(node, partial):
        return [("", node.func), (".args", node.args), (".keywords", node.keywords)]
    if isinstance(node, FunctionType):
        return _variables(node)
    held = dict(vars(node)) if isinstance(getattr(node, "__dict__", None), dict) else {}
    if isinstance(node, nn.Module):
        held = {name: value for name, value in held.items() if not name.startswith("_")}
        held |= dict(node.named_children()) | dict(node.named_buffers(recurse=False))
        held |= dict(node.named_parameters(recurse=False))
    children = [(f".{name}", value) for name, value in held.items()]
    for method in vars(type(node)).values():
        children += _variables(method) if isinstance(method, FunctionType) else ()
    return children


def _variables(function: FunctionType) -> list[tuple[str, Any]]:
    variables = variables_of(function) if is_users(function) else []
    return [(f"'s variable {name}", value) for name, value in variables]
