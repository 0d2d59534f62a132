from functools import partial

import pytest
import pytorch_optimizer
import ranks
import support
import torch
import toy
from pdes import first_step, flat, gradient_of, trainer
from torch.testing import assert_close

from onward import Callback, Trainer, TrainingConf, TrainState
from onward.errors import InputError, OnwardWarning
from onward.physics import (
    MLP,
    AdamThenGaussNewton,
    AdamThenLBFGS,
    Box,
    CausalWeights,
    Constraint,
    IntegralConstraint,
    Problem,
    ResidualSampling,
    gradient,
)

SQUARE = Box([0, 0], [1, 1])
EVEN = SQUARE.interior()
ADAM = partial(torch.optim.Adam, lr=0.05)


def transport(model, x):
    return gradient(model(x), x).sum(1) - (5 * x[:, 0]).sin()


def worst_points(model, count):
    candidates = EVEN(4 * count).requires_grad_()
    return candidates[transport(model, candidates).abs().topk(count).indices].detach()


def adapting(kind, model, count=12):
    options = {"batch_size": count, "resample_every": 4}
    if kind == "a sampler that looks at the model":
        return {"pde": Constraint(transport, partial(worst_points, model), **options)}
    if kind == "a part of the domain that follows the model":
        part = SQUARE.interior(where=lambda x: model(x)[:, 0].tanh() > 2 * x[:, 0] - 1)
        return {"pde": Constraint(transport, part, **options)}
    options |= {"adapt": ResidualSampling(), "causal": CausalWeights(4)}
    total = IntegralConstraint(None, EVEN, target=1, batch_size=count)
    return {"pde": Constraint(transport, EVEN, **options), "total": total}


@pytest.mark.parametrize(
    ("kind", "optimizer", "workers"),
    [
        ("a sampler that looks at the model", ADAM, 0),
        ("a sampler that looks at the model", ADAM, 1),
        ("a part of the domain that follows the model", ADAM, 0),
        ("built in", partial(AdamThenLBFGS, adam_steps=2, iterations=2), 0),
        ("built in", partial(AdamThenGaussNewton, adam_steps=2), 0),
        ("built in", partial(pytorch_optimizer.SOAP, precondition_frequency=2), 0),
    ],
)
def test_adaptive_training_resumes_exactly_from_any_step(tmp_path, kind, optimizer, workers):
    def run(folder, *callbacks, **more):
        settings = {"max_steps": 7, "save_network_freq": 1, "rec_validation_freq": 3, **more}
        make = partial(adapting, kind)
        return trainer(make, tmp_path / folder, *callbacks, optimizer=optimizer, **settings)

    run("whole").fit()
    for step in (2, 4, 5, 7):
        with pytest.raises(toy.Crash):
            run("broken", toy.At(step, toy.crash), num_workers=workers).fit()
    run("broken", num_workers=workers).fit()
    support.assert_same_run(tmp_path / "broken", tmp_path / "whole")
    assert run("whole").replay(7).matches


def test_a_sampler_that_looks_at_the_model_sees_it_as_the_step_begins():
    seen = []

    def constraints(model):
        def sampler(count):
            seen.append(flat(model.parameters()))
            return EVEN(count)

        return {"pde": Constraint(transport, sampler, batch_size=5, resample_every=2)}

    begun = []
    note = toy.At(2, lambda run: begun.append(flat(run.state.model.parameters())))
    trainer(constraints, None, note, optimizer=ADAM, max_steps=4).fit()
    assert len(seen) == 2 and torch.equal(seen[1], begun[0])


def growing(model, found):
    """Adds the worst point to a list at each draw, and counts its calls before it looks."""

    def sampler(count):
        found["calls"] += 1
        found["points"].append(worst_points(model, 1) * 0.99 ** found["calls"])
        return torch.cat([*found["points"], EVEN(count)])[:count]

    return {"pde": Constraint(transport, sampler, batch_size=9, resample_every=4)}


class Keeper(Callback):
    def __init__(self, found):
        self.found = found

    def on_checkpoint_save(self, run, checkpoint):
        checkpoint.update(self.found)

    def on_checkpoint_load(self, run, checkpoint):
        self.found.update(checkpoint)


