"""Every kind of domain against closed forms, and the choice of a part."""

import copy
import math
import multiprocessing
import pickle
import sys

import numpy as np
import pytest
import shapely
import torch
from torch.testing import assert_close

from onward.errors import InputError, MissingExtraError
from onward.physics import Box, Cylinder, Disk, Domain, Interval, Polygon, Sphere

PI = math.pi
METHODS = ["uniform", "sobol", "latin_hypercube"]
ELL = [(0, 0), (2, 0), (2, 1), (1, 1), (1, 2), (0, 2)]
HOLE = [(0.25, 0.25), (0.75, 0.25), (0.75, 0.75), (0.25, 0.75)]
SQUARE, CUBE = Box([0, 0], [1, 1]), Box([0, 0, 0], [1, 1, 1])
HOLES = [Disk((x, y), 0.2) for x in (-0.5, 0.5) for y in (-0.5, 0.5)]


def plate():
    return Box([-1, -1], [1, 1]) - HOLES[0] - HOLES[1] - (HOLES[2] | HOLES[3])


SHAPES = {
    "interval": (Interval(-1, 2), 3, 2),
    "box": (Box([0, 0, -1], [1, 2, 2]), 6, 22),
    "disk": (Disk((1, 1), 2), 4 * PI, 4 * PI),
    "sphere": (Sphere((1, 0, -1), 2), 32 * PI / 3, 16 * PI),
    "cylinder": (Cylinder((1, 0, 0), (2, 2, -2), 0.5), 0.75 * PI, 3.5 * PI),
    "polygon": (Polygon(ELL), 3, 8),
    "closed, clockwise, holed": (Polygon([*ELL, ELL[0]][::-1], [HOLE]), 2.75, 10),
    "plate": (plate(), 4 - 0.16 * PI, 8 + 1.6 * PI),
    "lens": (Disk() & Disk((1, 0)), 2 * PI / 3 - 3**0.5 / 2, 4 * PI / 3),
    "far apart": (Disk() | Disk((1, 0)) | Disk((99, 99)), 7 * PI / 3 + 3**0.5 / 2, 14 * PI / 3),
    "shared face": (SQUARE | Box([1, 0], [2, 2]), 3, 8),
    "shared but for rounding": (Box([0, 0], [0.3, 1]) | Box([0.1 + 0.2, 0], [1, 1]), 1, 4),
    "coplanar faces": (Box([0, 0], [2, 1]) | Box([1, 0], [3, 1]), 3, 8),
    "flush notch": (Box([0, 0], [3, 2]) - Box([1, 1], [2, 2]), 5, 12),
    "with itself": (SQUARE & SQUARE | SQUARE, 1, 4),
    "bore": (CUBE - Cylinder((0.5, 0.5, 0), (0.5, 0.5, 1), 0.25), 1 - PI / 16, 6 + 3 * PI / 8),
    "intervals": ((Interval(0, 1) | Interval(1, 3)) - Interval(2, 2.5), 2.5, 4),
}
each_shape = pytest.mark.parametrize(("shape", "volume", "area"), SHAPES.values(), ids=SHAPES)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def points(*rows):
    return torch.tensor(rows, dtype=torch.float64)


def share(mask):
    return mask.double().mean().item()


@each_shape
def test_measures_match_and_leave_the_generator_alone(shape, volume, area):
    state = torch.get_rng_state()
    assert shape.volume == pytest.approx(volume, rel=1e-3)
    assert shape.boundary().measure == pytest.approx(area, rel=1e-3)
    assert torch.equal(state, torch.get_rng_state())


@each_shape
def test_inside_and_boundary_agree_by_the_divergence_theorem(shape, volume, area):
    lower, upper = shape.bounds
    inside = shape.interior("sobol")(2**13)
    edge, normals = shape.boundary("sobol", normals=True)(2**14)
    assert shape.contains(inside).all() and (lower <= inside).all() and (inside <= upper).all()
    # ∮ sin(xᵢ) nⱼ dS = δᵢⱼ ∫ cos(xᵢ) dV
    flux = area * edge.sin().T @ normals / len(edge)
    assert_close(flux, volume * inside.cos().mean(0).diag(), atol=3e-3 * area, rtol=0)


