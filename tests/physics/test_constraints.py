import math

import pytest
import ranks
import torch
from torch import nn
from torch.testing import assert_close

from onward import TrainingConf, TrainState, VariationalTraining, setup
from onward.errors import InputError
from onward.physics import (
    AdamThenLBFGS,
    Box,
    Constraint,
    Interval,
    Monitor,
    Problem,
    Validator,
    WeakConstraint,
    gradient,
    laplacian,
)

LINE, SQUARE = Interval(0, 1), Box([0, 0], [1, 1])


def network(inputs=1, width=8):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, 1)).double()


def fit(constraints, model=None, lr=0.0, run_dir=None, **settings):
    conf = TrainingConf(**{"max_steps": 1, **settings})
    setup(conf)
    model = model or network()
    state = TrainState(model, torch.optim.SGD(model.parameters(), lr=lr))
    return Problem(constraints, conf, formats=()).trainer(state, run_dir=run_dir).fit()


def flux(model, x, normals):
    return (gradient(model(x), x) * normals).sum(1)


def mixed_problem(batches, **settings):
    """Every kind of term, in sizes that divide by neither the slots nor the ranks."""
    conf = VariationalTraining(
        max_steps=5,
        batch_size=7,
        grad_agg_freq=batches,
        summary_freq=5,
        test_function="legendre",
        ntk={"use_ntk": True, "run_freq": 2},
        **settings,
    )
    setup(conf)
    model, sensors = network(2), torch.rand(50, 2)
    constraints = {
        "pde": Constraint(
            lambda model, x: laplacian(model(x), x), SQUARE.interior(), batch_size=90 // batches
        ),
        "wall": Constraint(flux, SQUARE.boundary(normals=True), target=1, batch_size=6 // batches),
        "data": Constraint(None, sensors, target=sensors.sum(1), batch_size=18 // batches),
        "pin": Constraint(None, [[0.5, 0.5]], target=2.0, weight=3),
        "weak": WeakConstraint(
            lambda model, x: (gradient(model(x), x), x[:, 0]),
            [0, 0.3, 1],
            [0, 1],
            functions=2,
            points=4,
        ),
    }
    optimizer = AdamThenLBFGS(model.parameters(), adam_steps=3, iterations=2, lr=0.01)
    recorders = [
        Validator(SQUARE.grid(5), lambda x: x.sum(1)),
        Monitor(lambda model: {"bias": model[2].bias}),
    ]
    metrics = (
        Problem(constraints, conf).trainer(TrainState(model, optimizer), recorders).fit().metrics
    )
    weights = torch.cat([weight.flatten() for weight in model.parameters()]).tolist()
    return weights, {key: value for key, value in metrics.items() if "performance" not in key}


def test_the_loss_and_its_gradient_are_those_of_the_formula():
    x, model = torch.linspace(0, 1, 11).double()[:, None], network()
    slope = Constraint(lambda model, x: gradient(model(x), x), x, target=torch.cos, weight=2)
    data = Constraint(None, x[:3].numpy(), target=[1.0, 2.0, 3.0], weight=0.5)
    slopes = torch.func.vmap(torch.func.jacrev(model))(x)[:, 0]
    terms = (slopes - x.cos()).square().mean(), (model(x[:3]) - x[:3].new([[1], [2], [3]])).square()
    loss = 2 * terms[0] + 0.5 * terms[1].mean()
    steps = zip(model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True)
    expected = [weight - step for weight, step in steps]

    metrics = fit({"slope": slope, "data": data}, model, 1.0, batch_size=5, grad_agg_freq=4).metrics
    assert_close(list(model.parameters()), expected, rtol=1e-12, atol=1e-12)
    assert metrics["train/loss"] == pytest.approx(loss.item(), rel=1e-12)
    assert metrics["train/loss_slope"] == pytest.approx(terms[0].item(), rel=1e-12)
    assert metrics["train/loss_data"] == pytest.approx(terms[1].mean().item(), rel=1e-12)


def test_accumulation_trains_like_one_large_batch():
    assert_close(mixed_problem(6), mixed_problem(1), rtol=1e-8, atol=1e-10)


def test_three_ranks_train_like_one():
    # Batches that are split over the ranks, and then whole ones.
    found = ranks.results(3, lambda rank: [mixed_problem(1), mixed_problem(3)])
    assert len(found) == 3 and found[0] == found[1] == found[2]
    for result in found[0]:
        assert_close(result, mixed_problem(1), rtol=1e-8, atol=1e-10)


def test_data_workers_change_nothing():
    assert mixed_problem(2, num_workers=1) == mixed_problem(2)


def points_of_each_step(points, steps, settings=(), **options):
    seen = []

    def spy(model, x):
        seen.append(x[:, 0].tolist())
        return model(x)

    fit({"spy": Constraint(spy, points, **options)}, max_steps=steps, **dict(settings))
    return seen[:steps], seen[steps:]


def test_points_are_drawn_anew_at_their_cadence_and_validation_has_its_own():
    def editions(**options):
        steps, validation = points_of_each_step(LINE.interior(), 5, batch_size=3, **options)
        assert len(validation) == 1 and validation[0] not in steps
        return [steps.index(points) for points in steps]

    assert editions() == [0, 1, 2, 3, 4]
    assert editions(resample_every=2) == [0, 0, 2, 2, 4]
    assert editions(resample_every=None) == [0] * 5
    by_seed = [
        points_of_each_step(LINE.interior(), 1, {"seed": n}, batch_size=3) for n in (0, 1, 0)
    ]
    assert by_seed[0] == by_seed[2] != by_seed[1]


def test_batches_of_fixed_points_use_them_all_equally():
    steps, _ = points_of_each_step(torch.arange(10.0), 5, batch_size=4)
    chain = [point for points in steps for point in points]
    assert sorted(chain[:10]) == sorted(chain[10:]) == list(range(10))
    assert chain[:10] != chain[10:]
    data = Constraint(None, torch.arange(10.0), batch_size=4)
    assert fit({"data": data}, max_epochs=2).step == 6


def test_an_unknown_coefficient_is_found_from_noisy_measurements():
    conf = TrainingConf(max_steps=65)
    setup(conf)
    model, rod = network(2, 16), LINE.during(0, 1)
    model.diffusivity = nn.Parameter(torch.tensor(0.02, dtype=torch.float64))

    def heat(model, x):
        u = model(x)
        return gradient(u, x)[:, 1] - model.diffusivity * laplacian(u, x, dims=[0])

    sensors = rod.interior()(100)
    readings = (math.pi * sensors[:, 0]).sin() * (-0.1 * math.pi**2 * sensors[:, 1]).exp()
    constraints = {
        "pde": Constraint(heat, rod.interior("sobol"), batch_size=128, resample_every=None),
        "sensors": Constraint(None, sensors, target=readings + 0.002 * torch.randn(100)),
    }
    state = TrainState(model, AdamThenLBFGS(model.parameters(), adam_steps=50, lr=0.02))
    watch = Monitor(lambda model: {"diffusivity": model.diffusivity})
    result = Problem(constraints, conf).trainer(state, [watch]).fit()
    assert result.metrics["monitor/diffusivity"] == pytest.approx(0.1, rel=0.02)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Constraint(None, LINE.interior()), "needs a batch_size"),
        (lambda: Constraint(LINE.grid(3), None), "first argument"),
        (lambda: Constraint(None, []), "at least one"),
        (lambda: Constraint(None, [0, 1], target=[1, math.nan]), "NaN"),
        (lambda: Constraint(None, [0, 1], target=[1, 2, 3]), "a row for each"),
        (lambda: Constraint(None, [0, 1], weight=-1), "at least 0"),
        (lambda: Constraint(None, LINE.interior(), target=[1, 2], batch_size=2), "function of x"),
        (lambda: Constraint(None, lambda n: torch.rand(3), batch_size=2), "'a'.*asked for 2"),
        (lambda: Constraint(None, [0, 1], target=lambda x: x.repeat(1, 2)), "'a'.*same rows"),
        (lambda: Constraint(lambda model, x: model(x).mean(), [0, 1]), "'a'.*square or average"),
        (lambda: Constraint(lambda model, x: model(x) - x[:, 0], LINE.grid(20)), r"\[20, 20\]"),
        (lambda: "pde", "takes a dict"),
    ],
)
def test_bad_constraints_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        fit({"a": make()})


def test_a_name_cannot_lead_out_of_the_run_folder():
    with pytest.raises(InputError, match="file name"):
        fit({"../a": Constraint(None, [0.0])})


def test_what_would_spoil_derivatives_is_refused_with_the_reason():
    constraints = {"a": Constraint(None, [0.0])}
    with pytest.raises(InputError, match="rounding noise"):
        fit(constraints, amp=True, amp_dtype="bfloat16")
    with pytest.raises(InputError, match="rounding noise"):
        fit(constraints, network().bfloat16())
    compiled = network()
    compiled.compile(backend="aot_eager")
    with pytest.raises(InputError, match="uncompiled"):
        fit(constraints, compiled)
