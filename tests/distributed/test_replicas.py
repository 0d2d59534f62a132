"""Replicas on real processes, against the single process."""

import math
import os
import signal
from functools import partial

import pytest
import ranks
import support
import torch
import torch.distributed as dist
import toy
from torch import nn
from torchmetrics.classification import BinaryAUROC

from onward import Callback, Data, StopCriterionConf, Trainer, TrainingConf, TrainState, setup
from onward.callbacks import MetricCallback, PerformanceCallback
from onward.errors import CheckpointError, InputError, NonFiniteError, OnwardWarning
from onward.metrics import MeanMetric, Metric


def fit_until(step, make, run_dir, rank=0):
    """The exit code when the last rank alone gets SIGTERM at `step`; None if the run finished."""

    def terminate(run):
        if run.rank == run.world_size - 1:
            signal.raise_signal(signal.SIGTERM)

    try:
        make(run_dir, callbacks=[toy.At(step, terminate)]).fit()
    except SystemExit as leaving:
        return leaving.code
    return None


def assert_close_run(actual, expected):
    close = partial(torch.testing.assert_close, rtol=0, atol=1e-5)
    weights = [
        {name: value for name, value in support.saved_tensors(run).items() if "model." in name}
        for run in (actual, expected)
    ]
    close(*weights)
    close(support.read_log(actual), support.read_log(expected))


def test_from_two_ranks_to_four_to_one(tmp_path):
    make = partial(toy.job, grad_agg_freq=4)
    make(tmp_path / "single").fit()
    assert ranks.results(2, partial(fit_until, 6, make, tmp_path / "moved")) == [143] * 2
    assert ranks.results(4, partial(fit_until, 13, make, tmp_path / "moved")) == [143] * 4
    make(tmp_path / "moved").fit()
    assert_close_run(tmp_path / "moved", tmp_path / "single")


def deep_with_batchnorm():
    layers = [nn.Linear(4, 600), nn.BatchNorm1d(600), nn.Linear(600, 600), nn.Linear(600, 4)]
    return nn.Sequential(*layers, toy.net())  # large enough for several of DDP's buckets


@pytest.mark.parametrize(
    "options",
    [
        {"model": deep_with_batchnorm, "batch_size": 11, "grad_agg_freq": 1},
        {"grad_agg_freq": 3, "num_workers": 1, "amp": True},
        {"grad_agg_freq": 3, "optimizer": partial(torch.optim.LBFGS, lr=0.05, max_iter=2)},
    ],
    ids=["split batches", "whole batches", "lbfgs"],
)
def test_three_ranks_resume_bit_for_bit(tmp_path, options):
    make = partial(toy.job, max_steps=9, **options)

    def main(rank):
        make(tmp_path / "straight").fit()
        return [fit_until(step, make, tmp_path / "resumed") for step in (3, 5, None)]

    assert ranks.results(3, main) == [[143, 143, None]] * 3
    support.assert_same_run(tmp_path / "resumed", tmp_path / "straight")


class Branching(nn.Module):
    """One part serves few examples, and one none."""

    def __init__(self):
        super().__init__()
        self.usual, self.rare, self.unused = (nn.Linear(1, 1).double() for _ in range(3))

    def forward(self, x):
        return torch.cat([(self.rare if value == 3 else self.usual)(value) for value in x])


def gan(model):
    optimizers = {
        name: torch.optim.Adam(getattr(model, name).parameters()) for name in ("usual", "rare")
    }
    losses = {
        "usual": lambda m, x: m.usual(m.rare(x)).square().mean(),
        "rare": lambda m, x: -m.usual(m.rare(x)).mean(),
    }
    return optimizers, losses


def by_tokens(model, x):
    kept = x[:, 0] > 1
    return {"loss": (model(x).square() * kept * x[:, 0]).sum() / kept.sum(), "weight": kept.sum()}


def derivative_only(model, x):
    x = x.requires_grad_()
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()


