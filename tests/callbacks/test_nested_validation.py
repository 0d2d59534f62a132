"""`trainer.validate(other)` from a callback leaves the run as it would be without."""

import pytest
import support
import torch
import torchmetrics
import toy

from onward import Callback
from onward.callbacks import MetricCallback, PerformanceCallback
from onward.metrics import MeanAbsoluteError

OTHER = torch.zeros(3)
HOOKS = [name for name in vars(Callback) if name.startswith("on_") and "checkpoint" not in name]


class Total(Callback):
    def on_validation_start(self, run):
        self.total = 0

    def on_validation_step(self, run, batch, outputs):
        self.total += batch.sum().item()

    def on_validation_end(self, run, metrics):
        metrics["validation/total"] = self.total


def fit(run_dir, monkeypatch, hook=None):
    now, answers = [0.0], []
    monkeypatch.setattr("time.perf_counter", lambda: now[0])

    def loss_fn(model, x):
        now[0] += 1 + len(x)
        return {"loss": model(1) if model.training else x.mean(), "outputs": (x, 0 * x)}

    def asker():
        ask = {hook or "on_fit_start": lambda *_: hook and answers.append(trainer.validate(OTHER))}
        return type("Asker", (Callback,), ask)()

    ours, theirs = MeanAbsoluteError(), torchmetrics.CatMetric()
    callbacks = [
        asker(),
        MetricCallback(ours, "mae"),
        MetricCallback(theirs, "seen", select=lambda outputs: outputs[0], mode="min"),
        PerformanceCallback("train", warmup=0),
        PerformanceCallback("inference", warmup=0),
        Total(),
        asker(),
    ]
    options = {"validation": torch.arange(1.0, 6), "callbacks": callbacks, "run_dir": run_dir}
    settings = {"batch_size": 2, "max_steps": 4, "rec_validation_freq": 2, "summary_freq": 1}
    trainer = toy.dial(
        torch.ones(4), loss_fn, options=options, best_metric="validation/mae", **settings
    )
    result = trainer.fit()
    return (result, support.read_log(run_dir), ours.compute(), theirs.compute().tolist()), answers


@pytest.mark.parametrize("hook", HOOKS)
def test_the_run_is_untouched(tmp_path, monkeypatch, hook):
    expected, _ = fit(tmp_path / "without", monkeypatch)
    found, answers = fit(tmp_path / "with", monkeypatch, hook)
    assert found == expected and expected[0].metrics["validation/best_mae"] == 3
    assert answers and all(answer["validation/mae"] == 0 for answer in answers)
    assert all(answer["performance/inference/total_time_s"] == 5 for answer in answers)
    assert all(("validation/total" in answer) == ("validation" not in hook) for answer in answers)
    assert hook != "on_validation_end" or len(answers) == 4


def test_a_callback_that_asks_after_a_step_gets_its_own_hooks():
    class Asker(Total):
        def on_step_end(self, run):
            run.log(other=trainer.validate(torch.ones(7))["validation/total"])

    trainer = toy.dial(torch.ones(1), max_steps=1, options={"callbacks": [Asker()]})
    assert trainer.fit().metrics["other"] == 7


def test_a_metric_callback_may_ask_too_and_no_score_from_outside_the_run_is_its_best():
    class Asker(MetricCallback):
        def on_validation_end(self, run, metrics):
            metrics["other"] = trainer.validate(OTHER)["validation/loss"]
            super().on_validation_end(run, metrics)

    def loss_fn(model, x):
        return {"loss": model(0) + x.mean(), "outputs": (x, 0 * x)}

    metric = MeanAbsoluteError()
    options = {"callbacks": [Asker(metric, "mae")], "validation": torch.full((2,), 5.0)}
    trainer = toy.dial(torch.ones(1), loss_fn, max_steps=1, options=options)
    assert trainer.validate(torch.ones(2))["validation/mae"] == metric.compute()["value"] == 1
    metrics = trainer.fit().metrics
    assert (metrics["other"], metrics["validation/best_mae"]) == (0, 5)