def grow(run_dir, steps, *, keep, **settings):
    found = {"calls": 0, "points": []}
    make, callbacks = partial(growing, found=found), [Keeper(found)] if keep else []
    run = trainer(make, run_dir, *callbacks, optimizer=ADAM, max_steps=steps, **settings)
    run.fit()
    return flat(run.state.model.parameters())


@pytest.mark.parametrize("batches", [1, 2])
def test_a_samplers_saved_state_is_moved_by_neither_validation_nor_a_resume(tmp_path, batches):
    run = partial(grow, keep=True, grad_agg_freq=batches)
    run(tmp_path, 6, rec_validation_freq=2)
    assert torch.equal(run(tmp_path, 12), run(None, 12))


def test_a_samplers_unsaved_state_is_named_at_the_resume(tmp_path):
    grow(tmp_path, 6, keep=False)
    with pytest.warns(OnwardWarning, match="'pde' keeps state in .*found"):
        grow(tmp_path, 7, keep=False)


def test_kept_points_give_way_to_a_changed_constraint(tmp_path):
    sizes = []

    def run(count, steps):
        def spy(model, x):
            sizes.append(len(x))
            return transport(model, x)

        pde = Constraint(spy, EVEN, batch_size=count, resample_every=9, adapt=ResidualSampling())
        trainer({"pde": pde}, tmp_path, max_steps=steps).fit()

    run(5, 2)
    sizes.clear()
    with pytest.warns(OnwardWarning, match="data"):
        run(7, 4)
    assert set(sizes) == {7}


@pytest.mark.parametrize(("power", "floor", "share"), [(1, 0, 3 / 4), (2, 0, 7 / 8), (1, 1, 5 / 8)])
def test_points_follow_the_residual_to_the_power_plus_the_floor(power, floor, share):
    """The residual is x, so the density of x is xᵖ(p + 1) + floor, normalised."""
    seen = []

    def residual(model, x, normals):
        seen.append((x.detach(), normals))
        return x[:, 0] + 0 * model(x)[:, 0]

    rule = ResidualSampling(pool=50, power=power, floor=floor)
    top = SQUARE.boundary(normals=True, where=lambda x: x[:, 1] % 1 == 0)
    first_step({"a": Constraint(residual, top, batch_size=4000, adapt=rule)})
    (chosen, normals), (held_out, _) = seen[-2:]
    assert (chosen[:, 0] > 0.5).double().mean() == pytest.approx(share, abs=0.025)
    assert len(chosen.unique(dim=0)) == 4000 and torch.equal(normals[:, 1], 2 * chosen[:, 1] - 1)
    assert (held_out[:, 0] > 0.5).double().mean() == pytest.approx(0.5, abs=0.025)


@pytest.mark.parametrize("batches", [1, 3])
def test_causal_weights_are_those_of_the_formula(batches):
    x = SQUARE.grid(5, 4)
    pde = Constraint(transport, x, causal=CausalWeights(slabs=4, tolerance=2), weight=10)
    model, found, metrics = first_step({"pde": pde}, grad_agg_freq=batches)
    by_time = transport(model, x.clone().requires_grad_()).square().view(5, 4).mean(0)
    weights = (-2 * (by_time.cumsum(0) - by_time)).exp().detach()
    assert_close(found, gradient_of(10 * (weights * by_time).mean(), model))
    assert metrics["causal/pde"] == pytest.approx(weights[-1].item())
    assert metrics["train/loss_pde"] == pytest.approx(by_time.mean().item())
    assert metrics["validation/loss"] == pytest.approx(10 * by_time.mean().item())


def by_hand_causal(model, x):
    r = transport(model, x)
    earlier = x[None, :, 1] < x[:, None, 1]
    return r * (-(earlier * r.detach() ** 2).mean(1)).exp()


