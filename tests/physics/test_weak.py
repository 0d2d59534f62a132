import math

import numpy as np
import pytest
import torch
from scipy import special
from torch import nn

from onward import TrainingConf, TrainState, VariationalTraining, setup
from onward.errors import InputError, OnwardWarning
from onward.physics import AdamThenLBFGS, Box, Problem, Validator, WeakConstraint, bases, gradient

FAMILIES = {
    "legendre": lambda k, x: special.eval_legendre(k + 1, x) - special.eval_legendre(k - 1, x),
    "chebyshev_t": lambda k, x: special.eval_chebyt(k + 1, x) - special.eval_chebyt(k - 1, x),
    "chebyshev_u": lambda k, x: (
        special.eval_chebyu(k + 1, x) / (k + 2) - special.eval_chebyu(k - 1, x) / k
    ),
    "trigonometric": lambda k, x: np.sin(k * np.pi * (x + 1) / 2),
    "rbf": lambda k, x: (1 - x**2) * np.exp(-((3 * (x + 1) - k + 0.5) ** 2)),
}


def residuals(constraint, family="legendre", quadrature=True, seed=0):
    conf = VariationalTraining(test_function=family, use_quadratures=quadrature, seed=seed)
    model = nn.Linear(1, 1).double()
    state = TrainState(model, torch.optim.SGD(model.parameters()))
    problem = Problem({"weak": constraint}, conf)
    (outputs,) = problem.trainer(state).predict(problem.job(state).validation)
    return outputs["weak"].prediction


@pytest.mark.parametrize("count", [1, 2, 5, 12])
def test_gauss_legendre_is_exact_for_polynomials_up_to_its_degree_and_no_further(count):
    nodes, weights = bases.gauss_legendre(count)
    errors = [weights @ nodes**n - (1 + (-1) ** n) / (n + 1) for n in range(2 * count + 1)]
    assert np.abs(errors[:-1]).max() < 1e-14 < 1e-8 < abs(errors[-1])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_families_are_what_they_are_called(family):
    x, k = np.linspace(-1, 1, 20001)[:, None], np.arange(1, 7)
    expected = FAMILIES[family](k, x)
    slopes = (FAMILIES[family](k, x + 1e-6) - FAMILIES[family](k, x - 1e-6)) / 2e-6
    norms = np.sqrt(((slopes[1:] ** 2 + slopes[:-1] ** 2) / 2).mean(0) * 2)
    found = bases.tabulate(family, 6, x[:, 0])
    np.testing.assert_allclose(found, [expected / norms, slopes / norms], atol=1e-5)
    assert np.abs(found[0][[0, -1]]).max() < 1e-14


def test_integrals_over_stretched_elements_match_those_worked_out_on_paper():
    # The first Legendre test function is −c(1 − ξ²), whose integral over [−1, 1] is −4c/3.
    along = -math.sqrt(3 / 8) * 4 / 3
    edges, centers, radii = [0, 1, 4], torch.tensor([0.5, 2.5]), torch.tensor([0.5, 1.5])
    expected = (along**2 * radii * centers * 2.5).double()[:, None]

    def integrate(form, **options):
        return residuals(WeakConstraint(form, edges, [0, 5], functions=1, points=6), **options)

    def source(model, x):
        return None, x[:, 0]

    def flux(model, x):  # By parts, ∫ F·∇v = −∫ v div F.
        return torch.stack([x[:, 0] ** 2, -3 * x[:, 0] * x[:, 1]], 1), None

    torch.testing.assert_close(integrate(source), expected, rtol=1e-6, atol=0)
    torch.testing.assert_close(integrate(flux), expected, rtol=1e-6, atol=0)
    draws = torch.stack([integrate(source, quadrature=False, seed=n) for n in range(100)])
    assert (draws.std(0) > 0).all()
    assert ((draws.mean(0) - expected).abs() < 4 * draws.std(0) / 10).all()


