"""What a callback does to the loop itself: raising, and changing the config."""

from functools import partial

import pytest
import support
import torch
import toy
from interruptions import assert_resumes_exactly, interrupt, job, squared_error
from torch import nn

from onward import Callback, StopCriterionConf
from onward.errors import InputError, NonFiniteError


@pytest.mark.parametrize("hook", ["on_step_end", "on_log", "on_validation_end"])
def test_the_line_of_a_step_whose_callback_raises_is_in_the_log(tmp_path, hook):
    def prune(self, run, *values):
        if run.step == 6 and (hook != "on_log" or "validation/loss" in values[0]):
            raise toy.Crash

    job(tmp_path / "straight", dict).fit()
    with pytest.raises(toy.Crash):
        job(tmp_path / "run", dict, type("Pruner", (Callback,), {hook: prune})()).fit()
    expected = support.read_log(tmp_path / "straight")[:6]
    if hook == "on_step_end":
        del expected[-1]["validation/loss"]
    assert support.read_log(tmp_path / "run") == expected
    job(tmp_path / "run", dict).fit()
    support.assert_same_run(tmp_path / "run", tmp_path / "straight")


@pytest.mark.parametrize(
    ("key", "value"), [("grad_agg_freq", 2), ("batch_size", 8), ("max_steps", 99), ("amp", True)]
)
def test_a_key_that_cannot_change_during_a_fit_is_refused(tmp_path, key, value):
    change = toy.At(5, lambda run: setattr(run.conf, key, value))
    with pytest.raises(InputError, match=f"{key} was changed from .* to {value}"):
        job(tmp_path, dict, change).fit()
    assert support.checkpoint_steps(tmp_path) == [4]


def test_the_limit_of_the_norm_may_change():
    def lower(run):
        run.conf.grad_clip_max_norm = 0.25

    trainer = toy.dial([1.0], max_steps=3, options={"callbacks": [toy.At(1, lower)]})
    trainer.fit()
    assert trainer.state.model.weight.item() == pytest.approx(-1.5)


def test_the_consoles_mean_goes_on_through_a_resume(tmp_path, capsys):
    def shown():
        lines = capsys.readouterr().out.splitlines()
        return next(line for line in lines if line.startswith("step 10/12  loss")).split()[:4]

    job(None, dict, print_stats_freq=10).fit()
    expected = shown()
    interrupt(tmp_path, dict, "signal in a step", print_stats_freq=10)
    job(tmp_path, dict, print_stats_freq=10).fit()
    assert shown() == expected


def setting(step, **values):
    return toy.At(step, lambda run: vars(run.conf).update(values))


@pytest.mark.parametrize("kind", [torch.optim.Adam, partial(torch.optim.LBFGS, max_iter=2)])
def test_a_callback_may_turn_to_skipping_bad_steps(tmp_path, kind):
    def build(*callbacks):
        model, calls = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), []

        class Count(Callback):
            def on_batch_start(self, run):
                calls[:] = [run.step]

        def loss_fn(model, x):
            calls.append(None)  # L-BFGS fails after it has moved.
            bad = model.training and calls[0] == 9 and len(calls) == 2 + (kind != torch.optim.Adam)
            return squared_error(model, x * (torch.nan if bad else 1))

        parts = {"model": model, "optimizer": kind(model.parameters(), lr=0.1), "loss_fn": loss_fn}
        return parts | {"callbacks": [Count(), *callbacks]}

    assert_resumes_exactly(tmp_path, partial(build, setting(2, on_nonfinite="skip")))
    job(tmp_path / "always", build, on_nonfinite="skip").fit()
    late, always = (support.read_log(tmp_path / name)[-1] for name in ("straight", "always"))
    assert late == always and late["train/skipped_steps"] == 1
    with pytest.raises(NonFiniteError, match="step 10"):
        job(None, partial(build, setting(2, on_nonfinite="stop")), on_nonfinite="skip").fit()


def test_a_callback_may_change_the_seed_of_the_passes(tmp_path):
    def build(*callbacks):
        def loss_fn(model, x):
            return {"loss": squared_error(model, x), "draw": torch.rand(())}

        return {"loss_fn": loss_fn, "callbacks": callbacks}

    def draws(name):
        return [line["train/draw"] for line in support.read_log(tmp_path / name)]

    assert_resumes_exactly(tmp_path, partial(build, setting(2, seed=5)))
    job(tmp_path / "0", build).fit(), job(tmp_path / "5", build, seed=5).fit()
    assert draws("straight") == draws("0")[:2] + draws("5")[2:]
    assert "seed: 0" in (tmp_path / "crash/config.yaml").read_text()


@pytest.mark.parametrize("values", [{"amp_dtype": "bfloat16"}, {"amp_init_scale": 4.0}])
def test_on_fit_start_may_choose_the_precision(tmp_path, values):
    class Choose(Callback):
        def on_fit_start(self, run):
            vars(run.conf).update(values, amp=True)

    assert_resumes_exactly(tmp_path, partial(dict, callbacks=[Choose()]))
    job(tmp_path / "configured", dict, amp=True, **values).fit()
    assert support.read_log(tmp_path / "straight") == support.read_log(tmp_path / "configured")


@pytest.mark.parametrize(
    ("step", "before", "after", "end"), [(2, 3, 4, 12), (2, 9, 3, 9), (7, 9, 2, 8)]
)
def test_a_callback_may_change_the_epochs_of_a_stream(tmp_path, step, before, after, end):
    def build():
        parts = {"data": toy.StatefulStream(12), "validation": toy.Noisy(4), "model": toy.net()}
        return parts | {
            "loss_fn": toy.regression_loss,
            "callbacks": [setting(step, max_epochs=after)],
        }

    assert_resumes_exactly(tmp_path, build, max_epochs=before)
    assert job(tmp_path / "straight", build, max_epochs=before).fit().step == end


def test_a_callback_may_change_the_stop_criterion(tmp_path):
    def build():
        stop = StopCriterionConf(metric="train/loss", min_delta=99, freq=1)
        return {"stop": stop, "callbacks": [toy.At(2, lambda _: setattr(stop, "patience", 8))]}

    assert_resumes_exactly(tmp_path, build)
    assert job(tmp_path / "straight", build).fit().step == 9