@each_shape
@pytest.mark.parametrize("method", METHODS)
def test_the_distance_is_zero_on_the_boundary_with_the_normal_as_gradient(
    shape, volume, area, method
):
    x, normals = shape.boundary(method, normals=True)(301)
    assert x.shape == normals.shape == (301, shape.dim) and x.dtype == torch.float64
    assert shape.on_boundary(x).all() and shape.contains(x.float()).all()
    distance = shape.signed_distance(x.requires_grad_())
    assert distance.abs().max() < 1e-12
    assert_close(torch.autograd.grad(distance.sum(), x)[0], normals)
    assert not shape.contains(x + 1e-3 * normals).any()
    assert (shape.signed_distance(shape.interior(method)(301)) < 0).all()


@each_shape
def test_the_distance_has_two_right_derivatives_and_follows_the_dtype(shape, volume, area):
    lower, upper = shape.bounds
    x = Box(lower - 0.5, upper + 0.5).interior()(40).requires_grad_()
    assert torch.autograd.gradcheck(shape.signed_distance, x, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda x: shape.signed_distance(x) ** 2, x, fast_mode=True)
    assert_close(shape.signed_distance(x.float()), shape.signed_distance(x).float())
    assert shape.signed_distance(x[:0]).shape == shape.contains(x[:0]).shape == (0,)
    lost = points(math.nan, math.inf, 1e200)[:, None].expand(3, shape.dim)
    assert shape.signed_distance(lost)[0].isnan() and not shape.contains(lost).any()


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("interval", [[0], [3]], [-1, 1]),
        ("box", [[0.5, 1, 1.75], [4, 6, 0], [0.5, 1, 3]], [-0.25, 5, 1]),
        ("sphere", [[1, 0, -1], [1, 3, 3]], [-2, 3]),
        ("cylinder", [[1.5, 1, -1], [3, 4, -4], [3.5, 1, 0]], [-0.5, 3, 5**0.5 - 0.5]),
        ("polygon", [[0.7, 0.6], [1.5, 1.25], [-3, -4]], [-0.5, 0.25, 5]),
        ("closed, clockwise, holed", [[0.5, 0.5]], [0.25]),
        ("plate", [[0.5, 0.5], [0.5, 0]], [0.2, -0.3]),
    ],
)
def test_distances_match_closed_forms(name, x, expected):
    assert_close(SHAPES[name][0].signed_distance(x), points(*expected))


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("shared face", [1, 0.5], -0.5),
        ("shared but for rounding", [0.3, 0.5], -0.3),
        ("flush notch", [1.5, 2], 0.5),
        ("bore", [0.5, 0.5, 1], 0.25),
        ("intervals", [1], -1),
    ],
)
def test_a_face_that_has_vanished_is_no_boundary(name, x, expected):
    shape = SHAPES[name][0]
    assert 0.8 < shape.signed_distance([x]).item() / expected <= 1
    assert not shape.on_boundary([x]) and shape.contains([x]) == (expected < 0)


def test_nested_combinations_on_a_grid_agree_with_shapely():
    generator = np.random.default_rng(1)
    shape, reference = Box([0, 0], [4, 4]), shapely.box(0, 0, 4, 4)
    for sign in "-|--|-|-":
        x, y = generator.integers(0, 4, 2).tolist()
        corners = [(x, y), (x + 2, y), (x, y + 2)]
        method = "__sub__" if sign == "-" else "__or__"
        shape = getattr(shape, method)(Polygon(corners))
        reference = getattr(reference, method)(shapely.Polygon(corners))
    edge = shape.boundary()(2000)
    assert shapely.distance(reference.boundary, shapely.points(edge.numpy())).max() < 1e-12
    x = Box([-1, -1], [6, 6]).interior()(2000)
    assert shape.contains(x).tolist() == shapely.contains_xy(reference, *x.numpy().T).tolist()


