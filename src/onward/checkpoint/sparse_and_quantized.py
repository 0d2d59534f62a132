"""Sparse and quantized tensors as dense ones, and back."""

import math
from typing import Any

import torch
from torch import Tensor

from onward.torchutil.private import sparse_parts
from onward.torchutil.tree import COMPRESSED_LAYOUTS, compressed_parts, quantized_integers

_VALUES_IN_A_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}


def take_apart(tensor: Tensor) -> tuple[str, tuple[Any, ...]] | None:
    """None for a dense tensor.

    torch lets one make a tensor that breaks its layout's rules, and the reader must check those
    rules. So each is built once here, to meet that error at the save.
    """
    if tensor.is_quantized:
        integers, scheme = quantized_integers(tensor), _scheme(tensor)
        _prototype(tensor.shape, tensor.dtype, scheme, tensor.device)
        return "quantized", (integers, tensor.shape, tensor.dtype, scheme)
    if tensor.is_sparse:
        indices, values, coalesced = sparse_parts(tensor.detach())
        coordinates(indices.cpu(), values.cpu(), tensor.shape, coalesced)
        return "sparse", (indices, values, tensor.shape, coalesced)
    if tensor.layout in COMPRESSED_LAYOUTS:
        offsets, indices, values = compressed_parts(tensor.detach())
        # On the host, because a GPU answers a broken rule by ending the process's use of it.
        compressed(offsets.cpu(), indices.cpu(), values.cpu(), tensor.shape, tensor.layout)
        return "compressed", (offsets, indices, values, tensor.shape, tensor.layout)
    return None


def coordinates(indices: Tensor, values: Tensor, shape: torch.Size, coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=coalesced, check_invariants=True
    )


def compressed(
    offsets: Tensor, indices: Tensor, values: Tensor, shape: torch.Size, layout: torch.layout
) -> Tensor:
    return torch.sparse_compressed_tensor(
        offsets, indices, values, shape, layout=layout, device=values.device, check_invariants=True
    )


def _scheme(tensor: Tensor) -> dict[str, Any]:
    if tensor.qscheme() == torch.per_tensor_affine:  # type: ignore[comparison-overlap,unused-ignore]
        return {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    return {
        "scales": tensor.q_per_channel_scales(),
        "zero_points": tensor.q_per_channel_zero_points(),
        "axis": tensor.q_per_channel_axis(),
    }


def _prototype(
    shape: torch.Size, dtype: torch.dtype, scheme: dict[str, Any], device: torch.device
) -> Tensor:
    """A small tensor that is quantized by `scheme`."""
    if "axis" not in scheme:
        zero = torch.zeros(1, dtype=torch.float32, device=device)
        return torch.quantize_per_tensor(zero, scheme["scale"], scheme["zero_point"], dtype)
    scales, axis = scheme["scales"], scheme["axis"]
    if shape[axis] != len(scales):
        raise ValueError("a quantized tensor doesn't have one scale for each channel")
    sizes = [size if dim == axis else 1 for dim, size in enumerate(shape)]
    zeros = torch.zeros(sizes, dtype=torch.float32, device=device)
    return torch.quantize_per_channel(
        zeros, scales.clone(), scheme["zero_points"].clone(), axis, dtype
    )


def quantized(
    integers: Tensor, shape: torch.Size, dtype: torch.dtype, scheme: dict[str, Any]
) -> Tensor:
    """The integers are put in place as they are: quantizing the values again could round."""
    narrow = dtype in _VALUES_IN_A_BYTE
    expected = (-(-math.prod(shape) // _VALUES_IN_A_BYTE[dtype]),) if narrow else shape
    if integers.shape != expected or integers.element_size() != dtype.itemsize:
        raise ValueError("a quantized tensor doesn't have the size that is recorded for it")
    prototype = _prototype(shape, dtype, scheme, integers.device)
    result = torch.empty_quantized(shape, prototype, device=integers.device)
    if narrow:
        storage = torch.empty(0, dtype=torch.uint8, device=integers.device)
        storage.set_(result.untyped_storage()).zero_()[: len(integers)] = integers
        return result
    own = integers.clone()
    return result.set_(own.untyped_storage(), 0, shape, own.stride())


def cell_parts(cell: Any) -> tuple[Any, ...]:
    """A layer of a dynamically quantized LSTM or GRU, whose state dict holds it as a C++ object."""
    state, kind = cell.__getstate__() if hasattr(cell, "__getstate__") else (None, "")
    if not kind.endswith("rnn.CellParamsBase") or state is None:
        raise ValueError("it is a TorchScript object")
    name, biases, _, flags, linears = state
    if name == "quantized_dynamic":
        return [torch.ops.quantized.linear_unpack(one) for one in linears], biases, bool(*flags)
    if name == "quantized_fp16":
        return ([torch.ops.quantized.linear_unpack_fp16(one) for one in linears],)
    raise ValueError(f"it is a recurrent cell of the kind {name}")


def cell(linears: list[Any], biases: list[Tensor] | None = None, reduce_range: bool = False) -> Any:
    ops = torch.ops.quantized
    if biases is None:
        return ops.make_quantized_cell_params_fp16(*(ops.linear_prepack_fp16(*p) for p in linears))
    weights = (ops.linear_prepack(*pair) for pair in linears)
    return ops.make_quantized_cell_params_dynamic(*weights, *biases, reduce_range)
