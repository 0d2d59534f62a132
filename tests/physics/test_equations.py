import math
import re

import numpy as np
import pytest
import support
import torch
from pdes import first_step, gradient_of, trainer
from torch.testing import assert_close

from onward.errors import InputError
from onward.physics import (
    AdamThenLBFGS,
    Box,
    Constraint,
    Disk,
    IntegralConstraint,
    PeriodicConstraint,
    Validator,
    WeakConstraint,
    gradient,
)

SQUARE = Box([0, 0], [1, 1])
X = SQUARE.grid(3)
CUTS = [{}, {"batch_size": 3, "grad_agg_freq": 5}]  # 15 slots, for 9 points


def system(model, x):
    u, v = model(x).unbind(1)
    return {"mass": gradient(u, x)[:, 0] + v, "both": model(x), "v": v}


@pytest.mark.parametrize("cut", CUTS)
def test_each_named_equation_has_its_own_weight_target_and_figure(cut):
    targets = {"both": [1.0, -2.0], "v": X.sum(1)}
    flow = Constraint(system, X, weight={"mass": 3, "v": 0.5}, target=targets)
    model, found, metrics = first_step({"flow": flow}, sizes=(2, 2), **cut)

    slopes = torch.func.vmap(torch.func.jacrev(model))(X)[:, 0, 0]
    terms = {
        "mass": (slopes + model(X)[:, 1]).square().mean(),
        "both": (model(X) - X.new([1, -2])).square().mean(),
        "v": (model(X)[:, 1] - X.sum(1)).square().mean(),
    }
    assert_close(found, gradient_of(3 * terms["mass"] + terms["both"] + terms["v"] / 2, model))
    for name, term in terms.items():
        for stage in ("train", "validation"):
            assert metrics[f"{stage}/loss_flow.{name}"] == pytest.approx(term.item(), rel=1e-12)
    assert "train/loss_flow" not in metrics


def test_a_weighting_rule_sees_each_equation_and_a_resume_keeps_its_weight(tmp_path):
    def run(folder, steps):
        flow = Constraint(system, SQUARE.interior(), batch_size=6)
        ntk = {"use_ntk": True, "run_freq": 2}
        return trainer({"flow": flow}, tmp_path / folder, sizes=(2, 2), max_steps=steps, ntk=ntk)

    run("whole", 5).fit()
    run("parts", 3).fit()
    run("parts", 5).fit()
    log = support.read_log(tmp_path / "whole")
    weights = [[line[f"weights/flow.{name}"] for name in ("mass", "both", "v")] for line in log]
    assert weights[0] == [1, 1, 1] and sum(1 / w for w in weights[1]) == pytest.approx(1)
    assert support.read_log(tmp_path / "parts")[-1] == log[-1]


@pytest.mark.parametrize(
    ("points", "target"),
    [(X, [1, 2]), (X, np.array([[1, 2]])), (X[:2], [[1, 2]]), (lambda count: X, (1, 2))],
)
def test_a_target_may_be_a_constant_vector(points, target):
    x = X if callable(points) else points
    wall = Constraint(None, points, target=target, batch_size=len(x))
    model, _, metrics = first_step({"wall": wall}, sizes=(2, 2))
    assert metrics["train/loss"] == pytest.approx((model(x) - x.new([1, 2])).square().mean().item())


def test_a_function_may_give_the_targets_of_several_equations():
    flow = Constraint(system, X, target=lambda x: {"v": x[:, 0]})
    model, _, metrics = first_step({"flow": flow}, sizes=(2, 2))
    expected = (model(X)[:, 1] - X[:, 0]).square().mean()
    assert metrics["train/loss_flow.v"] == pytest.approx(expected.item())


def test_a_periodic_constraint_compares_values_and_slopes_across_the_shift():
    def ends(model, x):
        return {"u": model(x), "slope": gradient(model(x), x)[:, 0]}

    left = X[X[:, 0] == 0]
    model, found, _ = first_step({"ends": PeriodicConstraint(ends, left, shift=[1, 0])})
    right, slopes = left + left.new([1, 0]), torch.func.vmap(torch.func.jacrev(model))
    jumps = model(right) - model(left), (slopes(right) - slopes(left))[:, 0, 0]
    assert_close(found, gradient_of(sum(jump.square().mean() for jump in jumps), model))


@pytest.mark.parametrize("cut", CUTS)
def test_an_integral_is_taken_over_the_whole_step(cut):
    mass = IntegralConstraint(None, X, target=[2, 3], measure=4, weight=5)
    model, found, metrics = first_step({"mass": mass}, sizes=(2, 2), **cut)
    term = (4 * model(X).mean(0) - X.new([2, 3])).square().mean()
    assert_close(found, gradient_of(5 * term, model))
    assert metrics["train/loss_mass"] == pytest.approx(term.item(), rel=1e-12)
    assert metrics["validation/loss_mass"] == pytest.approx(term.item(), rel=1e-12)


