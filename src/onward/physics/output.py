"""Writing values at points: .npz for NumPy, .vtu for ParaView, and .png to look at."""

import io
import math
import tempfile
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from onward.errors import InputError, needs_extra, suggest
from onward.files import replace_file, writing

FORMATS = ("npz", "vtu", "png")
Array = NDArray[Any]

# A cell's corners in VTK's order, as offsets on a grid.
_SQUARE = [(0, 0), (1, 0), (1, 1), (0, 1)]
_CELLS: dict[int, tuple[str, list[Any]]] = {
    1: ("line", [(0,), (1,)]),
    2: ("quad", _SQUARE),
    3: ("hexahedron", [(*corner, z) for z in (0, 1) for corner in _SQUARE]),
}


def check_formats(formats: Iterable[str]) -> tuple[str, ...]:
    chosen = (formats,) if isinstance(formats, str) else tuple(formats)
    for name in chosen:
        if name not in FORMATS:
            raise InputError(f"There is no format {name!r}. {suggest(str(name), FORMATS)}")
    return chosen


def require_writers(formats: Iterable[str]) -> None:
    """Find a missing package before training, rather than at the first record."""
    with needs_extra("physics"):
        for name, module in (("vtu", "meshio"), ("png", "matplotlib")):
            if name in formats:
                import_module(module)


def write_fields(
    stem: Path,
    inputs: Tensor,
    values: Mapping[str, Tensor],
    formats: Iterable[str],
    labels: Iterable[str] = (),
) -> None:
    """Write the formats that suit. Inputs that aren't points, such as images, go to .npz only."""
    points, arrays = _array(inputs), {name: _array(value) for name, value in values.items()}
    if "npz" in formats:
        replace_file(stem.with_suffix(".npz"), [_npz({"inputs": points, **arrays})])
    columns = {
        k: v.reshape(len(v), -1) for k, v in arrays.items() if v.shape[:1] == points.shape[:1]
    }
    if not columns or points.ndim != 2 or points.dtype.kind != "f" or points.shape[1] > 4:
        return
    grid = _grid(points)
    if "vtu" in formats:
        with writing(stem):
            replace_file(stem.with_suffix(".vtu"), [_vtu(points, grid, columns)])
    if "png" in formats and points.shape[1] <= 2:
        from onward.physics.pictures import draw

        replace_file(stem.with_suffix(".png"), [draw(points, grid, columns, labels)])


def _array(tensor: Tensor) -> Array:
    narrow = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy has no bfloat16.
    return (tensor.float() if narrow else tensor).detach().cpu().numpy()


def _npz(arrays: Mapping[str, Array]) -> bytes:
    # np.savez takes names as keywords, where a field called "file" would be an argument.
    buffer = io.BytesIO()
    with ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return buffer.getvalue()


def _grid(points: Array) -> Array | None:
    """If the points are a whole grid, in any order: the row of each, with an axis for each."""
    shape = [len(np.unique(column)) for column in points.T]
    if min(shape) < 2 or not math.prod(shape) == len(points) == len(np.unique(points, axis=0)):
        return None
    return np.lexsort(points.T[::-1]).reshape(shape)


def _vtu(points: Array, grid: Array | None, columns: Mapping[str, Array]) -> bytes:
    import meshio

    count, dim = points.shape
    kind, cells = "vertex", np.arange(count)[:, None]
    if grid is not None and dim in _CELLS:  # With cells, ParaView can fill, slice and contour.
        kind, corners = _CELLS[dim]
        ends = [tuple(slice(1, None) if far else slice(-1) for far in c) for c in corners]
        cells = np.stack([grid[end].ravel() for end in ends], axis=1)
    fields = {"inputs": points, **columns}
    mesh = meshio.Mesh(
        np.pad(points[:, :3], [(0, 0), (0, max(0, 3 - dim))]),
        [(kind, cells)],
        point_data={
            _xml_safe(name): (array[:, 0] if array.shape[1] == 1 else array).astype(np.float64)
            for name, array in fields.items()
        },
    )
    with tempfile.TemporaryDirectory() as folder:  # meshio writes to a name, not to memory.
        path = Path(folder, "fields.vtu")
        mesh.write(path)
        return path.read_bytes()


def _xml_safe(name: str) -> str:
    """meshio puts a name into the file as it is."""
    return "".join(c if c.isascii() and c not in "<>&\"'" else f"&#{ord(c)};" for c in name)
