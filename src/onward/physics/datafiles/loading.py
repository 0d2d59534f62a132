"""Which reader a file goes to."""

import os
from collections.abc import Sequence
from pathlib import Path

from onward.errors import InputError
from onward.physics.datafiles.arrays import read_mat, read_npz
from onward.physics.datafiles.data import FieldData
from onward.physics.datafiles.delimited import read_table

_ARRAY_READERS = {".npz": read_npz, ".mat": read_mat}
# Tables go by any suffix, so only what is known to be something else is turned away.
_OTHER_FORMATS = (
    ".npy", ".pt", ".pkl", ".h5", ".hdf5", ".nc", ".parquet", ".json", ".xls", ".xlsx", ".ods",
    ".mph", ".vtk", ".vtu", ".gz", ".zip",
)  # fmt: skip


def load_fields(
    path: str | os.PathLike[str], *, names: Sequence[str] | None = None, decimal: str | None = None
) -> FieldData:
    """Read measurements or a reference solution from a file.

    Args:
        path: a text table, such as CSV or COMSOL's export, or an .npz or .mat file.
        names: one for each column of a table, in place of its header if it has one.
        decimal: "." or ",", for a table whose numbers don't show which it uses.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"load_fields takes the path of a file, not {path!r:.80}.")
    if names is not None and not (
        isinstance(names, Sequence)
        and not isinstance(names, str)
        and all(isinstance(name, str) for name in names)
        and 0 < len(set(names)) == len(names)
    ):
        raise InputError(f'names must be different names, such as ["x", "u"], not {names!r:.80}.')
    if decimal not in (None, ".", ","):
        raise InputError(f'decimal must be "." or ",", not {decimal!r:.80}.')

    file = Path(path).expanduser()
    suffix = file.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise InputError(f"{file}: {suffix} files aren't read. Save it as CSV, .npz or .mat.")
    if suffix not in _ARRAY_READERS:
        return read_table(file, names, decimal)
    if names or decimal:
        raise InputError(f"names and decimal are for text files. {file} names its own arrays.")
    try:
        with file.open("rb") as stream:
            return FieldData(file, _ARRAY_READERS[suffix](stream, file))
    except OSError as error:
        raise InputError(f"Could not read {file}: {error.strerror}.") from None
