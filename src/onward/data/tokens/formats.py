"""Where the tokens lie in a file, and what type they have."""

import math
import struct
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from onward.errors import InputError

ENDINGS = (".bin", ".npy")

_LLM_C_HEADER = 1024
_LLM_C_TYPES = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}
_MEGATRON_MARK = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # mark, version, type, sequences, documents
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_BEYOND_ANY_VOCABULARY = 2**24


class Layout(NamedTuple):
    offset: int
    tokens: int
    dtype: np.dtype[Any]
    is_raw: bool = False
    """Whether nothing in the file vouches for the dtype."""


def integer_dtype(dtype: Any) -> np.dtype[Any]:
    """The user's `dtype=`, which may be NumPy's, torch's or a name."""
    try:
        found = np.dtype(str(dtype).removeprefix("torch.") if _is_torchs(dtype) else dtype)
    except TypeError:
        found = None
    if found is None or found.kind not in "iu":
        raise InputError(f'dtype must be an integer type, such as "uint16", not {dtype!r}.')
    return found


def _is_torchs(dtype: Any) -> bool:
    return type(dtype).__module__ == "torch"


def read_layout(path: Path, file: BinaryIO, size: int, dtype: np.dtype[Any] | None) -> Layout:
    """`dtype` is the one that the user gave, if any."""
    if not size:
        raise InputError(f"{path} is empty.")
    start = file.read(12)
    if start.startswith(npy.MAGIC_PREFIX):
        layout = _npy_layout(path, file)
    elif start[:8] in _LLM_C_TYPES:
        count = int.from_bytes(start[8:], "little")
        layout = Layout(_LLM_C_HEADER, count, np.dtype(_LLM_C_TYPES[start[:8]]))
    elif megatron := _megatron_layout(path):
        layout = megatron
    else:
        return _raw_layout(path, size, dtype)
    if layout.dtype.kind not in "iu":
        raise InputError(f"{path} holds {layout.dtype}, but tokens are integers.")
    if dtype is not None and dtype.name != layout.dtype.name:
        raise InputError(f"{path} holds {layout.dtype.name}, but dtype is {dtype.name}.")
    if size != (expected := layout.offset + layout.tokens * layout.dtype.itemsize):
        fault = "is cut short" if size < expected else "is too long"
        raise InputError(
            f"{path} {fault}: it has {size:,} bytes, but its header or index announces "
            f"{layout.tokens:,} tokens, which make {expected:,}."
        )
    return layout


def _npy_layout(path: Path, file: BinaryIO) -> Layout:
    file.seek(0)
    try:
        is_old = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
        shape, by_columns, dtype = read_header(file)
    except (ValueError, SyntaxError, TokenError) as error:
        raise InputError(f"The header of {path} is cut short or damaged: {error}") from None
    if by_columns and math.prod(shape) != max(shape, default=1):
        raise InputError(f"{path} is stored by columns. Save np.ascontiguousarray(tokens) instead.")
    return Layout(file.tell(), math.prod(shape), dtype)


def _megatron_layout(path: Path) -> Layout | None:
    index = path.with_suffix(".idx")
    if path.suffix != ".bin" or not index.exists():
        return None
    with index.open("rb") as file:
        header = file.read(_MEGATRON_HEADER.size)
        if not _MEGATRON_MARK.startswith(header[: len(_MEGATRON_MARK)]):
            return None  # Another tool's index.
        try:
            _, _, code, sequences, _ = _MEGATRON_HEADER.unpack(header)
            dtype = np.dtype(_MEGATRON_TYPES[code])
            # All lengths come first, as int32, and then all offsets, as int64.
            file.seek(len(header) + 4 * (sequences - 1))
            (last_length,) = struct.unpack("<i", file.read(4))
            file.seek(len(header) + 4 * sequences + 8 * (sequences - 1))
            (last_offset,) = struct.unpack("<q", file.read(8))
        except (struct.error, KeyError, ValueError):
            raise InputError(f"{index}, the index of {path}, is cut short or damaged.") from None
    return Layout(0, last_offset // dtype.itemsize + last_length, dtype)


def _raw_layout(path: Path, size: int, dtype: np.dtype[Any] | None) -> Layout:
    if dtype is None and path.suffix.lower() != ".bin":
        raise InputError(
            f"{path} is neither a .bin file nor in NumPy's format. If it holds raw tokens, give "
            "their dtype. To make token files from text, use `onward tokenize`."
        )
    dtype = np.dtype("<u2") if dtype is None else dtype
    if size % dtype.itemsize:
        raise InputError(
            f"{path} is cut short, or its dtype is not {dtype.name}: {size:,} bytes are no whole "
            f"number of tokens of {dtype.itemsize} bytes."
        )
    return Layout(0, size // dtype.itemsize, dtype, is_raw=True)


def check_width(path: Path, layout: Layout, sample: bytes) -> None:
    """Refuse a raw file if `sample` shows that its tokens are wider or narrower than assumed."""
    tokens = np.frombuffer(sample, layout.dtype)
    if not layout.is_raw or layout.dtype.itemsize == 1 or not tokens.any():
        return
    if _are_halves(tokens):
        sign, guess = "every second token is 0 or nearly so", "uint32 or int64"
    elif _are_mostly_too_large(tokens):
        sign, guess = "most tokens are beyond any vocabulary", "uint16"
    else:
        return
    raise InputError(
        f"{path} doesn't seem to hold {layout.dtype.name}: read as that, {sign}. Give its real "
        f"dtype, perhaps {guess}, or save it as .npy, which records the dtype."
    )


def _are_mostly_too_large(tokens: NDArray[Any]) -> bool:
    unsigned = tokens.astype(np.uint64)  # Negative ones become very large.
    return bool(2 * np.count_nonzero(unsigned >= _BEYOND_ANY_VOCABULARY) > len(tokens))


def _are_halves(tokens: NDArray[Any]) -> bool:
    """Whether these are the low and the high halves of ids below about 300,000. Only varied low
    halves count, since a short pattern of real tokens can look the same."""
    low, high = tokens[0::2], tokens[1::2]
    return bool(high.max(initial=0) <= 4 and len(np.unique(low[low > 4])) >= 12)