OBJECTIVES = {
    "unused parameters": lambda m: (torch.optim.AdamW(m.parameters()), lambda m, x: m(x).mean()),
    "weights": lambda m: (torch.optim.SGD(m.parameters()), by_tokens),
    "derivatives": lambda m: (torch.optim.AdamW(m.parameters()), derivative_only),
    "lbfgs": lambda m: (torch.optim.LBFGS(m.parameters(), lr=0.1, max_iter=2), by_tokens),
    "gan": gan,
}


@pytest.mark.parametrize(("size", "batches"), [(2, 4), (3, 2)])
def test_every_kind_of_objective_gives_the_single_process_result(size, batches):
    def main(rank):
        found = {}
        for name, build in OBJECTIVES.items():
            conf = TrainingConf(max_epochs=3, batch_size=3, grad_agg_freq=batches, device="cpu")
            setup(conf)
            torch.manual_seed(rank)  # Rank 0's weights must win.
            optimizer, loss_fn = build(model := Branching())
            data = torch.arange(13.0).double().view(-1, 1) % 5  # The last step has one example.
            Trainer(TrainState(model, optimizer), loss_fn, data, conf).fit()
            found[name] = model.state_dict()
        return found

    first, *others = ranks.results(size, main)
    torch.testing.assert_close(first, main(0), rtol=0, atol=1e-9)
    torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)


def test_gradients_are_reduced_once_a_step_and_counts_cover_all_ranks(monkeypatch):
    def main(rank):
        reductions, masks, now = [], [], [0.0]
        real_init = nn.parallel.DistributedDataParallel.__init__

        def counting(state, bucket):
            reductions.append(bucket.index())
            return (
                dist.all_reduce(bucket.buffer(), async_op=True)
                .get_future()
                .then(lambda f: f.value()[0])
            )

        def init(self, *args, **kwargs):
            real_init(self, *args, **kwargs)
            self.register_comm_hook(None, counting)

        def loss_fn(model, x):
            now[0] += 1
            masks.append(nn.functional.dropout(torch.ones(64)).tolist())
            return {"loss": model(x), "num_images": len(x)}

        monkeypatch.setattr(nn.parallel.DistributedDataParallel, "__init__", init)
        monkeypatch.setattr("time.perf_counter", lambda: now[0])
        options = {"callbacks": [PerformanceCallback()]}
        trainer = toy.dial(
            torch.ones(12), loss_fn, max_steps=10, batch_size=4, grad_agg_freq=3, options=options
        )
        state = trainer.state
        state.scheduler = torch.optim.lr_scheduler.StepLR(state.optimizer, 99)
        rate = trainer.fit().metrics["performance/train/examples_per_s"]
        return masks[0], (
            len(reductions),
            state.scheduler.last_epoch,
            state.record.image_samples,
            rate,
        )

    (first_mask, first), (second_mask, second) = ranks.results(2, main)
    assert first == second == (10, 10, 120, 4) and first_mask != second_mask


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_validation_and_prediction_count_every_example_once(size):
    def main(rank):
        seen = MeanMetric()

        def loss_fn(model, x):
            seen.update(x)
            return {"loss": x.mean(), "outputs": x} | ({"seven": 1} if 7 in x else {})

        trainer = toy.dial(torch.ones(1), loss_fn, batch_size=4)
        metrics, count = trainer.validate(torch.arange(11.0)), seen.count
        assert seen.compute() == {"value": 5}
        return metrics, count, torch.cat(trainer.predict(torch.arange(11.0))).tolist()

    metrics, counts, predictions = zip(*ranks.results(size, main), strict=True)
    assert metrics == ({"validation/loss": 5, "validation/seven": 1},) * size
    assert sum(counts) == 11 and predictions == ([*range(11)],) * size


