"""Streaming tensors out in the safetensors format.

The safetensors library does the reading. It can't write in chunks that are hashed on their way to
the disk, and it refuses tied weights, which a file needs under both names to load strictly.
"""

import json
from collections.abc import Iterator, Mapping

import torch

from onward.checkpoint.manifest import CHUNK_BYTES
from onward.torchutil.tree import raw_bytes

DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.complex128: "F64",  # The format has no such type: it is stored as pairs of reals.
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def serialize(
    tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]
) -> Iterator[bytes | memoryview]:
    # Widest first, so that every tensor starts at a multiple of its element size.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name, tensor in ordered:
        start, end = end, end + tensor.numel() * tensor.element_size()
        shape = [*tensor.shape, 2] if tensor.dtype == torch.complex128 else [*tensor.shape]
        code = DTYPE_CODES[tensor.dtype]
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for _, tensor in ordered:
        data = raw_bytes(tensor)
        for start in range(0, len(data), CHUNK_BYTES):
            yield data[start : start + CHUNK_BYTES]


def restore_dtype(stored: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    as_pairs = dtype == torch.complex128 and stored.dtype == torch.float64
    return torch.complex(*stored.unbind(-1)) if as_pairs and stored.shape[-1:] == (2,) else stored
