"""Working on the tensors inside nested batches and outputs."""

import copy
import dataclasses
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import xxhash

from onward.torchutil.private import sparse_parts

_HOST = torch.device("cpu")
_BY_ROWS = (torch.sparse_csr, torch.sparse_bsr)
COMPRESSED_LAYOUTS = (*_BY_ROWS, torch.sparse_csc, torch.sparse_bsc)
_MOST_DECIMAL_BITS = 14_284  # Python prints no number of more than 4,300 digits.
_INTEGERS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}


def _map(
    tree: Any,
    method: str,
    on_tensor: Callable[[torch.Tensor], Any],
    on_other: Callable[[Any], Any] = operator.call,
) -> Any:
    """Apply `on_tensor` to each tensor, and `on_other` to the `method` of other objects that have
    it: a graph knows best which tensors it holds."""

    def visit(node: Any) -> Any:
        if isinstance(node, torch.Tensor):
            return on_tensor(node)
        if type(node) is list:
            return [visit(item) for item in node]
        if callable(own := getattr(node, method, None)):
            return on_other(own)
        if isinstance(node, tuple) and hasattr(node, "_fields"):
            return type(node)(*map(visit, node))
        if isinstance(node, list | tuple):
            return type(node)([visit(item) for item in node])
        if isinstance(node, MutableMapping):
            mapping = copy.copy(node)
            for key, value in node.items():  # not update(), which a Counter takes for adding
                mapping[key] = visit(value)
            return mapping
        if isinstance(node, Mapping):
            return {key: visit(value) for key, value in node.items()}
        if dataclasses.is_dataclass(node) and not isinstance(node, type):
            clone = copy.copy(node)
            for entry in dataclasses.fields(node):
                object.__setattr__(clone, entry.name, visit(getattr(node, entry.name)))
            return clone
        return node

    return visit(tree)


def to_device(tree: Any, device: torch.device) -> Any:
    def move(tensor: torch.Tensor) -> torch.Tensor:
        # Only a copy to a GPU is safe to leave unfinished: later kernels queue behind it.
        return tensor if tensor.device == device else tensor.to(device, non_blocking=to_gpu)

    def call(to: Any) -> Any:
        if to_gpu and inspect.ismethod(to) and _takes(to.__func__, "non_blocking"):
            return to(device, non_blocking=True)
        return to(device)

    to_gpu = device != _HOST and device.type == "cuda"
    return _map(tree, "to", move, call)


@lru_cache(maxsize=16)
def _takes(function: Any, keyword: str) -> bool:
    try:
        return keyword in inspect.signature(function).parameters
    except ValueError:
        return False


def pinned(tree: Any) -> Any:
    return _map(tree, "pin_memory", lambda t: t.pin_memory() if t.is_cpu and not t.is_sparse else t)


def copied_to_host(tree: Any) -> Any:
    """A copy that no later change to the tensors of `tree` reaches."""
    return _map(
        tree,
        "to",
        lambda tensor: tensor.detach().to(_HOST, copy=True),
        lambda to: copy.deepcopy(to)(_HOST),
    )


def map_tensors(tree: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    return _map(tree, "", function)


def detach(tree: Any) -> Any:
    return _map(tree, "detach", torch.Tensor.detach)


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf of `tree` with its path, such as "batch/0"."""
    children: Any
    if isinstance(tree, Mapping):
        children = tree.items()
    elif isinstance(tree, list | tuple):
        children = enumerate(tree)
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        children = ((entry.name, getattr(tree, entry.name)) for entry in dataclasses.fields(tree))
    else:
        yield path, tree
        return
    for key, child in children:
        yield from leaves(child, f"{path}/{key}" if path else str(key))


def compressed_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    if tensor.layout in _BY_ROWS:
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def quantized_integers(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike int_repr(), a view with the tensor's strides. Those under a byte come packed."""
    if tensor.dtype not in _INTEGERS:
        return tensor.int_repr()
    view = torch.empty(0, dtype=_INTEGERS[tensor.dtype], device=tensor.device)
    return view.set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _dense_parts(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """What decides the value of a tensor that is not one block of plain numbers."""
    if tensor.is_nested:
        return tensor.unbind()
    if tensor.is_quantized:
        if tensor.qscheme() == torch.per_tensor_affine:  # type: ignore[comparison-overlap,unused-ignore]
            scheme = [tensor.q_scale(), tensor.q_zero_point()]
            return quantized_integers(tensor), torch.tensor(scheme, dtype=torch.float64)
        channels = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        return quantized_integers(tensor), *channels, torch.tensor(tensor.q_per_channel_axis())
    if tensor.is_sparse:
        return *sparse_parts(tensor)[:2], torch.tensor(tensor.shape)
    if tensor.layout in COMPRESSED_LAYOUTS:
        return *compressed_parts(tensor), torch.tensor([*tensor.shape, tensor.layout in _BY_ROWS])
    return [tensor.to_dense()]  # MKL-DNN's layout, which is dense already


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """A tensor's bytes on the host, without a copy where its layout allows. Those of a sparse or a
    quantized tensor are the bytes of its parts."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return memoryview(b"".join(map(raw_bytes, _dense_parts(tensor.detach()))))
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # A lone element counts as contiguous under any stride, which view() then refuses.
    flat = dense.as_strided((dense.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


def is_opaque(tree: Any) -> bool:
    """Whether `tree` holds objects that its digest is blind to."""
    plain = torch.Tensor | np.ndarray | np.generic | int | float | str | bytes | None
    return not all(isinstance(leaf, plain) for _, leaf in leaves(tree))


def digest(tree: Any) -> str:
    """A fingerprint of the tensors, arrays, numbers and strings in `tree`."""
    hasher = xxhash.xxh3_128()
    for path, leaf in leaves(tree):
        hasher.update(path.encode(errors="surrogatepass"))
        if isinstance(leaf, torch.Tensor):
            hasher.update(raw_bytes(leaf))
        elif isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject:
            hasher.update(leaf.tobytes())
        elif isinstance(leaf, int) and leaf.bit_length() > _MOST_DECIMAL_BITS:
            hasher.update(hex(leaf).encode())
        elif isinstance(leaf, int | float | str | bytes):
            hasher.update(repr(leaf).encode())
    return hasher.hexdigest()
