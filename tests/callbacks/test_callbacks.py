import math

import pytest
import support
import torch
import torchmetrics
import toy
from torch.optim import lr_scheduler

from onward import Callback, Data, Trainer, TrainingConf, TrainState, WeightAverage
from onward.callbacks import (
    CosineSchedule,
    LRSchedulerCallback,
    MetricCallback,
    PerformanceCallback,
)
from onward.errors import InputError, OnwardWarning
from onward.metrics import MeanAbsoluteError


class Listener(Callback):
    def __init__(self):
        self.heard = []


for _hook in (name for name in vars(Callback) if name.startswith("on_") and name != "on_log"):
    setattr(
        Listener, _hook, lambda self, run, *_, h=_hook: self.heard.append(f"{h[3:]} {run.step}")
    )


def test_the_order_of_hooks(tmp_path):
    def heard(steps):
        listener = Listener()
        options = {"run_dir": tmp_path, "validation": torch.ones(1), "callbacks": [listener]}
        toy.dial(torch.ones(2), batch_size=1, max_steps=steps, options=options).fit()
        return ", ".join(listener.heard)

    closing = (
        "validation_start N, validation_step N, validation_end N, checkpoint_save N, fit_end N"
    )
    assert heard(2) == (
        "fit_start 0, batch_start 0, before_update 0, step_end 1, "
        "batch_start 1, before_update 1, step_end 2, epoch_end 2, " + closing.replace("N", "2")
    )
    assert heard(3) == (
        "fit_start 2, checkpoint_load 2, batch_start 2, before_update 2, step_end 3, "
        + closing.replace("N", "3")
    )


def test_what_the_run_shows():
    seen = []

    class Looker(Callback):
        def on_batch_start(self, run):
            seen.append((run.step, run.epoch, run.examples, run.steps_per_epoch, run.max_steps))

    toy.dial(torch.ones(5), batch_size=3, max_epochs=2, options={"callbacks": [Looker()]}).fit()
    assert seen == [(0, 0, 3, 2, 4), (1, 0, 2, 2, 4), (2, 1, 3, 2, 4), (3, 1, 2, 2, 4)]


def test_all_that_is_logged_for_a_step_shares_one_line(tmp_path):
    class Chatty(Callback):
        def on_step_end(self, run):
            run.log({"a": 1}), run.log("b", torch.tensor(2.0)), run.log(c=math.nan)

        def on_fit_end(self, run):
            run.log(lines_so_far=len(support.read_log(run.run_dir)))

    toy.dial(
        torch.ones(1), max_steps=2, options={"run_dir": tmp_path, "callbacks": [Chatty()]}
    ).fit()
    first, last = support.read_log(tmp_path)
    assert first == {"step": 1, "a": 1, "b": 2, "c": None}
    assert (last["step"], last["lines_so_far"], last["train/loss"]) == (2, 2, -0.5)


def rates(tmp_path, schedule, steps, **options):
    """The rate of each update, and then the rate that is left."""
    options = {"run_dir": tmp_path, "callbacks": [schedule, *options.pop("others", ())]}
    trainer = toy.dial(
        torch.ones(3), batch_size=1, max_steps=steps, summary_freq=1, options=options
    )
    trainer.fit()
    logged = [line["train/lr"] for line in support.read_log(tmp_path)]
    assert trainer.state.model.weight.item() == pytest.approx(-sum(logged))
    return [*logged, trainer.state.optimizer.param_groups[0]["lr"]]


@pytest.mark.parametrize(("min_lr", "end"), [(0, 0), (None, 0.1), (0.5, 0.5)])
def test_the_cosine_ends_at_its_minimum(tmp_path, min_lr, end):
    expected = [end + (1 - end) * (1 + math.cos(math.pi * step / 8)) / 2 for step in range(9)]
    assert rates(tmp_path, CosineSchedule(min_lr), 8) == pytest.approx(expected)


@pytest.mark.parametrize("growth", [1, 2])
def test_warm_up_and_restarts_follow_torch(tmp_path, growth):
    optimizer = torch.optim.SGD(toy.Dial().parameters(), lr=1)
    reference = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3, growth, eta_min=0.2)
    expected = [0.25, 0.5, 0.75, 1]
    for _ in range(13):
        expected += reference.get_last_lr()
        optimizer.step(), reference.step()
    schedule = CosineSchedule(0.2, warmup_steps=4, period=3, period_mult=growth)
    assert rates(tmp_path, schedule, 16) == pytest.approx(expected)


def test_a_scheduler_for_epochs_that_is_made_from_the_run(tmp_path):
    def make(optimizer, run):
        return lr_scheduler.ExponentialLR(optimizer, 1 / run.steps_per_epoch)

    expected = [1, 1, 1, 1 / 3, 1 / 3, 1 / 3, 1 / 9]
    assert rates(tmp_path, LRSchedulerCallback(make, "epoch"), 6) == pytest.approx(expected)


def test_a_plateau_scheduler_follows_what_a_callback_logs(tmp_path):
    class Scores(Callback):
        def on_step_end(self, run):
            run.log(score=[3, 2, 2, 1, 1][run.step - 1])

    def plateau(optimizer):
        return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)

    found = rates(tmp_path, LRSchedulerCallback(plateau, metric="score"), 5, others=[Scores()])
    assert found == [1, 1, 1, 0.5, 0.5, 0.25]
    with pytest.warns(OnwardWarning, match="'scor' was never logged.*'score'"):
        rates(tmp_path / "typo", LRSchedulerCallback(plateau, metric="scor"), 5, others=[Scores()])
    with pytest.raises(InputError, match="needs a metric"):
        rates(tmp_path / "none", LRSchedulerCallback(plateau), 5)