def test_depth_is_no_limit():
    line = Interval(0, 1200)
    for start in range(1200):
        line -= Interval(start, start + 0.5)
    assert (line.interior()(20) % 1 >= 0.5).all()


@pytest.mark.parametrize("method", METHODS)
def test_parts_get_their_share_of_the_points(method):
    def drawn(name, part):
        return getattr(SHAPES[name][0], part)(method)(20_000)

    radii = (drawn("sphere", "interior") - points(1, 0, -1)).norm(dim=1)
    along = (drawn("cylinder", "boundary") - points(1, 0, 0)) @ points(1, 2, -2) / 3
    found = [
        share(radii < 1),
        share(along < 1),
        share(drawn("polygon", "interior")[:, 0] > 1),
        share(drawn("plate", "boundary").abs().amax(1) == 1),
        share((drawn("coplanar faces", "boundary")[:, 0] - 1.5).abs() < 0.5),
        share(drawn("far apart", "interior")[:, 0] > 50),
        share(drawn("intervals", "boundary")[:, 0] == 2.5),
    ]
    far = PI / SHAPES["far apart"][1]
    expected = [1 / 8, 1.25 / 3.5, 1 / 3, 8 / (8 + 1.6 * PI), 1 / 4, far, 1 / 4]
    assert found == pytest.approx(expected, abs=0.012)


def test_where_picks_a_part_and_measures_it():
    left = plate().boundary(normals=True, where=lambda x: x[:, 0] == -1)
    x, normals = left(100)
    assert len(x) == 100 and (normals == points(-1, 0)).all()
    assert left.measure == pytest.approx(2, rel=1e-3)
    corner = Disk().interior("sobol", lambda x: (x.numpy() > 0).all(1))
    assert (corner(100) > 0).all() and corner.measure == pytest.approx(PI / 4, rel=1e-3)
    assert Interval(0, 1).boundary(where=lambda x: x > 0.5).measure == 1


def test_of_picks_the_boundary_of_some_shapes():
    for holes in (HOLES[2:], HOLES[2] | HOLES[3]):
        rims = plate().boundary(normals=True, of=holes)
        x, normals = rims(100)
        assert_close((x + 0.2 * normals).abs(), torch.full_like(x, 0.5))
        assert (x[:, 0] > 0).all() and rims.measure == pytest.approx(0.8 * PI, rel=1e-3)
    second, speck = Box([0.5, 0], [2, 1]), Disk((0.2, 0.2), 1e-7)
    assert (SQUARE | second).boundary(of=second).measure == pytest.approx(4, rel=1e-3)
    assert (SQUARE - speck).boundary(of=speck).measure == pytest.approx(2e-7 * PI)
    assert (Polygon(ELL, [HOLE]).boundary(of=Polygon(HOLE))(50) < 1).all()


def test_time_multiplies_the_measure_and_where_sees_it():
    domain = plate().during(1, 4)
    assert domain.interior().measure == pytest.approx(3 * (4 - 0.16 * PI), rel=1e-3)
    late = domain.boundary(of=HOLES[0], where=lambda x: x[:, 2] > 3)
    assert (late(50)[:, 2] > 3).all() and late.measure == pytest.approx(0.4 * PI, rel=1e-3)
    start = domain.initial(where=lambda x: x[:, 0] > x[:, 2] - 1)
    assert (start(50)[:, 0] > 0).all() and (start(50)[:, 2] == 1).all()
    assert start.measure == pytest.approx(2 - 0.08 * PI, rel=1e-3)
    assert Interval(0, 5).during(0, 3).boundary().measure == 6
    assert domain.contains([[0, 0, 1], [0, 0, 5], [0.5, 0.5, 2]]).tolist() == [True, False, False]
    assert_close(domain.signed_distance([[0.5, 0.5, 9]]), points(0.2))
    assert [corner.tolist() for corner in domain.bounds] == [[-1, -1, 1], [1, 1, 4]]