class Everything(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("count", torch.tensor(0), reduce="sum")
        self.add_state("low", math.inf, reduce="min")
        self.add_state("high", torch.zeros(2), reduce="max")
        self.add_state("seen", default_factory=list, reduce="cat")
        self.add_state("rows", torch.empty(0), reduce="cat")

    def update(self, rank):
        self.count += 2**24 if rank else 1
        self.low, self.high[rank] = rank - 1, 5
        self.seen += [rank] * (3000 if rank else 1)
        self.rows = torch.ones(2, 3) if rank else self.rows

    def compute(self):
        sizes = len(self.seen), *self.rows.shape
        return {
            "count": int(self.count),
            "low": self.low,
            "high": self.high.tolist(),
            "sizes": sizes,
        }


def test_metrics_reduce_exactly_and_change_nothing(monkeypatch):
    def main(rank):
        setup(TrainingConf(device="cpu"))
        own_group, _ = dist.new_subgroups(1)
        mean, alone, everything = MeanMetric(), MeanMetric(group=own_group), Everything()
        mean(1 + 2 * rank), alone(rank), everything(rank)
        found = [everything.compute(), alone.compute()["value"] - rank, mean.compute()["value"]]
        mean(10)
        collectives, real = [], dist.all_gather
        monkeypatch.setattr(dist, "all_gather", lambda *a, **k: collectives.append(real(*a, **k)))
        return [*found, mean.compute()["value"], len(collectives)]

    everything = {"count": 16_777_217, "low": -1, "high": [5, 5], "sizes": (3001, 2, 3)}
    assert ranks.results(2, main) == [[everything, 0, 2, 6, 1]] * 2


def test_what_one_rank_meets_is_everyones_outcome(tmp_path):
    def main(rank):
        def on_rank_1(action):
            return [toy.At(3, lambda run: run.rank == 1 and action(run))]

        def dial(data, **settings):
            return toy.dial(data, batch_size=2, max_steps=6, **settings)

        bad = Data(torch.tensor([1, 1, 1, math.nan]), shuffle=False)
        with pytest.raises(NonFiniteError, match=r"step 2, .*indices 3\."):
            dial(bad).fit()
        skipped = dial(bad, on_nonfinite="skip").fit().metrics["train/skipped_steps"]
        stopped = dial(
            torch.ones(2), options={"callbacks": on_rank_1(lambda run: run.stop())}
        ).fit()
        options = {
            "callbacks": on_rank_1(lambda run: run.log(mine=math.nan, yours=7)),
            "stop": StopCriterionConf(metric="mine", freq=3, patience=1),
            "run_dir": tmp_path,
        }
        logged = dial(torch.ones(2), options=options).fit()
        return skipped, stopped.step, stopped.reason, logged.step, logged.metrics["yours"]

    assert ranks.results(2, main) == [(3, 3, "callback", 3, 7)] * 2
    assert [line["yours"] for line in support.read_log(tmp_path)] == [7]


@pytest.mark.parametrize("end", [toy.crash, lambda run: os.kill(os.getpid(), signal.SIGKILL)])
def test_when_a_rank_raises_or_dies_the_others_end(tmp_path, end):
    def main(rank):
        toy.job(tmp_path, batch_size=3, callbacks=[toy.At(6, end)] if rank == 1 else []).fit()

    first, _, third = ranks.outcomes(3, main, timeout=60)
    assert isinstance(first, RuntimeError) and isinstance(third, RuntimeError)


def test_a_signal_to_one_rank_drops_everyones_validation(tmp_path):
    class Terminate(Callback):
        def on_validation_step(self, run, batch, outputs):
            if run.rank == 1:
                signal.raise_signal(signal.SIGUSR1)

    def main(rank):
        toy.job(tmp_path / "straight").fit()
        with pytest.raises(SystemExit) as leaving:
            toy.job(tmp_path / "resumed", callbacks=[Terminate()]).fit()
        toy.job(tmp_path / "resumed").fit()
        return leaving.value.code

    assert ranks.results(2, main) == [128 + signal.SIGUSR1] * 2
    support.assert_same_run(tmp_path / "resumed", tmp_path / "straight")


def test_a_stream_that_all_ranks_have_is_shared_out(tmp_path):
    def make(run_dir, callbacks=()):
        return toy.job(run_dir, data=toy.StatefulStream(9), callbacks=callbacks)

    make(tmp_path / "single").fit()
    ranks.results(2, partial(fit_until, 8, make, tmp_path / "moved"))
    make(tmp_path / "moved").fit()
    assert_close_run(tmp_path / "moved", tmp_path / "single")


def test_streams_of_uneven_length(tmp_path):
    def main(rank):
        def make(run_dir, callbacks=()):
            stream = toy.StatefulStream([9, 2, 0][rank], first=10 * rank)
            settings = {"max_epochs": 2, "grad_agg_freq": 3, "loss_fn": loss_fn, "cosine": False}
            return toy.job(run_dir, data=stream, callbacks=callbacks, **settings)

        def loss_fn(model, batch):
            seen.extend(batch[2].tolist() if model.training else [])
            return toy.regression_loss(model, batch)

        seen = []
        make(tmp_path / "straight").fit()
        straight = seen.copy()
        for step in (3, 5, 6, None):
            fit_until(step, make, tmp_path / "resumed")
        return straight

    assert ranks.results(3, main) == [[*range(9)] * 2, [10, 11] * 2, []]
    support.assert_same_run(tmp_path / "resumed", tmp_path / "straight")
    with pytest.raises(CheckpointError, match="resumes on 3 ranks"):
        toy.job(tmp_path / "resumed", data=toy.StatefulStream(), grad_agg_freq=3).fit()


@pytest.mark.filterwarnings("default")
def test_idle_ranks_warn_once(recwarn):
    def main(rank):
        toy.dial(torch.ones(2), batch_size=1, max_steps=2).fit()
        return [str(w.message)[:30] for w in recwarn if w.category is OnwardWarning]

    assert ranks.results(2, main) == [["A batch of 1 is split over 2 r"], []]


def test_a_module_among_the_extras_resumes_with_its_buffers(tmp_path):
    def make(run_dir, callbacks=()):
        def loss_fn(model, batch):
            if model.training:
                normaliser(batch[0])
            return toy.regression_loss(model, (batch[0] - normaliser.running_mean, *batch[1:]))

        normaliser = nn.BatchNorm1d(4)
        return toy.job(
            run_dir, extras={"normaliser": normaliser}, loss_fn=loss_fn, callbacks=callbacks
        )

    def main(rank):
        make(tmp_path / "straight").fit()
        return [fit_until(step, make, tmp_path / "resumed") for step in (7, None)]

    assert ranks.results(2, main) == [[143, None]] * 2
    support.assert_same_run(tmp_path / "resumed", tmp_path / "straight")


def test_torchmetrics_a_save_by_hand_and_streams_of_objects(tmp_path):
    def loss_fn(model, x):
        return {"loss": model(x), "outputs": (x, (x > 0.5).long())}

    def main(rank):
        options = {"callbacks": [MetricCallback(BinaryAUROC(), "auroc")]}
        trainer = toy.dial(torch.ones(1), loss_fn, options=options)
        score = trainer.validate(torch.linspace(0, 1, 4))[
            "validation/auroc"
        ]  # Rank 1 has no batch.

        trainer.state.step = 10
        trainer.state.save_checkpoint(tmp_path / "saved")
        trainer.state.step = 0
        trainer.state.restore_checkpoint(tmp_path / "saved")

        with pytest.raises(InputError, match="per_rank=True"):
            trainer.validate(Data(iter([object()]), collate_fn=len))
        return score, trainer.state.step

    assert ranks.results(2, main) == [(1, 10)] * 2


def test_ddp_gives_no_advice_that_users_cannot_follow(capfd):
    ranks.results(2, lambda rank: toy.job(max_steps=2, cosine=False).fit())
    assert "find_unused_parameters" not in capfd.readouterr().err
