"""Solids given by a closed surface of triangles."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onward.errors import InputError, needs_extra
from onward.physics.geometry.combination import Formula
from onward.physics.geometry.domain import Combined
from onward.physics.geometry.mesh_files import check_count, read_triangles
from onward.physics.geometry.sampling import sobol
from onward.physics.geometry.solid import Solid
from onward.physics.geometry.triangle_tree import Floats, Indices

# Vertices nearer than this share of the mesh's size are joined, if the mesh is open otherwise.
_WELD = 1e-6


class Mesh(Combined):
    """The inside of a closed surface: an STL or OBJ file, or a `trimesh.Trimesh`.

    The winding of the triangles doesn't matter. A surface wholly inside another bounds a cavity,
    and bodies that touch or overlap are united. It needs the `physics` extra.
    """

    def __init__(self, path: str | os.PathLike[str] | Any) -> None:
        with needs_extra("physics"):
            import trimesh

        if isinstance(path, trimesh.Trimesh):
            name = "The mesh"
            check_count(len(path.faces), name)
            triangles = np.array(path.triangles, dtype=np.float64)
        elif isinstance(path, str | os.PathLike):
            name, triangles = os.fspath(path), read_triangles(Path(path).expanduser())
        else:
            raise InputError(
                f"Mesh takes the path of an STL or OBJ file, or a Trimesh, not {path!r:.80}."
            )
        if not len(triangles):
            raise InputError(f"{name} holds no triangles.")
        if not np.isfinite(triangles).all():
            raise InputError(f"{name} has a vertex with NaN or infinity.")
        vertices, faces = _closed(triangles, name)
        super().__init__(_assemble([vertices[shell] for shell in _shells(faces)], name))


def _closed(triangles: Floats, name: str) -> tuple[Floats, Indices]:
    """Vertices, and faces in which an even number meet at every edge."""
    with needs_extra("physics"):
        from scipy.spatial import KDTree

    vertices, index = _distinct(triangles.reshape(-1, 3))
    for weld in (0, _WELD * np.ptp(vertices, axis=0).max()):
        if weld:
            close = KDTree(vertices).query_pairs(weld, output_type="ndarray")
            groups = _components(len(vertices), close)
            index = np.unique(groups, return_index=True)[1][groups][index]
        faces = np.sort(index.reshape(-1, 3))
        faces = faces[(np.diff(faces) > 0).all(1)]
        if not len(faces):
            raise InputError(f"{name} is flat: it encloses no volume.")
        # A repeated triangle is a slip, unless it is the wall of two bodies that touch.
        for choice in (_distinct(faces)[0], faces):
            edges, edge_index = _edges(choice)
            uses = np.bincount(edge_index.ravel())
            if not (uses % 2).any():
                return vertices, choice
    if (uses == 1).any():
        faulty, fault, fix = edges[uses == 1], "open edges", "Fill its holes in a mesh editor"
    else:
        faulty, fault = edges[uses % 2 == 1], "edges at which an odd number of triangles meet"
        fix = "Remove its inner walls in a mesh editor"
    start, end = (", ".join(f"{value:.6g}" for value in point) for point in vertices[faulty[0]])
    raise InputError(
        f"{name} isn't closed, so it has no inside. It has {len(faulty):,} {fault}; one runs from "
        f"({start}) to ({end}). {fix}, or export the whole solid as one file."
    )


def _shells(faces: Indices) -> list[Indices]:
    """The faces, in groups that are each closed."""
    edges = _edges(faces)[1].ravel()
    order = edges.argsort(kind="stable")
    simple = order[np.bincount(edges)[edges[order]] == 2]
    patches = _components(len(faces), simple.reshape(-1, 2) // 3)
    # Patches that end where more than two triangles meet are closed only all together.
    pairs, index = _distinct(np.stack([patches.repeat(3), edges], 1))
    patches[np.isin(patches, pairs[np.bincount(index) % 2 == 1, 0])] = -1
    order = patches.argsort(kind="stable")
    return np.split(faces[order], np.flatnonzero(np.diff(patches[order])) + 1)


def _assemble(shells: list[Floats], name: str) -> Formula:
    """One solid if the shells keep clear of each other; otherwise a combination of theirs."""
    solids = [Solid(shell, name) for shell in shells]
    if len(solids) == 1:
        return [*solids]
    lower, upper = (
        torch.stack(corners) for corners in zip(*(s.bounds for s in solids), strict=True)
    )
    unit, depths, contact = sobol(3, seed=0)(2048), [0] * len(solids), False
    for index, solid in enumerate(solids):
        points, normals = solid._surface(unit)
        step = solid._tolerance * normals
        probes = torch.cat([points - step, points + step])
        near = ((lower <= probes.amax(0)) & (probes.amin(0) <= upper)).all(1)
        near[index] = False
        for other in near.nonzero()[:, 0].tolist():
            inside = solids[other]._contains(probes)
            if inside.all():
                depths[index] += 1
            elif inside.any():
                contact = True
    if not contact:
        return [Solid(np.concatenate(shells), name)]
    first, *others = sorted(range(len(solids)), key=depths.__getitem__)
    formula: Formula = [solids[first]]
    for index in others:
        formula += [solids[index], "-" if depths[index] % 2 else "|"]
    return formula


def _edges(faces: Indices) -> tuple[Indices, Indices]:
    """The distinct edges of faces with sorted vertices, and each face's three among them."""
    edges, index = _distinct(faces[:, [[0, 1], [1, 2], [0, 2]]].reshape(-1, 2))
    return edges, index.reshape(-1, 3)


def _distinct(rows: Any) -> tuple[Any, Indices]:
    """The distinct rows, and each row's index among them. `np.unique` takes many times as long."""
    order = np.lexsort(rows.T[::-1])
    ordered = rows[order]
    new = np.append(True, (ordered[1:] != ordered[:-1]).any(1))
    index = np.empty_like(order)
    index[order] = new.cumsum() - 1
    return ordered[new], index


def _components(count: int, links: Indices) -> Indices:
    """For each of `count` things, the number of the group that [L, 2] links join it to."""
    with needs_extra("physics"):
        from trimesh.graph import connected_component_labels

    labels = connected_component_labels(links, count)  # type: ignore[no-untyped-call]
    return np.asarray(labels, dtype=np.intp)
