import math

import pytest
import support
import torch
import toy

from onward import Callback, StopCriterionConf
from onward.errors import InputError, OnwardWarning


class Scores(Callback):
    """Logs the next score after every `every` steps."""

    def __init__(self, scores, every):
        self.scores, self.every = scores, every

    def on_step_end(self, run):
        if run.step % self.every == 0:
            run.log(score=self.scores[run.step // self.every - 1])


def fit(scores, every=1, run_dir=None, others=(), conf=None, **stop):
    options = {
        "callbacks": [Scores(scores, every), *others],
        "stop": StopCriterionConf(**{"metric": "score", "freq": 1} | stop),
        "run_dir": run_dir,
        "validation": torch.ones(1),
    }
    return toy.dial(
        torch.ones(1), max_steps=len(scores) * every, options=options, **conf or {}
    ).fit()


def test_nan_is_never_the_best():
    result = fit([math.nan, 0.5, math.nan, 0.4, -math.inf])
    assert (result.best, result.best_step, result.reason) == (0.4, 4, "max_steps")


def test_small_gains_add_up():
    result = fit([0.6 * n for n in range(30)], mode="max", min_delta=1, patience=3)
    assert (result.step, result.reason) == (30, "max_steps")


def test_patience_is_counted_in_steps_from_the_best():
    result = fit([5, 4, 4, 4, 4, 1], every=10, freq=10, patience=25)
    assert (result.step, result.best, result.reason) == (50, 4, "stop_criterion")
    assert result.metrics["validation/loss"] == -50, "the last step is validated"


def test_without_a_best_patience_counts_from_the_start():
    result = fit([math.nan] * 9, patience=4)
    assert (result.step, result.best) == (4, None)


def test_a_check_without_a_new_value_stops_nothing():
    with pytest.warns(OnwardWarning, match="hasn't been logged"):
        assert fit([3, 2, 1], every=10, patience=5).step == 30


def test_an_unknown_metric_warns_or_fails():
    with pytest.warns(OnwardWarning, match="'scores'.*Did you mean 'score'"):
        assert fit([1] * 5, metric="scores", patience=1).step == 5
    with pytest.raises(InputError, match="'scores'"):
        fit([1] * 5, metric="scores", strict=True)


def test_a_metric_whose_turn_is_yet_to_come_is_not_unknown():
    assert fit([1] * 5, metric="validation/loss", strict=True).best == -5


def test_a_stopped_run_stays_stopped_until_the_criterion_changes(tmp_path):
    first = fit([1] * 9, run_dir=tmp_path, patience=2)
    log = support.read_log(tmp_path)
    assert first.step == 3 and fit([1] * 20, run_dir=tmp_path, patience=2) == first
    assert support.read_log(tmp_path) == log
    assert fit([1] * 9, run_dir=tmp_path, patience=5).step == 6


def test_a_callback_stops_the_run_for_good(tmp_path):
    result = fit([1] * 9, run_dir=tmp_path, others=[toy.At(4, lambda run: run.stop())])
    assert (result.step, result.reason, support.checkpoint_steps(tmp_path)[-1]) == (
        4,
        "callback",
        4,
    )
    assert fit([1] * 9, run_dir=tmp_path) == result


def test_the_best_checkpoint_is_kept_beside_the_newest_also_across_a_resume(tmp_path):
    scores = [0.1, 0.2, 0.9, 0.3, 0.5, 0.5, 0.5, 0.5]
    conf = {
        "best_metric": "score",
        "best_mode": "max",
        "save_network_freq": 2,
        "keep_checkpoints": 2,
    }
    fit(scores[:4], run_dir=tmp_path, metric=None, conf=conf)
    result = fit(scores, run_dir=tmp_path, metric=None, conf=conf)
    assert (result.best, result.best_step) == (0.9, 3)
    assert support.checkpoint_steps(tmp_path) == [3, 6, 8]