def test_a_metric_counts_each_example_and_reports_its_best():
    def loss_fn(model, x):
        return {"loss": model(1), "outputs": {"pair": (x * (2 + model.weight), 0 * x)}}

    errors = torch.tensor([0.0, 0, 0, 0, 5])
    mae = MetricCallback(MeanAbsoluteError(), "mae", select=lambda o: o["pair"], scale=10)
    options = {"validation": errors, "callbacks": [mae]}
    trainer = toy.dial(
        errors[:1], loss_fn, batch_size=4, max_steps=5, rec_results_freq=1, options=options
    )
    assert trainer.validate()["validation/mae"] == 20
    metrics = trainer.fit().metrics
    assert (metrics["validation/mae"], metrics["validation/best_mae"]) == (30, 0)


def test_torchmetrics_with_one_value_and_with_many():
    def loss_fn(model, pair):
        return {"loss": model(0), "outputs": (pair[:, 0], pair[:, 1])}

    pairs = torch.tensor([[0, 0], [1, 1], [1, 0], [1, 1], [0, 1]])
    recall = torchmetrics.Recall("multiclass", num_classes=2, average=None)
    both = torchmetrics.MetricCollection({"accuracy": torchmetrics.Accuracy("binary")})
    callbacks = [MetricCallback(recall, "recall", prefix="test"), MetricCallback(both, "all")]
    metrics = toy.dial(pairs, loss_fn, batch_size=2, options={"callbacks": callbacks}).validate(
        pairs
    )
    found = [metrics[key] for key in ("test/recall_0", "test/recall_1", "validation/all_accuracy")]
    assert found == pytest.approx([1 / 2, 2 / 3, 3 / 5])


@pytest.fixture
def timed(monkeypatch):
    """A loss that takes as many seconds as its batch's first value says, on a made-up clock."""
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])

    def loss_fn(model, seconds):
        now[0] += seconds[0].item()
        return {"loss": model(0), "weight": 100}

    return loss_fn


def performance(mode, metrics):
    prefix = f"performance/{mode}/"
    return {key.removeprefix(prefix): value for key, value in metrics.items() if prefix in key}


@pytest.mark.parametrize("mode", ["train", "inference"])
def test_throughput_is_examples_over_time(timed, mode):
    data = Data(torch.tensor([9, 0.01, 0.09]).double().repeat_interleave(100), shuffle=False)
    options = {"callbacks": [PerformanceCallback(mode, warmup=1)], "validation": data}
    metrics = toy.dial(data, timed, batch_size=100, max_epochs=1, options=options).fit().metrics
    assert performance(mode, metrics) == pytest.approx(
        {"examples_per_s": 2000, "total_time_s": 0.1, "latency_mean_ms": 50, "latency_p50_ms": 10}
        | {f"latency_p{percent}_ms": 90 for percent in (90, 95, 99)}
    )


def test_percentiles_are_within_a_percent(timed):
    options = {"callbacks": [PerformanceCallback(warmup=0)]}
    trainer = toy.dial(
        torch.arange(1, 501) / 500, timed, batch_size=1, max_epochs=1, options=options
    )
    figures = performance("train", trainer.fit().metrics)
    found = [figures[f"latency_p{percent}_ms"] for percent in (50, 90, 95, 99)]
    assert found == pytest.approx([500, 900, 950, 990], rel=0.01)


def test_validation_is_no_part_of_a_steps_latency(timed):
    options = {"callbacks": [PerformanceCallback(warmup=0)], "validation": torch.ones(1)}
    trainer = toy.dial(
        torch.tensor([0.01]), timed, max_steps=8, rec_results_freq=4, options=options
    )
    assert trainer.fit().metrics["performance/train/latency_mean_ms"] == pytest.approx(10)


def test_throughput_is_right_from_the_first_report_after_a_resume(timed, tmp_path):
    for steps in (1000, 1010):
        options = {"callbacks": [PerformanceCallback(unit="tokens")], "run_dir": tmp_path}
        toy.dial(torch.tensor([0.1]), timed, max_steps=steps, options=options).fit()
    assert support.read_log(tmp_path)[-1]["performance/train/tokens_per_s"] == pytest.approx(1000)


@pytest.mark.parametrize(("validate", "score"), [(True, -2.125), (False, -3)])
def test_the_weight_average(validate, score):
    model = toy.Dial()
    average = WeightAverage(model, 0.5, validate=validate)
    state = TrainState(model, torch.optim.SGD(model.parameters(), lr=1), average=average)
    ones = torch.ones(1)
    trainer = Trainer(state, lambda m, x: m(x), ones, TrainingConf(max_steps=3), validation=ones)
    assert trainer.fit().metrics["validation/loss"] == score
    assert (model.weight.item(), average.state_dict()["weight"].item()) == (-3, -2.125)


def test_a_save_cannot_log(tmp_path):
    class Talkative(Callback):
        def on_checkpoint_save(self, run, checkpoint):
            run.log(saved=1)

    with pytest.warns(OnwardWarning, match="on_checkpoint_save logs is dropped"):
        assert "saved" not in toy.job(tmp_path, callbacks=[Talkative()]).fit().metrics
