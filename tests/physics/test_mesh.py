import math
import pickle

import numpy as np
import pytest
import torch
import trimesh
from torch.testing import assert_close

from onward.errors import InputError
from onward.physics import Box, Mesh, Sphere
from onward.physics.geometry import mesh_files

QUADS = [(1, 2, 4, 3), (5, 7, 8, 6), (1, 5, 6, 2), (3, 4, 8, 7), (1, 3, 7, 5), (2, 6, 8, 4)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def box(lower=(0, 0, 0), upper=(1, 2, 3)):
    return trimesh.creation.box(bounds=[lower, upper])


def soup(*triangles):
    corners = np.concatenate(triangles).reshape(-1, 3)
    return trimesh.Trimesh(corners, np.arange(len(corners)).reshape(-1, 3), process=False)


def bodies(*spans):
    return soup(*(box([lower] * 3, [upper] * 3).triangles for lower, upper in spans))


def obj(corner="{}", shift=0, offset=0):
    lines = [f"v {x + shift} {y} {z}" for x in (0, 1) for y in (0, 2) for z in (0, 3)]
    lines += ["f " + " ".join(corner.format(n + offset) for n in quad) for quad in QUADS]
    return "\n".join(lines) + "\n"


def binary_stl():
    return box().export(file_type="stl")


def text_stl():
    return box().export(file_type="stl_ascii")


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def check(mesh, volume, area, rel=1e-6):
    assert mesh.interior().measure == pytest.approx(volume, rel=rel, abs=0)
    assert mesh.boundary().measure == pytest.approx(area, rel=rel, abs=0)
    x, normals = mesh.boundary("sobol", normals=True)(4096)
    # ∮ xᵢ nⱼ dS = δᵢⱼ × volume
    moments = area * (x - x.mean(0)).T @ normals / len(x) / volume
    assert_close(moments, torch.eye(3).double(), atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.stl", binary_stl()),
        ("A.STL", b"solid part".ljust(80) + binary_stl()[80:] + b"\0\0"),
        ("a.stl", text_stl()),
        ("a.stl", text_stl().encode("utf-16")),
        ("a.stl", "\ufeff" + text_stl().upper().replace("\n", "\r\n")),
        ("a.stl", text_stl().replace("solid", "solid vertex Körper").encode("latin-1")),
        ("a.stl", text_stl().replace("endfacet", "endfacet\nendsolid in\nsolid wall", 3)),
        ("a.stl", text_stl().replace("endsolid", "")),
        ("a.obj", box().export(file_type="obj")),
        ("A.OBJ", obj().replace(" ", "\t").replace("\n", " # note\r\n ")),
        ("a.obj", "vn 0 0 1\n" + obj("{}//1").replace("f 1//1", "f \\\n1//1")),
        ("a.obj", "mtllib gone.mtl\n" + obj("{0}/{0}/1").replace("\nf", "\ng a\nusemtl b\nf")),
    ],
    ids=lambda value: value if len(value) < 9 else "",
)
def test_files_as_programs_save_them(tmp_path, name, content):
    check(Mesh(saved(tmp_path, name, content)), 6, 22)


def test_negative_indices_count_back_from_their_line(tmp_path):
    check(Mesh(saved(tmp_path, "a.obj", obj(offset=-9) + obj(offset=-9, shift=5))), 12, 44)


def test_a_concave_face_keeps_its_shape(tmp_path):
    ell = [(2, 0), (2, 1), (1, 1), (1, 2), (0, 2), (0, 0)]
    lines = [f"v {x} {y} {z}" for x in (0, 1) for y, z in ell]
    lines += ["f 1 2 3 4 5 6", "f 7 8 9 10 11 12"]
    lines += [f"f {n} {n % 6 + 1} {n % 6 + 7} {n + 6}" for n in range(1, 7)]
    check(Mesh(str(saved(tmp_path, "a.obj", "\n".join(lines)))), 3, 14)


TRIANGLES = box().triangles
NOISE = np.random.default_rng(0).normal(0, 1e-8, TRIANGLES.shape)
MESHES = {
    "inside out": (soup(TRIANGLES[:, ::-1]), 6, 22),
    "wound both ways": (soup(TRIANGLES[::2, ::-1], TRIANGLES[1::2]), 6, 22),
    "two-sided": (soup(TRIANGLES, TRIANGLES[:, ::-1]), 6, 22),
    "repeated and empty": (soup(TRIANGLES, TRIANGLES[:1], TRIANGLES[:1, [0, 0, 1]]), 6, 22),
    "vertices apart by rounding": (soup(TRIANGLES + NOISE), 6, 22),
    "tiny": (soup(TRIANGLES * 1e-9), 6e-27, 22e-18),
    "huge": (soup(TRIANGLES * 1e9), 6e27, 22e18),
    "far away": (soup(TRIANGLES + 1e7), 6, 22),
    "two bodies": (bodies((0, 1), (2, 4)), 9, 30),
    "a body in a cavity": (bodies((0, 5), (1, 4), (2, 3)), 99, 210),
    "a shared face": (soup(TRIANGLES, TRIANGLES + np.array([1, 0, 0])), 12, 32),
    "a shared edge": (soup(TRIANGLES, TRIANGLES + np.array([1, 2, 0])), 12, 44),
}


@pytest.mark.parametrize(("mesh", "volume", "area"), MESHES.values(), ids=MESHES)
def test_untidy_meshes_come_out_right(mesh, volume, area):
    check(Mesh(mesh), volume, area)


