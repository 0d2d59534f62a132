"""Nested state to a JSON skeleton and back, with the tensors kept elsewhere.

What JSON can't say by itself is an object with a "$" tag. Decoding builds only the types that are
listed here and in composites.py, so a file can't run code.
"""

import base64
import math
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path, PurePath
from typing import Any

import torch

from onward.checkpoint import arrays, composites
from onward.errors import InputError

MAX_DEPTH = 64

_SEQUENCES: dict[str, type] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float)}
_TENSOR_TAGS = ("tensor", "sparse", "compressed", "quantized")
_TORCH_CONSTANTS = (torch.layout, torch.memory_format, torch.qscheme)
_SURROGATE = re.compile(r"[\ud800-\udfff]")

Node = Any


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is no dtype")
    return dtype


def encode(value: Any, path: str, put: Callable[[str, torch.Tensor], Node], depth: int = 0) -> Node:
    """The skeleton of `value`. `put(path, tensor)` stores a dense tensor and returns its node."""
    kind = type(value)
    if depth > MAX_DEPTH:
        raise refusal(path, f"it is nested more than {MAX_DEPTH} deep")
    # Training waits for this, so the usual kinds come first.
    if _is_json(value):
        return value
    if kind is torch.Tensor and value.layout is torch.strided and not value.is_quantized:
        return put(path, value) | _autograd_marks(value)

    def child(key: object, item: Any) -> Node:
        return encode(item, f"{path}/{_label(key)}", put, depth + 1)

    def items() -> list[Node]:
        return [child(index, item) for index, item in enumerate(value)]

    def pairs() -> list[Node]:
        return [[child(key, key), child(key, item)] for key, item in value.items()]

    if kind is list:
        return items()
    if kind is dict and all(type(key) is str and key != "$" and _is_json(key) for key in value):
        return {key: child(key, item) for key, item in value.items()}
    if kind is OrderedDict and vars(value):
        # A module's state dict has its version numbers there, and some don't load without them.
        return {"$": "ordered", "v": pairs(), "attributes": child("attributes", vars(value))}
    if kind in _TAGS:
        return {"$": _TAGS[kind], "v": pairs() if isinstance(value, Mapping) else items()}
    if kind is defaultdict and value.default_factory in FACTORIES.values():
        return {"$": "defaultdict", "factory": value.default_factory.__name__, "v": pairs()}
    if kind is deque:
        return {"$": "deque", "maxlen": value.maxlen, "v": items()}
    if kind in _TO_TEXT:
        tag, to_text = _TO_TEXT[kind]
        return {"$": tag, "v": to_text(value)}
    try:
        composite = composites.take_apart(value)
    except (ValueError, RuntimeError) as error:
        raise refusal(path, f"it couldn't be loaded again ({str(error)[:300]})") from error
    node = composite and {"$": composite[0], "v": child(composite[0], composite[1])}
    if isinstance(value, torch.Tensor):
        whole = {**node, **shape_and_dtype(value)} if node else put(path, value)
        return whole | _autograd_marks(value)
    if node := node or arrays.encode(value, partial(put, path)):
        return node
    if isinstance(value, PurePath):  # A subclass comes back as a plain path.
        return {"$": "path", "v": str(value)}
    raise InputError(
        f"{_printable(path)} can't be saved: it is a {kind.__module__}.{kind.__qualname__}. A "
        "checkpoint holds tensors, NumPy arrays, numbers, strings and bytes, in lists, tuples, "
        "sets and dicts. Convert it to those when saving, and back when loading."
    )


def refusal(path: str, reason: str) -> InputError:
    return InputError(f"{_printable(path)} can't be saved: {reason}.")


def shape_and_dtype(tensor: torch.Tensor) -> dict[str, Any]:
    return {"dtype": dtype_name(tensor.dtype), "shape": [*tensor.shape]}


def _printable(path: str) -> str:
    return path[:200].encode(errors="backslashreplace").decode()