def test_the_flux_through_a_circle_is_its_closed_form():
    def outflow(model, x, normals):
        return (x * normals).sum(1) + 0 * model(x)[:, 0]

    rim = Disk((1, 2), 3).boundary("sobol", normals=True)
    _, _, metrics = first_step({"flux": IntegralConstraint(outflow, rim, batch_size=1024)})
    assert metrics["train/loss"] ** 0.5 == pytest.approx(2 * math.pi * 9, rel=1e-3)


def test_a_validator_scores_each_field_and_all_together(tmp_path):
    def predict(model, x):
        return {"u": model(x)[:, 0], "p": model(x)[:, 1], "unscored": x}

    truth = {"p": X[:, 0] + 1, "u": X[:, 1:]}
    scores = Validator(X, truth, predict, formats=["npz"])
    run = trainer({"a": Constraint(None, X)}, tmp_path, scores, sizes=(2, 2))
    metrics, both = run.fit().metrics, torch.stack([X[:, 1], X[:, 0] + 1], dim=1)
    errors = run.state.model(X).detach() - both
    for field, columns in {"u/": [0], "p/": [1], "": [0, 1]}.items():
        expected = (errors[:, columns].norm() / both[:, columns].norm()).item()
        assert metrics[f"validation/{field}l2_relative_error"] == pytest.approx(expected)
    written = np.load(tmp_path / "results/validators/default/p/step-000000001.npz")
    assert_close(torch.tensor(written["error"]), errors[:, 1])


def test_the_console_counts_points_and_shows_the_rate_in_use(capsys, tmp_path):
    constraints = {
        "a": Constraint(None, SQUARE.interior(), target=1, batch_size=50),
        "b": Constraint(None, X),
        "c": WeakConstraint(lambda m, x: (None, m(x)), [0, 1, 2], [0, 1], functions=2, points=3),
    }
    settings = {"max_steps": 3, "grad_agg_freq": 2, "print_stats_freq": 1}

    def optimizer(parameters):
        return AdamThenLBFGS(parameters, adam_steps=1, iterations=1, lr=0.007)

    run = trainer(constraints, tmp_path, optimizer=optimizer, test_function="legendre", **settings)
    run.fit()
    printed = capsys.readouterr().out
    assert "127 points a step" in printed and "points/s" in printed and "example" not in printed
    rates = [line["train/lr"] for line in support.read_log(tmp_path)]
    assert rates[0] == 0.007 and 0.007 not in rates[1:] and min(rates) > 0
    assert [*map(float, re.findall(r" lr (\S+)", printed))] == pytest.approx(rates, rel=1e-3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Constraint(system, X, weight={"mas": 2}), "weight names .'mas'.*'mass'"),
        (lambda: Constraint(system, X, target={"w": 2}), "target names .'w'"),
        (lambda: Constraint(None, X, weight={"u": 2}), "one tensor, not a dict"),
        (lambda: Constraint(system, X, target=[1, 2]), "or a dict with those names"),
        (lambda: Constraint(None, X, target=[1, 2, 3]), "constant vector needs that shape"),
        (lambda: Constraint(None, X[:2], target=[1, 2]), r"same rows.*\[\[1, 0\]\]"),
        (lambda: Constraint(lambda m, x: {}, X), "at least one"),
        (lambda: Constraint(lambda m, x: {"../u": m(x)}, X), "file name"),
        (lambda: Constraint(lambda m, x: {"u": m(x).sum()}, X), "For 'u'.*IntegralConstraint"),
        (lambda: PeriodicConstraint(None, X, shift=1), "each of the points' 2 columns"),
        (lambda: PeriodicConstraint(None, X, shift=[0, 0]), "shift is 0"),
        (lambda: IntegralConstraint(None, X), "give measure="),
        (lambda: IntegralConstraint(None, X, measure=1, target=torch.sin), "not a function"),
    ],
)
@pytest.mark.parametrize("cut", CUTS)
def test_slips_are_refused(make, message, cut):
    with pytest.raises(InputError, match=message):
        first_step({"a": make()}, sizes=(2, 2), **cut)


def test_a_validator_whose_fields_are_not_predicted_says_which():
    run = trainer({"a": Constraint(None, X)}, None, Validator(X, {"u": X[:, 0], "v": X[:, 1]}))
    with pytest.raises(InputError, match=r"fields \['u', 'v'\].*dicts with the same names"):
        run.fit()
