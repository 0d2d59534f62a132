"""Reading the triangles of STL and OBJ files."""

import io
import re
from pathlib import Path

import numpy as np

from onward.errors import InputError, needs_extra
from onward.physics.geometry.triangle_tree import Floats
from onward.text import decode_text

MAX_BYTES = 2**29
MAX_TRIANGLES = 2_000_000


def read_triangles(path: Path) -> Floats:
    """The corners of the file's triangles, as [T, 3, 3]."""
    read = {".stl": _read_stl, ".obj": _read_obj}.get(path.suffix.lower())
    if read is None:
        raise InputError(
            f"{path} isn't named .stl or .obj. Export the surface as one of those, or load it "
            "with trimesh and pass the Trimesh."
        )
    try:
        if not path.is_file():
            raise InputError(f"There is no file {path}.")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB. Export a coarser mesh.")
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}.") from None
    return read(data, path)


def check_count(triangles: int, name: object) -> None:
    if triangles > MAX_TRIANGLES:
        raise InputError(f"{name} has over {MAX_TRIANGLES:,} triangles. Export a coarser mesh.")


def _text(data: bytes, path: Path) -> str:
    # Only names and comments go beyond ASCII, in whatever encoding the exporter's system had.
    return decode_text(data, path, errors="replace")


def _read_stl(data: bytes, path: Path) -> Floats:
    with needs_extra("physics"):
        from trimesh.exchange import stl

    # A binary file may start with "solid" as a text does. Only its count, at byte 80, tells.
    count = int.from_bytes(data[80:84], "little")
    size = 84 + 50 * count
    if len(data) >= size and not data[size:].strip(b"\0\x1a\r\n "):
        check_count(count, path)
        loaded = stl.load_stl_binary(io.BytesIO(data[:size]))
    elif b"\0\0" in data[:1000]:
        raise InputError(
            f"{path} is damaged, or no STL file: its header announces {count:,} triangles, which "
            f"take {size:,} bytes, and it has {len(data):,}."
        )
    else:
        text = _text(data, path).lower()
        check_count(text.count("endfacet"), path)
        # trimesh looks for keywords in the names of solids too, and skips a solid with no end.
        facets = re.sub(r"(?m)^[ \t]*(end ?)?solid.*", "", text)
        try:
            loaded = stl.load_stl_ascii(io.BytesIO(f"solid\n{facets}\nendsolid".encode()))
            if len(loaded.get("vertices", ())) != facets.count("vertex"):
                raise ValueError
        except ValueError:
            raise InputError(
                f"{path} is damaged, or no STL file: each facet needs three lines such as "
                "'vertex 0.5 1 2', with decimal points."
            ) from None
    return np.asarray(loaded.get("vertices", ()), dtype=np.float64).reshape(-1, 3, 3)


def _read_obj(data: bytes, path: Path) -> Floats:
    # trimesh's reader counts negative indices from the end of the file, not from their line, and
    # cuts concave faces into triangles that stick out of them.
    text = _text(data, path).replace("\\\n", " ")
    check_count(text.count("\nf "), path)
    vertices: list[tuple[float, float, float]] = []
    by_size: dict[int, list[list[int]]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        kind, *words = line.partition("#")[0].split() or [""]
        try:
            if kind == "v":
                x, y, z = map(float, words[:3])
                vertices.append((x, y, z))
            elif kind == "f":
                face = [int(word.partition("/")[0]) for word in words]
                face = [index - 1 if index >= 0 else len(vertices) + index for index in face]
                if len(face) < 3 or min(face) < 0:
                    raise ValueError
                by_size.setdefault(len(face), []).append(face)
        except ValueError:
            raise InputError(
                f"Line {number} of {path} is {line!r:.80}. A vertex is written as 'v 0.5 1 2', and "
                "a face as 'f 1 2 3', which counts the vertices from 1."
            ) from None
    check_count(sum((size - 2) * len(faces) for size, faces in by_size.items()), path)
    last = max((max(face) for faces in by_size.values() for face in faces), default=-1)
    if last >= len(vertices):
        raise InputError(f"A face of {path} uses vertex {last + 1}, of only {len(vertices)}.")
    points = np.array(vertices)
    parts = [_triangulated(points[np.array(faces)]) for faces in by_size.values()]
    return np.concatenate([np.empty((0, 3, 3)), *parts])


def _triangulated(faces: Floats) -> Floats:
    """Triangles that cover [F, corners, 3] faces."""
    fans = faces[:, [(0, n, n + 1) for n in range(1, faces.shape[1] - 1)]]
    turns = np.cross(fans[:, :, 1] - fans[:, :, 0], fans[:, :, 2] - fans[:, :, 0])
    normals = turns.sum(1)
    folded = ((turns * normals[:, None]).sum(2) < 0).any(1)
    concave = [_concave(*pair) for pair in zip(faces[folded], normals[folded], strict=True)]
    return np.concatenate([fans[~folded].reshape(-1, 3, 3), *concave])


def _concave(face: Floats, normal: Floats) -> Floats:
    with needs_extra("physics"):
        import shapely

    # shapely works in the first two coordinates, and carries the third along.
    shift = 2 - int(np.abs(normal).argmax())
    polygon = shapely.make_valid(shapely.Polygon(np.roll(face, shift, 1)), method="structure")
    triangles = shapely.constrained_delaunay_triangles(polygon)
    rings: Floats = shapely.get_coordinates(triangles, include_z=True).reshape(-1, 4, 3)
    return np.roll(rings[:, :3], -shift, 2)
