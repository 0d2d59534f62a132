"""What a callback does to the loop itself: raising, and changing the config."""

import pytest
import support
import toy
from interruptions import interrupt, job

from onward import Callback
from onward.errors import InputError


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