@pytest.mark.parametrize("method", METHODS)
def test_a_draw_depends_on_the_generator_alone(method):
    def draw(shape):
        torch.manual_seed(5)
        return torch.cat([shape.interior(method)(99), shape.boundary(method)(99), torch.rand(1, 2)])

    shape = Polygon(ELL) - Disk()
    first = draw(shape)
    assert shape.interior(method)(1000).shape == (1000, 2) and shape.contains([[1.5, 0.5]])
    for again in (shape, copy.deepcopy(shape), pickle.loads(pickle.dumps(shape))):
        assert torch.equal(draw(again), first)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_worker_draws_the_same_points():
    sample = (Polygon(ELL) - Disk()).interior("sobol")

    def draw(seeds):
        torch.manual_seed(seeds[0])
        return sample(50)

    here = draw([3])
    options = {"num_workers": 1, "multiprocessing_context": "fork", "collate_fn": draw}
    assert torch.equal(next(iter(torch.utils.data.DataLoader([3], **options))), here)


def test_a_plain_shape_takes_one_number_from_the_generator_for_each_coordinate():
    unit, sample = torch.rand(8, 3, dtype=torch.float64), SQUARE.during(0, 1).interior()
    torch.manual_seed(0)
    assert torch.equal(torch.cat([sample(4), sample(4)]), unit)


def test_a_subclass_needs_only_its_two_maps():
    class Line(Domain):
        dim = 1

        def _inside(self, unit):
            return 2 * unit

        def _surface(self, unit):
            return 2 * unit.round(), 2 * unit.round() - 1

    domain = Line().during(0, 1)
    assert domain.interior()(5).shape == domain.initial()(5).shape == (5, 2)
    assert (domain.boundary(where=lambda x: x[:, 0] > 1)(5)[:, 0] == 2).all()
    with pytest.raises(InputError, match="needs volume, which the class Line"):
        _ = domain.interior().measure


def test_a_polygon_names_the_extra_it_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "shapely", None)
    with pytest.raises(MissingExtraError, match="physics"):
        Polygon(ELL)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Sphere((0, 0), 1), r"center \(x, y, z\)"),
        (lambda: Cylinder((0, 0, 0), (0, 0, 0), 1), "two different ends"),
        (lambda: Polygon([(0, 0), (1, 1), (1, 0), (0, 1)]), r"Self-intersection\[0.5 0.5\]"),
        (lambda: Polygon(HOLE, [np.add(HOLE, 5)]), "Hole lies outside"),
        (lambda: Polygon([(0, 0), (1, 1), (0, 0)]), "three different points"),
        (lambda: Polygon(ELL, HOLE), r"holes\[0\] must be"),
        (lambda: SQUARE | CUBE, "has 2 and the Box has 3"),
        (lambda: SQUARE - 1, "takes a shape"),
        (lambda: CUBE - SQUARE.during(0, 1), "Combine the shapes first"),
        (lambda: SQUARE.during(1, 1), "span of time"),
        (lambda: (SQUARE & Disk((5, 5))).interior()(1), "empty"),
        (lambda: (SQUARE - SQUARE).interior()(1), "empty"),
        (lambda: (SQUARE - Disk(radius=2)).boundary().measure, "empty"),
        (lambda: SQUARE.interior(where=lambda x: x[:, 0] > 1)(1), "empty"),
        (lambda: SQUARE.interior(where=lambda x: x[:, 0])(5), "a bool for each of the 5"),
        (lambda: SQUARE.interior(where=lambda x: x > 0)(5), r"shape \[5, 2\]"),
        (lambda: SQUARE.interior(100), "a count to the sampler"),
        (lambda: SQUARE.boundary(where=Disk()), "use of="),
        (lambda: SQUARE.boundary(of=[]), "takes a shape"),
        (lambda: SQUARE.signed_distance(torch.zeros(4, 3)), r"\[N, 2\], not \[4, 3\]"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()
