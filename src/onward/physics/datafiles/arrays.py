"""NumPy's .npz and MATLAB's .mat."""

import os
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from onward.errors import InputError, needs_extra
from onward.physics.datafiles.data import Field

MAX_ARRAY_BYTES = 2**31
_MAT_HEADER_BYTES, _MAT_COMPRESSED = 128, 15
_SAVE_AS_V7 = "In MATLAB or Octave, save it with save('name.mat', '-v7')."


def read_npz(stream: BinaryIO, path: Path) -> dict[str, Field]:
    fields: dict[str, Field] = {}
    with _explaining_damage(path, "Write it with numpy.savez."), zipfile.ZipFile(stream) as archive:
        _check_size(path, sum(member.file_size for member in archive.infolist()))
        for member in archive.namelist():
            name = member.removesuffix(".npy")
            try:
                with archive.open(member) as content:
                    array = np.lib.format.read_array(content, allow_pickle=False)
            except ValueError as error:
                fields[name] = (
                    f"{path}: {name!r} is no plain array ({error}). Nothing is ever unpickled, so "
                    "save each array of numbers under its own name."
                )
            else:
                fields.update(_fields(path, name, array))
    return fields


def read_mat(stream: BinaryIO, path: Path) -> dict[str, Field]:
    with needs_extra("physics"):
        from scipy.io import matlab

    with _explaining_damage(path, _SAVE_AS_V7):
        version, _ = matlab.matfile_version(stream)
        if version == 2:
            raise InputError(f"{path} is in MATLAB's v7.3 format, which is HDF5. {_SAVE_AS_V7}")
        size = stream.seek(0, os.SEEK_END)
        _check_size(path, size)
        if version == 1:
            _check_size(path, sum(_unpacked_sizes(stream)))
        stream.seek(0)
        variables = matlab.loadmat(stream, simplify_cells=True)
    fields: dict[str, Field] = {}
    for name, value in variables.items():
        if isinstance(value, matlab.MatlabOpaque):
            if "s0" in value.dtype.names:  # SciPy may call it "None", and keep its name here.
                name = value["s0"].item().decode(errors="replace")
            fields[name] = (
                f"{path}: {name!r} is a MATLAB object. Save a table with writetable, or as "
                "table2struct(T, 'ToScalar', true)."
            )
        elif not name.startswith("__"):
            fields.update(_fields(path, name, value))
    return fields


def _unpacked_sizes(stream: BinaryIO) -> Iterator[int]:
    """Each variable's bytes, from its tag. SciPy's `whosmat` doesn't look into structs."""
    stream.seek(_MAT_HEADER_BYTES - 2)
    tag = struct.Struct("<II" if stream.read(2) == b"IM" else ">II")
    while head := stream.read(tag.size):
        kind, size = tag.unpack(head)
        end = stream.tell() + size
        if kind == _MAT_COMPRESSED:
            _, size = tag.unpack(zlib.decompressobj().decompress(stream.read(4096), tag.size))
        yield size
        stream.seek(end)


def _fields(path: Path, name: str, value: Any) -> Iterator[tuple[str, Field]]:
    """The parts of a struct or a record array are called `name.part`."""
    if isinstance(value, np.ndarray) and value.dtype.names:
        value = {part: value[part] for part in value.dtype.names}
    if isinstance(value, Mapping):
        for part, inner in value.items():
            yield from _fields(path, f"{name}.{part}", inner)
        return
    array = np.asarray(None if isinstance(value, list) else value)
    if array.size and array.dtype.kind in "biuf":
        yield name, array.squeeze()  # MATLAB has no vectors, only matrices of one row or column.
    else:
        kinds = {"c": "complex numbers", "O": "cells, structs, objects or a sparse matrix"}
        found = kinds.get(array.dtype.kind, "text or dates") if array.size else "nothing"
        yield name, f"{path}: {name!r} holds {found}. Save it as a full array of real numbers."


def _check_size(path: Path, size: int) -> None:
    if size > MAX_ARRAY_BYTES:
        raise InputError(
            f"{path} unpacks to {size:,} bytes; the limit is {MAX_ARRAY_BYTES:,}. Save only the "
            "arrays that you need."
        )


@contextmanager
def _explaining_damage(path: Path, advice: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The readers raise errors of a dozen kinds for a damaged file.
        raise InputError(
            f"{path} is damaged, or no {path.suffix} file: {error}. {advice}"
        ) from None