def _label(key: object) -> str:
    if type(key) is str:
        return key
    if isinstance(key, torch.Tensor):
        return "tensor"  # Printing one is slow, and waits for a GPU.
    try:
        return str(key)
    except (ValueError, RecursionError):  # It has too many digits, or too many levels.
        return type(key).__name__


def _is_json(value: Any) -> bool:
    """Whether `value` is no container and comes back from JSON unchanged."""
    kind = type(value)
    if kind is str:  # JSON would join two surrogates into one character.
        return bool(value.isascii() or not _SURROGATE.search(value))
    if kind is int:  # Python limits the digits of a decimal number, at the least to 640.
        return bool(value.bit_length() <= 2048)
    return math.isfinite(value) if kind is float else value is None or kind is bool


def _autograd_marks(tensor: torch.Tensor) -> dict[str, bool]:
    # A result that still hangs on a graph is saved as its value.
    marks = {"requires_grad": True} if tensor.requires_grad and tensor.is_leaf else {}
    is_parameter = type(tensor) is not torch.Tensor and isinstance(tensor, torch.nn.Parameter)
    return marks | {"parameter": True} if is_parameter else marks


def _marked(value: Any, node: Node) -> Any:
    if node.get("parameter"):
        return torch.nn.Parameter(value, requires_grad=bool(node.get("requires_grad")))
    return value.requires_grad_() if node.get("requires_grad") else value


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _torch_constant(name: str) -> Any:
    constant = vars(torch).get(name)
    if type(constant) not in _TORCH_CONSTANTS:
        raise ValueError(f"{name!r} is no layout, memory format or qscheme")
    return constant


_TO_TEXT: dict[type, tuple[str, Callable[[Any], str]]] = {
    str: ("str", lambda text: _base64(text.encode(errors="surrogatepass"))),
    int: ("int", hex),
    float: ("float", lambda x: "-" * (math.copysign(1, x) < 0) + repr(abs(x))),  # NaN has a sign.
    complex: ("complex", repr),
    bytes: ("bytes", _base64),
    torch.dtype: ("dtype", dtype_name),
    torch.device: ("device", str),
    type(Path()): ("path", str),
    **dict.fromkeys(_TORCH_CONSTANTS, ("torch", lambda it: str(it).removeprefix("torch."))),
}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "str": lambda text: base64.b64decode(text).decode(errors="surrogatepass"),
    "int": lambda text: int(text, 16),
    "float": float,
    "complex": complex,
    "bytes": base64.b64decode,
    "dtype": dtype_named,
    "device": torch.device,
    "path": Path,
    "torch": _torch_constant,
    "numpy_dtype": arrays.dtype_named,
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
            return _marked(get(node, like), node)
        case tag if tag in _FROM_TEXT:
            return _FROM_TEXT[tag](node["v"])
        case tag if tag in _SEQUENCES:
            return _SEQUENCES[tag](items(node["v"]))
        case tag if tag in _MAPPINGS:
            mapping = _MAPPINGS[tag](pairs())
            if "attributes" in node:
                vars(mapping).update(child(None, node["attributes"]))
            return mapping
        case "defaultdict":
            return defaultdict(FACTORIES[node["factory"]], pairs())
        case "deque":
            return deque(items(node["v"]), node["maxlen"])
        case tag if tag in composites.BUILDERS:
            return _marked(composites.BUILDERS[tag](*child(None, node["v"])), node)
        case "scalar":
            return arrays.decode_scalar(node)
        case "numpy":
            return arrays.decode_array(node, get(node["v"], None))
        case tag:
            raise ValueError(f"it holds a value of the unknown kind {tag!r}")


def described(node: Node) -> tuple[str, list[int]] | None:
    """The dtype and shape of the tensor, of any layout, that `node` stands for."""
    if not isinstance(node, dict) or node.get("$") not in _TENSOR_TAGS:
        return None
    if "shape" not in node:  # a sparse tensor of format 1
        _, values, shape, _ = node["v"]["v"]
        return values["dtype"], shape["v"]
    return node["dtype"], node["shape"]
