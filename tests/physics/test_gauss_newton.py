from functools import partial

import numpy as np
import pytest
import support
import torch
import trimesh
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
    Disk,
    FourierFeatures,
    IntegralConstraint,
    Interval,
    Mesh,
    PeriodicConstraint,
    PirateNet,
    Polygon,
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


def test_a_coefficient_outside_the_model_is_found():
    k = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)

    def slope(model, x):
        x.requires_grad_(True)
        return gradient(model(x), x)[:, 0] - k

    constraints = {"pde": Constraint(slope, X), "data": Constraint(None, X, target=3 * X[:, 0])}
    make = lambda own: AdamThenGaussNewton([*own, k], memory=0)  # noqa: E731
    trainer(constraints, optimizer=make, max_steps=20).fit()
    assert k.item() == pytest.approx(3, rel=1e-3)


@pytest.mark.parametrize("count", [300, 301])
def test_an_equation_that_is_0_but_for_rounding_does_not_count_as_coupled(count):
    def flow(model, x):
        psi_x, psi_y = gradient(model(x), x).unbind(1)
        return {"mass": gradient(psi_y, x)[:, 0] - gradient(psi_x, x)[:, 1], "u": psi_y - 1}

    pde = Constraint(flow, Box([0, 0], [1, 1]).interior(), batch_size=count)
    metrics = trainer({"pde": pde}, optimizer=AdamThenGaussNewton).fit().metrics
    assert metrics["validation/loss"] < metrics["train/loss"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Polygon([(0, 0), (2, 0), (1, 0.5), (0, 2)]),
        lambda: Box([0, 0], [1, 1]) | Box([1, 0], [2, 1]),
        lambda: Box([0, 0], [1, 1]) - Disk((0.5, 0.5), 0.2),
        lambda: Mesh(trimesh.creation.box()),
    ],
)
def test_a_signed_distance_may_be_part_of_the_function(make):
    """The same moves as with the distances and their slopes worked out beforehand."""
    shape = make()
    torch.manual_seed(0)
    x = shape.interior()(20).requires_grad_()
    distance = shape.signed_distance(x)

    def live(model, x):
        return gradient(shape.signed_distance(x) * model(x)[:, 0], x)

    def given(model, x, distance, slope):
        return slope * model(x) + distance[:, None] * gradient(model(x), x)

    ends = []
    for function, points in ((live, x), (given, (x, distance, gradient(distance, x)))):
        constraints = {"a": Constraint(function, points, target=1)}
        run = trainer(constraints, optimizer=AdamThenGaussNewton, sizes=(shape.dim, 1), max_steps=2)
        run.fit()
        ends.append(flat(run.state.model.parameters()))
    assert_close(*ends)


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
    with pytest.raises(InputError, match="not in a target"):
        constraints = {"a": Constraint(None, X, target=lambda x: k * x[:, 0])}
        trainer(constraints, optimizer=lambda own: AdamThenGaussNewton([*own, k])).fit()
    with pytest.raises(InputError, match="needs residuals"):
        state = TrainState(model, AdamThenGaussNewton(model.parameters()))
        Trainer(state, lambda m, x: m(x).sum(), X.float(), TrainingConf(max_steps=1)).fit()
    with pytest.raises(InputError, match="smaller network"):
        AdamThenGaussNewton(nn.Linear(200, 200).parameters())
    with pytest.raises(InputError, match="below 1"):
        AdamThenGaussNewton(model.parameters(), memory=1)
