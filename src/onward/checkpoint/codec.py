"""Nested state to a JSON skeleton and back, with the tensors kept elsewhere.

What JSON can't say by itself is an object with a "$" tag. Decoding builds only the types that are
listed here, so a file can't run code.
"""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from onward.errors import InputError
from onward.torchutil.private import sparse_parts
from onward.torchutil.tree import raw_bytes

MAX_DEPTH = 64

_SEQUENCES: dict[str, type] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float)}

Node = Any


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is no dtype")
    return dtype


def encode(value: Any, path: str, put: Callable[[str, torch.Tensor], Node], depth: int = 0) -> Node:
    """The skeleton of `value`. `put(path, tensor)` stores a tensor and returns its node."""

    def child(key: object, item: Any) -> Node:
        return encode(item, f"{path}/{key}", put, depth + 1)

    def items() -> list[Node]:
        return [child(index, item) for index, item in enumerate(value)]

    def pairs() -> list[Node]:
        return [[child(key, key), child(key, item)] for key, item in value.items()]

    kind = type(value)
    if depth > MAX_DEPTH:
        raise InputError(f"{path[:200]} can't be saved: it is nested more than {MAX_DEPTH} deep.")
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"$": "float", "v": repr(value)}
    if isinstance(value, torch.Tensor):
        if value.is_sparse:
            indices, values, coalesced = sparse_parts(value)
            parts = (indices, values, value.shape, coalesced)
            return {"$": "sparse", "v": child("sparse", parts)}
        return put(path, value)
    if kind is list:
        return items()
    if kind is dict and all(type(key) is str and key != "$" for key in value):
        return {key: child(key, item) for key, item in value.items()}
    if kind in _TAGS:
        return {"$": _TAGS[kind], "v": pairs() if isinstance(value, Mapping) else items()}
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return {"$": "defaultdict", "factory": value.default_factory.__name__, "v": pairs()}
    if kind is deque:
        return {"$": "deque", "maxlen": value.maxlen, "v": items()}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSUmM":
        array = np.asarray(value)
        data = torch.from_numpy(array.copy(order="C").reshape(-1).view(np.uint8))
        described = {"dtype": array.dtype.str, "shape": list(array.shape)}
        if not array.flags.c_contiguous:
            described["axes"] = sorted(range(array.ndim), key=lambda a: -abs(array.strides[a]))
        return {"$": "numpy", **described, "scalar": kind is not np.ndarray, "v": put(path, data)}
    if kind is complex:
        return {"$": "complex", "v": repr(value)}
    if kind is bytes:
        return {"$": "bytes", "v": base64.b64encode(value).decode()}
    if kind is torch.dtype:
        return {"$": "dtype", "v": dtype_name(value)}
    if kind is torch.device or isinstance(value, PurePath):
        return {"$": "device" if kind is torch.device else "path", "v": str(value)}
    raise InputError(
        f"{path} can't be saved: it is a {kind.__module__}.{kind.__qualname__}. A checkpoint holds "
        "tensors, NumPy arrays, numbers, strings and bytes, in lists, tuples, sets and dicts. "
        "Convert it to those when saving, and back when loading."
    )


_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "float": float,
    "complex": complex,
    "bytes": base64.b64decode,
    "dtype": dtype_named,
    "device": torch.device,
    "path": Path,
}


def decode(node: Node, get: Callable[[Node, Any], Any], like: Any = None, depth: int = 0) -> Any:
    """The value of a skeleton. `get(node, like)` fetches a tensor, where `like` is what stands at
    the same place in the template; a tensor in the template stands for all that is below it."""

    def child(key: Any, item: Node) -> Any:
        below = like if isinstance(like, torch.Tensor) else None
        if isinstance(like, Mapping):
            below = like.get(key)
        elif isinstance(like, list | tuple) and isinstance(key, int) and key < len(like):
            below = like[key]
        return decode(item, get, below, depth + 1)

    def items(nodes: list[Node]) -> list[Any]:
        return [child(index, item) for index, item in enumerate(nodes)]

    def pairs() -> dict[Any, Any]:
        keyed = ((child(None, key), item) for key, item in node["v"])
        return {key: child(key, item) for key, item in keyed}

    if depth > MAX_DEPTH + 2:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    if isinstance(node, list):
        return items(node)
    if not isinstance(node, dict):
        return node
    match node.get("$"):
        case None:
            return {key: child(key, item) for key, item in node.items()}
        case "tensor":
            return get(node, like)
        case tag if tag in _FROM_TEXT:
            return _FROM_TEXT[tag](node["v"])
        case tag if tag in _SEQUENCES:
            return _SEQUENCES[tag](items(node["v"]))
        case tag if tag in _MAPPINGS:
            return _MAPPINGS[tag](pairs())
        case "defaultdict":
            return defaultdict(_FACTORIES[node["factory"]], pairs())
        case "deque":
            return deque(items(node["v"]), node["maxlen"])
        case "sparse":
            *parts, coalesced = child(None, node["v"])
            return torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, check_invariants=True)
        case "numpy":
            # frombuffer refuses dtypes that hold objects.
            flat = np.frombuffer(raw_bytes(get(node["v"], None)), dtype=np.dtype(node["dtype"]))
            array = flat.reshape(node["shape"])
            axes = node.get("axes", range(array.ndim))  # from the outermost in memory
            array = array.transpose(axes).copy().transpose(np.argsort(axes))
            return array[()] if node["scalar"] else array
        case tag:
            raise ValueError(f"it holds a value of the unknown kind {tag!r}")
