"""Streaming tensors out in the safetensors format.

The safetensors library does the reading. It can't write in chunks that are hashed on their way to
the disk, and it refuses tied weights, which a file needs under both names to load strictly.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from onward.checkpoint.codec import dtype_name, refusal, shape_and_dtype
from onward.checkpoint.limits import check_header
from onward.checkpoint.manifest import CHUNK_BYTES, read_header
from onward.distributed import is_sharded
from onward.torchutil.tree import raw_bytes

DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.float4_e2m1fn_x2: "F4",
    torch.complex64: "C64",
    # The format lacks these two, so they are stored as pairs of reals.
    torch.complex128: "F64",
    torch.complex32: "F16",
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
_DTYPES = {code: dtype for dtype, code in reversed(DTYPE_CODES.items())}
_PAIRS = {torch.complex128: torch.float64, torch.complex32: torch.float16}
_METADATA = "__metadata__"


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is one block of numbers, of a dtype that a file can hold."""
    return tensor.dtype in DTYPE_CODES and tensor.layout == torch.strided and not tensor.is_nested


def tensor_node(path: str, tensor: torch.Tensor) -> dict[str, Any]:
    """A dense tensor's node in a skeleton, without its name. Any other tensor is refused."""
    kind = type(tensor)
    if torch.nn.parameter.is_lazy(tensor):
        raise refusal(path, "it belongs to a lazy module that has not been called yet")
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not is_sharded(tensor):
        raise refusal(path, f"a {kind.__qualname__} keeps its values in a way of its own")
    if not is_dense(tensor) or tensor.is_meta:
        raise refusal(
            path,
            f"safetensors can't hold a {'nested ' * tensor.is_nested}{tensor.dtype} tensor "
            f"with layout {tensor.layout} on the device {tensor.device}",
        )
    return {"$": "tensor", **shape_and_dtype(tensor)}


def _as_utf8(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def is_valid_name(name: str) -> bool:
    return name != _METADATA and name == _as_utf8(name)


class Names:
    """Gives each tensor a name that a header can hold and that no other has. Paths alone won't do:
    the keys 1 and "1" have the same."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.given: set[str] = set()
        self._reserved = {_METADATA, *taken}
        self._repeats: Counter[str] = Counter()

    def unique(self, path: str) -> str:
        name = stem = _as_utf8(path)
        while name in self.given or name in self._reserved:
            self._repeats[stem] += 1
            name = f"{stem}'{self._repeats[stem]}"
        self.given.add(name)
        return name


def serialize(
    tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str], section: str = ""
) -> Iterator[bytes | memoryview]:
    """The file's bytes. A header that is too long is refused by this call, before any of them.
    The refusal names `section`, if the tensors' names are paths below one."""
    # Widest first, so that every tensor starts at a multiple of its element size.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    entries: dict[str, object] = {}
    end = 0
    for name, tensor in ordered:
        start, end = end, end + tensor.numel() * tensor.element_size()
        code = DTYPE_CODES[tensor.dtype]
        entries[name] = {"dtype": code, "shape": _file_shape(tensor), "data_offsets": [start, end]}
    header = {_METADATA: {"format": "pt", **metadata}, **entries}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    check_header(len(text), entries, section)

    def chunks() -> Iterator[bytes | memoryview]:
        yield len(text).to_bytes(8, "little") + text
        for _, tensor in ordered:
            data = raw_bytes(tensor)
            for start in range(0, len(data), CHUNK_BYTES):
                yield data[start : start + CHUNK_BYTES]

    return chunks()


def _file_shape(tensor: torch.Tensor) -> list[int]:
    if tensor.dtype == torch.float4_e2m1fn_x2:  # torch counts pairs, and the format single values.
        *outer, pairs = tensor.shape or (1,)
        return [*outer, 2 * pairs]
    return [*tensor.shape, 2] if tensor.dtype in _PAIRS else [*tensor.shape]


def described(code: str, shape: list[int]) -> tuple[str, list[int]]:
    """A header's dtype and shape as torch has them."""
    if code == "F4" and shape:
        shape = [*shape[:-1], shape[-1] // 2]
    return dtype_name(_DTYPES[code]) if code in _DTYPES else code, shape


def restore_dtype(stored: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    as_pairs = stored.dtype == _PAIRS.get(dtype) and stored.shape[-1:] == (2,)
    return torch.complex(*stored.unbind(-1)) if as_pairs else stored


class RefusedFile:
    """A file of format 1 that the library won't open. That format's writer let a header grow past
    the library's limit, and let any name into it."""

    def __init__(self, path: Path) -> None:
        self._header, start = read_header(path)
        whole = torch.from_file(str(path), False, path.stat().st_size, dtype=torch.uint8)
        self._data = whole[start:]

    def get_tensor(self, name: str) -> torch.Tensor:
        entry = self._header[name]
        data = self._data[slice(*entry["data_offsets"])]
        return data.view(_DTYPES[entry["dtype"]]).view(entry["shape"])