def poisson(factor):
    """The form of −Δu = f, at `factor` times its solution."""

    def form(model, x):
        u = (2 * x).sin().prod(1)
        return factor * gradient(u, x), -4 * x.shape[1] * u

    return form


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "edges", [[[-1, 2]], [[-1, -0.1, 0.3, 2]], [[0, 1], [1, 3]], [[0, 0.2, 1], [-1, 0, 0.5, 2]]]
)
def test_the_exact_solution_has_no_residual_and_a_wrong_one_has(family, edges):
    exact, wrong = (
        residuals(WeakConstraint(poisson(factor), *edges, functions=4, points=30), family)
        for factor in (1, 1.1)
    )
    assert exact.shape == (math.prod(len(axis) - 1 for axis in edges), 4 ** len(edges))
    assert exact.abs().max() < 1e-12 and wrong.abs().max() > 1e-2


def test_monte_carlo_closes_in_on_no_residual():
    few, many = (
        residuals(WeakConstraint(poisson(1), [0, 1, 2], functions=3, points=n), quadrature=False)
        for n in (10, 1000)
    )
    assert many.norm() < 1e-3 < few.norm()


def test_a_system_gives_the_residuals_of_its_equations():
    def both(model, x):
        pairs = zip(poisson(2)(model, x), poisson(3)(model, x), strict=True)
        return tuple(torch.stack(pair, dim=1) for pair in pairs)

    found = [
        residuals(WeakConstraint(form, [0, 1, 2], [0, 1], functions=2, points=8))
        for form in (both, poisson(2), poisson(3))
    ]
    torch.testing.assert_close(found[0], torch.cat(found[1:], dim=1))


class Clamped(nn.Sequential):
    def forward(self, x):
        return super().forward(x)[:, 0] * (x * (1 - x)).prod(1) * 16


@pytest.mark.parametrize(
    ("quadrature", "adam_steps", "bound"), [(True, 0, 2e-3), (False, 300, 0.1)]
)
def test_a_two_dimensional_weak_form_is_solved(quadrature, adam_steps, bound):
    conf = VariationalTraining(
        max_steps=adam_steps or 20, test_function="legendre", use_quadratures=quadrature
    )
    setup(conf)
    model = Clamped(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1)).double()

    def solution(x):
        return (math.pi * x).sin().prod(1)

    def form(model, x):
        return gradient(model(x), x), -2 * math.pi**2 * solution(x)

    constraints = {
        "quarters": WeakConstraint(form, [0, 0.5, 1], [0, 0.5, 1], functions=3, points=8),
        "whole": WeakConstraint(form, [0, 1], [0, 1], functions=3, points=12),
    }
    state = TrainState(model, AdamThenLBFGS(model.parameters(), adam_steps=adam_steps, lr=0.01))
    validator = Validator(Box([0, 0], [1, 1]).grid(30), solution)
    result = Problem(constraints, conf).trainer(state, [validator]).fit()
    assert result.metrics["validation/l2_relative_error"] < bound


def test_bad_weak_forms_are_refused():
    def make(form=None, edges=((0, 1),), functions=2, points=4):
        return WeakConstraint(form or poisson(1), *edges, functions=functions, points=points)

    with pytest.raises(InputError, match="needs VariationalTraining"):
        Problem({"weak": make()}, TrainingConf())
    with pytest.raises(InputError, match="Did you mean 'legendre'"):
        residuals(make(), "legendr")
    with pytest.raises(InputError, match="rising"):
        make(edges=[[0, 1, 1]])
    with pytest.raises(InputError, match="times its test functions"):
        make(edges=[[0, 1]] * 2, functions=100, points=200)
    for result in (lambda x: x, lambda x: (None, None), lambda x: (x[:, 0], x[:, 0])):
        with pytest.raises(InputError, match=r"must return \(flux, source\)"):
            residuals(make(lambda model, x, result=result: result(x), [[0, 1]] * 2))
    with pytest.warns(OnwardWarning, match="more points than functions"):
        make(functions=4)
