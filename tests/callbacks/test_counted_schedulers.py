"""Schedulers whose step() requires an argument."""

from functools import partial

import pytest
import support
import torch
import toy

from onward.callbacks import LRSchedulerCallback
from onward.errors import InputError, OnwardWarning


class Halving:
    """It has the interface of timm's schedulers."""

    def __init__(self, optimizer, t_in_epochs=True, base=0.5):
        self.optimizer, self.t_in_epochs, self.base = optimizer, t_in_epochs, base

    @property
    def group(self):
        return self.optimizer.param_groups[0]

    def step(self, epoch, metric=None):
        if self.t_in_epochs:
            self.group["lr"], self.metric = self.base**epoch, metric

    def step_update(self, num_updates, metric=None):
        if not self.t_in_epochs:
            self.group["lr"] = self.base**num_updates

    def state_dict(self):
        return {"base": self.base}

    def load_state_dict(self, state):
        vars(self).update(state)


class ByStep(Halving):
    def step(self, global_step):
        super().step(global_step)


class Plateau(Halving):
    def step(self, score):
        self.group["lr"] = self.base**-score


def rates(run_dir, callback, steps):
    options = {"run_dir": run_dir, "callbacks": [callback]}
    toy.dial(torch.ones(2), batch_size=1, max_steps=steps, summary_freq=1, options=options).fit()
    return [line["train/lr"] for line in support.read_log(run_dir)]


@pytest.mark.filterwarnings("ignore:The run's length changed")
@pytest.mark.parametrize(
    ("make", "options", "halvings"),
    [
        (Halving, {"interval": "epoch"}, [0, 0, 1, 1, 2, 2]),
        (partial(Halving, t_in_epochs=False), {}, range(6)),
        (ByStep, {}, range(6)),
        (Halving, {"metric": "train/loss"}, range(6)),
    ],
)
def test_it_is_told_the_count_also_after_a_resume(tmp_path, make, options, halvings):
    rates(tmp_path, LRSchedulerCallback(make, **options), 3)
    callback = LRSchedulerCallback(make, **options)
    assert rates(tmp_path, callback, 6) == [0.5**count for count in halvings]
    assert isinstance(callback.scheduler, Halving)
    assert "metric" not in options or callback.scheduler.metric == -1.9375


@pytest.mark.parametrize(
    ("kind", "options", "rate"), [(ByStep, {}, 0.25**2), (Plateau, {"metric": "train/loss"}, 0.5)]
)
def test_a_change_to_it_is_applied_at_a_resume(tmp_path, kind, options, rate):
    rates(tmp_path, LRSchedulerCallback(kind, **options), 2)
    with pytest.warns(OnwardWarning, match="base from 0.5 to 0.25"):
        found = rates(tmp_path, LRSchedulerCallback(partial(kind, base=0.25), **options), 3)
    assert found[-1] == rate


@pytest.mark.parametrize(
    ("make", "interval", "message"),
    [
        (Halving, "step", 'takes the epoch.*interval="epoch"'),
        (partial(Halving, t_in_epochs=False), "epoch", 'interval="step"'),
        (Plateau, "step", "takes score.*needs a metric"),
    ],
)
def test_what_it_would_misread_is_refused_before_any_update(tmp_path, make, interval, message):
    with pytest.raises(InputError, match=message):
        rates(tmp_path, LRSchedulerCallback(make, interval), 3)
    assert not support.checkpoint_steps(tmp_path)


def test_a_train_state_points_to_the_callback():
    with pytest.raises(InputError, match="Halving.step takes epoch.*LRSchedulerCallback"):
        toy.job(scheduler=Halving)
