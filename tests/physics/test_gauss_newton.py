from functools import partial

import numpy as np
import pytest
import support
import torch
from pdes import flat, trainer
from torch import nn
from torch.testing import assert_close

from onward import Callback, Trainer, TrainingConf, TrainState, setup
from onward.errors import InputError
from onward.physics import (
    MLP,
    AdamThenGaussNewton,
    Box,
    CausalWeights,
    Constraint,
    FourierFeatures,
    IntegralConstraint,
    Interval,
    PeriodicConstraint,
    PirateNet,
    Problem,
    Validator,
    WeakConstraint,
    gradient,
    laplacian,
)

X = Box([0, 0], [1, 1]).grid(4)


class Path(Callback):
    def __init__(self):
        self._positions = []

    def on_batch_start(self, run):
        self._positions.append(flat(run.state.model.parameters()))

    on_fit_end = on_batch_start


def test_each_move_is_the_textbook_one_for_every_kind_of_term(tmp_path):
    def system(model, x):
        return {"heat": laplacian(model(x)[:, 0], x) - model(x)[:, 1] ** 2, "both": model(x)}

    constraints = {
        "pde": Constraint(system, X, weight={"heat": 3}, target={"both": [1, 2]}),
        "late": Constraint(None, X, target=np.cos(X.numpy()), causal=CausalWeights(4)),
        "ends": PeriodicConstraint(None, X[:4], shift=[1, 0], weight=2),
        "mass": IntegralConstraint(None, X, measure=2, target=1),
        "centred": Constraint(lambda m, x: m(x)[:, 0] - m(x).mean(), X),
    }
    path, make = Path(), partial(AdamThenGaussNewton, damping=0.1, memory=0.5)
    run = trainer(constraints, tmp_path, path, optimizer=make, sizes=(2, 2), max_steps=3)
    run.fit()
    model = run.state.model

    def residuals():
        x = X.clone().requires_grad_()
        u, late = model(x), model(x) - x.detach().cos()
        by_time = late.detach().square().view(4, 4, 2).mean((0, 2))
        causal = (by_time - by_time.cumsum(0)).exp().repeat(4)[:, None]
        terms = [
            (3, system(model, x)["heat"]),
            (1, u - x.new([1, 2])),
            (causal, late),
            (2, u[12:] - u[:4]),
            (1, 2 * u.mean(0) - 1),
            (1, u[:, 0] - u.mean()),
        ]
        return torch.cat([(r * (weight / r.numel()) ** 0.5).flatten() for weight, r in terms])

    matrix, parameters = 0, [*model.parameters()]
    for line, here, there in zip(
        support.read_log(tmp_path), path._positions, path._positions[1:], strict=False
    ):
        nn.utils.vector_to_parameters(here, parameters)
        r = residuals()
        rows = (torch.autograd.grad(v, parameters, None, True, materialize_grads=True) for v in r)
        jacobian, r = torch.stack([*map(flat, rows)]), r.detach()
        matrix = jacobian.T @ jacobian + 0.5 * matrix
        move = -torch.linalg.solve(matrix + 0.1 * r @ r * torch.eye(len(here)), jacobian.T @ r)
        assert_close(there - here, line["train/lr"] * move)
    assert line["step"] == 3


@pytest.mark.parametrize(
    "network",
    [partial(MLP, 1, 1, 10, 1), lambda: PirateNet(FourierFeatures(1, 4, 2.0), 1, 4, blocks=1)],
)
def test_a_weak_form_and_an_unknown_coefficient_are_solved_to_many_digits(network):
    conf = {"max_steps": 40, "test_function": "legendre", "use_quadratures": True}
    setup(conf)
    model = network().double()
    model.k = nn.Parameter(torch.tensor(0.5, dtype=torch.float64))

    def form(model, x):  # −k u″ = 2 sin x
        return model.k * gradient(model(x), x), -2 * x.sin()

    constraints = {
        "pde": WeakConstraint(form, [0, 1, 2], functions=6, points=12),
        "data": Constraint(None, Interval(0, 2).grid(5), target=torch.sin),
    }
    state = TrainState(model, AdamThenGaussNewton(model.parameters(), memory=0))
    score = Validator(Interval(0, 2).grid(50), torch.sin)
    metrics = Problem(constraints, conf).trainer(state, [score]).fit().metrics
    assert metrics["validation/l2_relative_error"] < 1e-4
    assert model.k.item() == pytest.approx(2, rel=1e-3)


def test_a_float32_model_with_a_frozen_layer_learns_too():
    setup(conf := TrainingConf(max_steps=30))
    model = MLP(1, 1, 8, 2)
    frozen = model.hidden[0].requires_grad_(False).weight.clone()
    fit = Constraint(None, Interval(0, 2).grid(20), target=torch.sin)
    state = TrainState(model, AdamThenGaussNewton(model.parameters(), memory=0))
    assert Problem({"fit": fit}, conf).trainer(state).fit().metrics["validation/loss"] < 1e-5
    assert torch.equal(model.hidden[0].weight, frozen)


@pytest.mark.parametrize(
    ("function", "points", "message"),
    [
        (lambda m, x: m(x) - torch.tensor(x.detach().numpy()), X, "'a'.*NumPy in the target"),
        (lambda m, x: m(x) * (2 if x.min() < 0 else 1), X, "'a'.*torch.where"),
        (lambda m, x: m(x).cumsum(0), Box([0, 0], [1, 1]).grid(20), "'a'.*400 values"),
    ],
)
def test_functions_that_it_cannot_take_are_named(function, points, message):
    with pytest.raises(InputError, match=message):
        trainer({"a": Constraint(function, points)}, optimizer=AdamThenGaussNewton).fit()


def test_other_jobs_that_it_cannot_train_are_refused():
    model, k = MLP(2, 1, 3, 1), nn.Parameter(torch.ones(()))
    with pytest.raises(InputError, match="attribute of the model"):
        constraints = {"a": Constraint(lambda model, x: k * model(x), X)}
        trainer(constraints, optimizer=lambda own: AdamThenGaussNewton([*own, k])).fit()
    with pytest.raises(InputError, match="needs residuals"):
        state = TrainState(model, AdamThenGaussNewton(model.parameters()))
        Trainer(state, lambda m, x: m(x).sum(), X.float(), TrainingConf(max_steps=1)).fit()
    with pytest.raises(InputError, match="smaller network"):
        AdamThenGaussNewton(nn.Linear(200, 200).parameters())
    with pytest.raises(InputError, match="below 1"):
        AdamThenGaussNewton(model.parameters(), memory=1)