COUPLED = {
    "a mean": lambda model, x: model(x) - model(x).mean(),
    "detached weights": by_hand_causal,
    "a reshape": lambda model, x: model(x).view(6, 8).cumsum(1).flatten(),
    "a far part": lambda model, x: model(x)[:, 0] - (model(x)[:, 0] * (x[:, 0] > 0.4)).mean(),
    "a large source": lambda model, x: model(x) - model(x).mean() - 1e9 * x[:, :1],
    "the place": lambda model, x: model(x)[:, 0] * torch.arange(len(x)),
    "a dict": lambda model, x: {"u": model(x), "scaled": model(x) / model(x).abs().max()},
    "noise": lambda model, x: model(x) - model(x).mean() + 1e-9 * torch.randn(len(x), 1),
    "much noise": lambda model, x: {"u": model(x).cumsum(0), "noise": torch.randn(len(x))},
}


def coupled(name, batches):
    x = SQUARE.grid(6, 8)
    constraints = {"a": Constraint(COUPLED[name], x), "b": Constraint(None, x[:2], target=1)}
    _, found, metrics = first_step(constraints, grad_agg_freq=batches)
    steady = {k: v for k, v in metrics.items() if "loss_" in k and "noise" not in k}
    return found, steady


@pytest.mark.parametrize("name", COUPLED)
def test_a_residual_that_couples_its_points_is_not_cut_by_accumulation(name):
    assert_close(coupled(name, 5), coupled(name, 1))


@pytest.mark.parametrize("name", ["a mean", "a reshape"])
def test_a_coupled_residual_is_not_cut_to_adapt_either(name):
    def gradient_with(batches):
        rules = {"adapt": ResidualSampling(), "causal": CausalWeights(4)}
        pde = Constraint(COUPLED[name], EVEN, batch_size=48 // batches, **rules)
        return first_step({"pde": pde}, grad_agg_freq=batches)[1]

    assert_close(gradient_with(3), gradient_with(1))


def test_noise_alone_does_not_keep_a_step_from_being_cut():
    sizes = []

    def noisy(model, x):
        sizes.append(len(x))
        return model(x) + torch.randn(len(x), 1)

    first_step({"a": Constraint(noisy, EVEN, batch_size=20)}, grad_agg_freq=4)
    assert max(sizes) == 20


def test_ranks_and_accumulation_train_like_one_batch():
    def train(batches):
        found = [coupled("detached weights", batches)]
        for kind in ("built in", "a sampler that looks at the model"):
            make = partial(adapting, kind, count=12 // batches)
            run = trainer(make, optimizer=AdamThenGaussNewton, max_steps=5, grad_agg_freq=batches)
            run.fit()
            found.append(flat(run.state.model.parameters()))
        return found

    expected = train(1)
    for found in [train(3), *ranks.results(2, lambda rank: train(1))]:
        assert_close(found, expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Constraint(None, [0.0], adapt=ResidualSampling()), "needs a sampler"),
        (lambda: Constraint(None, EVEN, batch_size=1, adapt=True), "must be a ResidualSampling"),
        (lambda: Constraint(None, [0.0], causal=CausalWeights), "must be a CausalWeights"),
        (lambda: ResidualSampling(pool=1), "pool"),
        (lambda: CausalWeights(tolerance=-1), "tolerance"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_a_callbacks_noise_and_its_change_to_a_sampler_do_not_depend_on_the_draws():
    def watch(**settings):
        curriculum, noise, seen = {"end": 0.0}, [], []

        class Curriculum(Callback):
            def on_batch_start(self, run):
                curriculum["end"] = run.step + 1.0

        class Noise(Callback):
            def on_batch_start(self, run):
                noise.append(torch.rand(()).item())

        def spy(model, x):
            seen.append(x[0, 0].item())
            return model(x)

        def sampler(count):
            return torch.full((count, 2), curriculum["end"]) + 0 * EVEN(count)

        conf = TrainingConf(max_steps=4, device="cpu")
        model = MLP(2, 1, 3, 1)
        state = TrainState(model, ADAM(model.parameters()))
        problem = Problem({"a": Constraint(spy, sampler, batch_size=2, **settings)}, conf)
        job = problem.job(state, [Curriculum()])
        Trainer(state, job.loss_fn, job.data, conf, callbacks=[*job.callbacks, Noise()]).fit()
        return noise, seen

    noise, seen = watch()
    assert seen[1:] == [2, 3, 4]  # The first step's points were drawn with the Problem.
    assert watch(resample_every=None)[0] == noise
