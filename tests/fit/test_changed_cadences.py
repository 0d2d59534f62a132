"""A cadence that a callback shortens applies at once, whatever else is due."""

import signal

import pytest
import toy
from support import assert_same_run, checkpoint_steps, read_log

RARELY = {"summary_freq": 100, "rec_validation_freq": 100, "save_network_freq": 100}


def job(run_dir, key, value, *callbacks):
    """Nothing is due, and no epoch ends, between the change and the last step."""
    change = toy.At(3, lambda run: setattr(run.conf, key, value))
    options = RARELY | {"max_steps": 9, "keep_checkpoints": 9}
    return toy.job(run_dir, data=toy.Noisy(100), callbacks=[change, *callbacks], **options)


@pytest.mark.parametrize(
    ("key", "logged"), [("summary_freq", "train/loss"), ("rec_validation_freq", "validation/loss")]
)
def test_figures_follow_the_new_cadence(tmp_path, key, logged):
    job(tmp_path, key, 2).fit()
    assert [line["step"] for line in read_log(tmp_path) if logged in line] == [4, 6, 8, 9]


@pytest.mark.parametrize("key", ["save_network_freq", "keep_every"])
def test_saves_follow_the_new_cadence(tmp_path, key):
    job(tmp_path, key, 3).fit()
    assert checkpoint_steps(tmp_path) == [3, 6, 9]


def test_a_restart_makes_no_difference(tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    job(whole, "rec_validation_freq", 2).fit()
    interrupt = toy.At(5, lambda run: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        job(broken, "rec_validation_freq", 2, interrupt).fit()
    job(broken, "rec_validation_freq", 2).fit()
    assert_same_run(broken, whole)
