import math

import pytest
import torch
from scipy import stats
from torch.testing import assert_close

from onward.errors import InputError
from onward.physics import Box, Disk, Interval

METHODS = ["uniform", "sobol", "latin_hypercube"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def is_even(values, lower, upper):
    return stats.kstest(values, "uniform", (lower, upper - lower)).pvalue > 1e-3


@pytest.mark.parametrize("method", METHODS)
def test_the_inside_is_covered_evenly(method):
    x, y, t = Box([-1, 2], [3, 2.5]).during(5, 7).interior(method)(2000).unbind(1)
    assert is_even(x, -1, 3) and is_even(y, 2, 2.5) and is_even(t, 5, 7)
    assert abs(stats.pearsonr(x, t).statistic) < 0.1
    x, y = (Disk((1, -2), 3).interior(method)(2000) - torch.tensor([1, -2])).unbind(1)
    assert is_even(x**2 + y**2, 0, 9) and is_even(y.atan2(x), -math.pi, math.pi)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("domain", "volume", "area"),
    [
        (Interval(-1, 2), 3, 2),
        (Box([0, 1], [4, 2]), 4, 10),
        (Box([0, 0, -1], [1, 2, 2]), 6, 22),
        (Disk((1, 1), 2), 4 * math.pi, 4 * math.pi),
    ],
)
def test_boundary_points_and_normals_obey_the_divergence_theorem(domain, volume, area, method):
    points, normals = domain.boundary(method, normals=True)(100_000)
    assert_close(normals.norm(dim=1), torch.ones(len(points), dtype=torch.float64))
    # ∮ xᵢ nⱼ dS = δᵢⱼ × volume
    moments = area * points.T @ normals / len(points)
    assert_close(moments, volume * torch.eye(domain.dim).double(), atol=0.04 * volume, rtol=0)


def test_boundary_points_lie_exactly_on_their_face():
    box = Box([0.1, 0.2], [0.7, 1.3])
    points, normals = box.boundary(normals=True)(1000)
    assert torch.equal(points == box.lower, normals == -1)
    assert torch.equal(points == box.upper, normals == 1)
    assert is_even(points[normals[:, 1] == 1, 0], 0.1, 0.7)


def test_time_is_the_last_column_and_has_no_boundary():
    cylinder = Disk().during(2, 3)
    points, normals = cylinder.boundary("sobol", normals=True)(500)
    assert_close(points[:, :2], normals[:, :2])
    assert is_even(points[:, 2], 2, 3) and not normals[:, 2].any()
    start = cylinder.initial()(500)
    assert (start[:, 2] == 2).all() and is_even(start[:, :2].square().sum(1), 0, 1)


def test_the_stratified_methods_are_stratified():
    square = Box([0, 0], [1, 1])
    for column in (square.interior("latin_hypercube")(50) * 50).long().T:
        assert sorted(column.tolist()) == list(range(50))
    assert len((square.interior("sobol")(64) * 8).long().unique(dim=0)) == 64


@pytest.mark.parametrize("method", METHODS)
def test_points_are_new_each_time_and_follow_the_seed(method):
    sample = Disk().interior(method)
    first, second = sample(8), sample(8)
    torch.manual_seed(0)
    assert torch.equal(sample(8), first) and not torch.equal(first, second)


def test_a_grid_includes_its_ends():
    assert Box([0, 2], [1, 4]).grid(2, 3).tolist() == [[x, y] for x in (0, 1) for y in (2, 3, 4)]
    assert Interval(0, 1).grid(3).tolist() == [[0], [0.5], [1]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Interval(1, 0), "above it"),
        (lambda: Box([0, 0], [1]), "above it"),
        (lambda: Box([0], [math.inf]), "infinity"),
        (lambda: Box("ab", "cd"), "array of numbers"),
        (lambda: Disk(radius=0), "above 0"),
        (lambda: Disk().interior("sobel"), "Did you mean 'sobol'"),
        (lambda: Disk().interior()(10**12), "from 1 to 100,000,000"),
        (lambda: Box([0, 0], [1, 1]).grid(10**6), "from 1 to 100,000,000"),
    ],
)
def test_bad_domains_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()