def test_bodies_that_overlap_or_touch_are_united():
    check(Mesh(bodies((0, 2), (1, 3), (0.25, 0.75))), 14.875, 43.5, rel=1e-3)
    standing = Mesh(soup(TRIANGLES, box((0.25, 1, 3), (0.75, 1.5, 4)).triangles))
    x = standing.boundary("sobol")(4096)
    assert (x[:, 2] == 3).double().mean() == pytest.approx(1.75 / 24, abs=0.005)


def test_a_meshed_box_is_the_box_even_on_edges_and_corners():
    mesh, exact = Mesh(box().subdivide().subdivide()), Box([0, 0, 0], [1, 2, 3])
    grid = Box([-1, -1, -1], [2, 3, 4]).grid(13, 9, 21)
    assert torch.equal(mesh.contains(grid), exact.contains(grid))
    assert torch.equal(mesh.on_boundary(grid), exact.on_boundary(grid))
    assert_close(mesh.signed_distance(grid), exact.signed_distance(grid))
    assert_close(mesh.signed_distance(grid.float()), exact.signed_distance(grid.float()))

    def derivatives(shape, x):
        [first] = torch.autograd.grad(
            (shape.signed_distance(x) + 1).square().sum(), x, create_graph=True
        )
        return first, torch.autograd.grad(first.sum(), x)[0]

    x = torch.cat([Box([-1, -1, -1], [2, 3, 4]).interior()(300), exact.boundary()(300)])
    assert_close(derivatives(mesh, x.requires_grad_()), derivatives(exact, x))


@pytest.mark.parametrize("method", ["uniform", "sobol", "latin_hypercube"])
def test_a_torus_is_filled_evenly_and_repeatably(method):
    torus = Mesh(trimesh.creation.torus(2, 0.5, 48, 24))
    state = np.random.get_state()[1].copy()
    x = torus.interior(method)(8000)
    from_ring = torch.hypot(x[:, :2].norm(dim=1) - 2, x[:, 2])
    assert len(x) == 8000 and from_ring.max() < 0.505
    assert (from_ring < 0.25).double().mean() == pytest.approx(0.25, abs=0.02)
    assert_close(torus.signed_distance(x[:200]), from_ring[:200] - 0.5, atol=0.01, rtol=0)
    torch.manual_seed(0)
    assert torch.equal(pickle.loads(pickle.dumps(torus)).interior(method)(8000), x)
    assert (np.random.get_state()[1] == state).all()


def test_slanting_slivers_give_the_distances_that_trimesh_finds():
    turn = trimesh.transformations.rotation_matrix(0.7, [1, 1, 0])
    pipe = trimesh.creation.annulus(0.7, 1, 3, sections=24, transform=turn)
    x = Box(*pipe.bounds).interior()(200)
    found = Mesh(pipe).signed_distance(x)
    assert_close(found.abs(), torch.tensor(trimesh.proximity.closest_point_naive(pipe, x)[1]))
    upright = x @ torch.tensor(turn[:3, :3])
    inside = ((upright[:, :2].norm(dim=1) - 0.85).abs() < 0.15) & (upright[:, 2].abs() < 1.5)
    assert torch.equal((found < 0)[found.abs() > 0.01], inside[found.abs() > 0.01])


def test_a_mesh_combines_with_other_shapes_despite_float32(tmp_path):
    part = Mesh(
        saved(tmp_path, "a.stl", box((0.1, 0.1, 0.1), (0.7, 0.7, 0.7)).export(file_type="stl"))
    )
    bubble = Sphere((0.4, 0.4, 0.4), 0.2)
    shape = (part | Box([0.7, 0.1, 0.1], [1.3, 0.7, 0.7])) - bubble
    x = shape.boundary("sobol", of=part)(1000)
    assert not ((x - torch.tensor([0.7, 0.4, 0.4])).abs().amax(1) < 0.29).any()
    x = shape.boundary("sobol")(4096)
    expected = 0.16 * math.pi / (3.6 + 0.16 * math.pi)
    assert bubble.on_boundary(x).double().mean() == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.obj",
            obj().rpartition("f ")[0],
            r"isn't closed.* 4 open edges.* \(0, 0, 3\) to \(0, 2",
        ),
        ("a.obj", obj() + "f 1 2 8 7", "odd number of triangles"),
        ("a.obj", obj() + "f 1 2 9", "vertex 9, of only 8"),
        ("a.obj", obj(offset=-1), "Line 9 .* from 1"),
        ("a.obj", obj().replace("v 1 2 3", "v 1 2,5 3"), "Line 8"),
        ("a.obj", obj().replace("v 1 2 3", "v 1 nan 3"), "NaN"),
        ("a.obj", obj().replace(" 3\nv", " 0\nv").replace("v 1 2 3", "v 1 2 0"), "flat|closed"),
        ("a.obj", "v 0 0 0", "no triangles"),
        ("a.stl", "", "no triangles"),
        ("a.stl", binary_stl()[:-30], "announces 12 triangles"),
        ("a.stl", text_stl().replace(".", ","), "decimal points"),
        ("a.step", "", "isn't named .stl or .obj"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_bad_files_are_refused(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        Mesh(saved(tmp_path, name, content))


def test_what_is_no_file_or_too_large_is_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="There is no file"):
        Mesh(tmp_path / "gone.stl")
    with pytest.raises(InputError, match="or a Trimesh"):
        Mesh(TRIANGLES)
    monkeypatch.setattr(mesh_files, "MAX_TRIANGLES", 11)
    for name, content in [("a.stl", binary_stl()), ("a.stl", text_stl()), ("a.obj", obj())]:
        with pytest.raises(InputError, match="over 11 triangles"):
            Mesh(saved(tmp_path, name, content))
    monkeypatch.setattr(mesh_files, "MAX_BYTES", 10)
    with pytest.raises(InputError, match="MiB"):
        Mesh(tmp_path / "a.stl")
