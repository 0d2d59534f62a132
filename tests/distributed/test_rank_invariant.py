"""rank_invariant: the same bits and the same log on any number of ranks."""

import os
import signal
from functools import partial

import invariant
import pytest
import ranks
import support
import torch
import torch.nn.functional as F
import torchmetrics
import toy
from as_on_a_gpu import take_the_gpus_paths
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from onward import Callback, Data, Trainer, TrainingConf, TrainState, setup
from onward.callbacks import MetricCallback, SpikeGuard
from onward.conf import NTKConf
from onward.data import Mixture
from onward.metrics import MeanMetric, Metric
from onward.physics import (
    AdamThenGaussNewton,
    AdamThenLBFGS,
    CausalWeights,
    Constraint,
    IntegralConstraint,
    Interval,
    Problem,
    ResidualSampling,
    laplacian,
)


def job(run_dir, **settings):
    """Seven batches a step, which 2, 3 and 4 don't divide, and two at an epoch's end."""
    defaults = {"grad_agg_freq": 7, "max_steps": 7, "data": toy.Noisy(31), "summary_freq": 3}
    defaults |= {"validation": toy.Noisy(9), "rank_invariant": True, "save_network_freq": 100}
    return toy.job(run_dir, **defaults | settings)


def by_hand(run_dir, make_state, loss_fn, data, *, options=None, **settings):
    defaults = {"max_steps": 5, "batch_size": 2, "grad_agg_freq": 7, "summary_freq": 2}
    conf = TrainingConf(rank_invariant=True, device="cpu", **defaults | settings)
    setup(conf)
    return Trainer(make_state(), loss_fn, data, conf, run_dir=run_dir, **options or {})


def with_token_weights(model, batch):
    """Some batches have no weight, and a loss that is NaN."""
    x, y, ids = batch
    kept = ids % 3 == 0
    errors = (model(x).float() - y)[kept] ** 2
    return {"loss": errors.mean(), "weight": kept.sum() * 1.1, "outputs": (model(x), y)}


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.usual, self.rare, self.never = toy.net(), nn.Linear(4, 1), nn.Linear(4, 1)
        self.wide = nn.Parameter(torch.randn(3, 5, dtype=torch.float64).T)
        self.waves = nn.Parameter(torch.randn(3, dtype=torch.complex64))
        self.narrow = nn.Parameter(torch.randn(37, dtype=torch.bfloat16))

    def forward(self, x):
        if x[0, 0] > 1:
            return self.rare(x)
        odd = (self.wide * x.sum()).sin().mean() + (self.waves * x.mean()).exp().abs().mean()
        return self.usual(x) + odd.float() + (self.narrow * x.std()).cos().mean()


def normed():
    first = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 8))
    return nn.Sequential(first, nn.BatchNorm1d(8, momentum=None), nn.Tanh(), nn.Linear(8, 1))


def quantized():
    """Its observer changes buffers in validation too."""
    return nn.Sequential(*toy.net(), torch.ao.quantization.FakeQuantize())


def gan(run_dir):
    def state():
        model = nn.ModuleDict({"maker": normed(), "judge": nn.Linear(1, 1)})
        return TrainState(model, {k: torch.optim.Adam(m.parameters()) for k, m in model.items()})

    def judged(model, batch):
        return model.judge(model.maker(batch[0] + torch.randn(4))).tanh().mean()

    losses = {"maker": judged, "judge": lambda model, batch: -judged(model, batch)}
    return by_hand(run_dir, state, losses, toy.Noisy(32))


def two_optimizers(weights):
    weights = [*weights]
    return [
        torch.optim.Muon([weight for weight in weights if weight.dim() == 2]),
        torch.optim.AdamW([weight for weight in weights if weight.dim() == 1]),
    ]


def with_a_noisy_hook(weights):
    def shake(optimizer, *_):
        optimizer.param_groups[0]["params"][0].data += torch.randn(()) / 100

    optimizer = torch.optim.SGD(weights, lr=0.01)
    optimizer.register_step_post_hook(shake)
    return optimizer


def physics(run_dir, adaptive=False):
    conf = TrainingConf(max_steps=4, batch_size=1, grad_agg_freq=5, summary_freq=1, device="cpu")
    conf.rank_invariant, conf.ntk = True, NTKConf(use_ntk=True, run_freq=2)
    setup(conf)
    model, line = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1)), Interval(0, 1)
    constraints = {
        "pde": Constraint(
            lambda m, x: laplacian(m(x)[:, 0], x) + 1, line.interior(), batch_size=23
        ),
        "ends": Constraint(None, line.boundary(), batch_size=3),
    }
    if adaptive:
        rules = {"adapt": ResidualSampling(), "causal": CausalWeights(3), "resample_every": 2}
        constraints["fit"] = Constraint(None, line.interior(), batch_size=2, **rules)
        constraints["mass"] = IntegralConstraint(None, line.interior(), target=1, batch_size=2)
    optimizer = AdamThenGaussNewton if adaptive else AdamThenLBFGS
    state = TrainState(model, optimizer(model.parameters(), adam_steps=2))
    return Problem(constraints, conf).trainer(state, run_dir=run_dir)


class Updates:
    def update(self, prediction, target):
        self.total += prediction.detach().sum()
        self.seen.append(float(prediction.detach()[0]))
        self.signs += torch.bincount((prediction > 0).long().flatten(), minlength=2)


class Everything(Updates, Metric):
    """Its figures show the order of its updates, and how often its default counts."""

    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.1), reduce="sum")
        self.add_state("seen", [], reduce="cat")
        self.add_state("signs", torch.zeros(2, dtype=torch.int64), reduce="sum")

    def compute(self):
        order = sum(i * x for i, x in enumerate(self.seen))
        return {"total": self.total, "order": order, "positive": self.signs[1]}


class OwnMetrics(Callback):
    def __init__(self):
        self.training, self.validation = Everything(), MeanMetric()

    def loss_fn(self, model, batch):
        result = toy.regression_loss(model, batch)
        self.training.update(*result["outputs"])
        return result

    def on_step_end(self, run):
        if run.step % 3 == 0:
            run.log(self.training.compute())

    def on_validation_step(self, run, batch, outputs):
        self.validation.update(outputs[0].double() / 3)

    def on_validation_end(self, run, metrics):
        metrics["validation/own"] = self.validation.compute()["value"]
        self.validation.reset()


def with_metrics(run_dir, *callbacks, **settings):
    own = OwnMetrics()
    theirs = [torchmetrics.MeanSquaredError(), torchmetrics.PearsonCorrCoef(), Everything()]
    callbacks = [own, *callbacks, *(MetricCallback(m, type(m).__name__) for m in theirs)]
    options = {"validation": {"a": toy.Noisy(19), "b": toy.Noisy(2)}, "loss_fn": own.loss_fn}
    return job(run_dir, callbacks=callbacks, extras={"metric": own.training}, **options | settings)


def from_a_loader(run_dir):
    setup(TrainingConf(device="cpu"))
    data, size, rank = toy.Noisy(31), int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    return job(run_dir, data=DataLoader(data, 2, sampler=DistributedSampler(data, size, rank)))


def wide(run_dir):
    """Its sums are long enough for torch to divide them between threads."""

    def state():
        model = nn.Linear(300, 300)
        return TrainState(model, torch.optim.SGD(model.parameters(), lr=0.1))

    data = torch.randn(14, 200, 300, generator=torch.Generator().manual_seed(0))
    trainer = by_hand(run_dir, state, lambda m, x: m(x).exp().mean(), data, max_steps=1)
    torch.set_num_threads(2 if os.environ["WORLD_SIZE"] == "1" else 1)
    return trainer


class Large(nn.Module):
    """Gradients of over 1 MiB are used in place. Two of these are views of the same memory."""

    def __init__(self):
        super().__init__()
        self.twins = nn.ParameterList(torch.randn(2**18) for _ in range(2))
        self.rare = nn.Parameter(torch.randn(600, 300, dtype=torch.complex64).T)

    def forward(self, x):
        rare = (self.rare * x.sum()).abs().mean() if x[0, 0] > 0.5 else 0
        return ((self.twins[0].view(-1, 4) + self.twins[1].view(-1, 4)) @ x.T).std(0)[
            :, None
        ] + rare


def as_on_a_gpu(run_dir):
    take_the_gpus_paths(pytest.MonkeyPatch())
    return job(run_dir, loss_fn=with_token_weights, grad_clip_max_norm=0.5, on_nonfinite="skip")


JOBS = {
    "clipping": partial(job, grad_clip_max_norm=0.5),
    "token weights": partial(job, loss_fn=with_token_weights),
    "float16 that overflows": partial(job, amp=True, amp_init_scale=2.0**19),
    "buffers": partial(job, model=normed, data=toy.Noisy(32), callbacks=[SpikeGuard()]),
    "unused parameters, of several dtypes": partial(job, model=Branches),
    "large parameters": partial(job, model=Large, max_steps=2),
    "buffers in validation": partial(job, model=quantized),
    "two losses": gan,
    "two optimizers": partial(job, optimizer=two_optimizers, cosine=False),
    "an optimizer's hook that draws": partial(job, optimizer=with_a_noisy_hook),
    "L-BFGS": partial(
        job,
        model=normed,
        data=toy.Noisy(32),
        optimizer=partial(torch.optim.LBFGS, lr=0.1, max_iter=3, line_search_fn="strong_wolfe"),
        max_steps=3,
    ),
    "physics": physics,
    "adaptive physics": partial(physics, adaptive=True),
    "metrics": with_metrics,
    "a stream": partial(job, data=toy.Stream(31), validation=toy.Stream(9)),
    "a mixture and a ramp": partial(
        job,
        data=Mixture({"a": toy.Noisy(5), "b": toy.Noisy(9)}, weights={"a": 1, "b": 2}),
        grad_agg_freq=1,
        grad_agg_schedule={2: 6, 4: 15},
        skip_steps=[4],
    ),
    "a batch sampler": partial(
        job, data=Data(toy.Noisy(31), batches=[[*range(n, n + 1 + n % 3)] for n in range(17)])
    ),
    "a DistributedSampler": from_a_loader,
    "threads": wide,
    "a GPU's paths": as_on_a_gpu,  # Last, as nothing undoes it.
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return invariant.run_all(JOBS, tmp_path_factory.mktemp("runs"), (1, 2, 3, 4))


@pytest.mark.parametrize("name", JOBS)
def test_one_to_four_ranks_end_with_the_same_bits_and_log(outcomes, name):
    invariant.assert_all_equal(outcomes[name])


def test_the_overflow_that_is_compared_has_happened(outcomes):
    _, log = outcomes["float16 that overflows"][1, 0]
    assert "'train/skipped_steps': 0" not in log and "train/grad" not in log


@pytest.mark.parametrize(
    "options",
    [{"model": Branches}, {"loss_fn": with_token_weights}],
)
def test_it_trains_as_an_ordinary_run_does(tmp_path, options):
    def main(rank):
        for flag in (True, False):
            trainer = with_metrics(tmp_path / str(flag), rank_invariant=flag, **options)
            trainer.fit()
            yield trainer.state.model.state_dict(), support.read_log(tmp_path / str(flag))

    (ours, our_log), (usual, usual_log) = ranks.results(1, lambda rank: [*main(rank)])[0]
    for weights in (ours, usual):
        weights.pop("narrow", None)  # bfloat16 rounds too coarsely to compare.
    torch.testing.assert_close(ours, usual, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(our_log, usual_log, rtol=1e-3, atol=1e-4)


def test_large_gradients_are_those_of_one_pass_over_the_whole_step():
    """Plain accumulation is no reference here: it adds twice to the memory that the twins share."""
    model, x = Large(), torch.randn(6, 4).abs() + 1
    expected = torch.autograd.grad(
        sum(model(row[None]).sum() for row in x) / 6, [*model.parameters()]
    )
    settings = {"max_steps": 1, "batch_size": 1, "grad_agg_freq": 6, "rank_invariant": True}
    toy.dial(x, lambda model, x: model(x).sum(), model=model, **settings).fit()
    torch.testing.assert_close([weight.grad for weight in model.parameters()], [*expected])


def test_running_statistics_are_those_of_each_steps_first_batch():
    x, norm = torch.randn(12, 3), nn.BatchNorm1d(3)
    trainer = toy.dial(
        Data(x, shuffle=False),
        lambda model, x: model(x).sum(),
        model=nn.BatchNorm1d(3),
        rank_invariant=True,
        max_steps=2,
        batch_size=2,
        grad_agg_freq=3,
    )
    trainer.fit()
    norm(x[0:2]), norm(x[6:8])
    assert torch.equal(trainer.state.model.running_var, norm.running_var)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 8), nn.Linear(8, 11)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.block(self.embedding(tokens))).mean(1)


def cnn():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 11)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


def long_job(run_dir, model, callbacks=()):
    drawn = {"generator": torch.Generator().manual_seed(0)}
    x = torch.randn(46, 2, 5, 5, **drawn) if model is cnn else torch.randint(11, (46, 5), **drawn)
    data = TensorDataset(x, torch.randint(11, (46,), **drawn))

    def state():
        return TrainState(net := model(), torch.optim.AdamW(net.parameters(), lr=0.01))

    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    options = {"options": {"validation": data, "callbacks": callbacks}, "summary_freq": 7}
    options |= {"max_steps": 200, "grad_agg_freq": 4, "grad_clip_max_norm": 1.0}
    return by_hand(
        run_dir, state, loss_fn, data, save_network_freq=30, rec_validation_freq=70, **options
    )


@pytest.mark.parametrize("model", [Transformer, cnn])
def test_200_steps_on_each_number_of_ranks_and_through_kills_that_change_it(tmp_path, model):
    make, moved = partial(long_job, model=model), tmp_path / "moved"
    outcomes = invariant.run_all({"straight": make}, tmp_path, (1, 2, 3, 4))["straight"]
    for size, step in ((3, 47), (1, 101), (4, 138)):
        kill = toy.At(step, lambda run: os.kill(os.getpid(), signal.SIGKILL))
        dying = partial(make, callbacks=[kill])
        assert not any(ranks.outcomes(size, lambda rank, it=dying: invariant.finish(it, moved)))
    outcomes["moved"] = ranks.results(2, lambda rank: invariant.finish(make, moved))[0]
    invariant.assert_all_equal(outcomes)
    assert "confirmed" in support.onward("status", moved)

    replay = ranks.results(1, lambda rank: make(tmp_path / "straight 4").replay(185))[0]
    assert replay.matches and not replay.differences


def test_a_metric_that_is_half_way_goes_on_to_another_number_of_ranks(tmp_path):
    def until(step, rank):
        term = toy.At(step, lambda run: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(SystemExit):
            with_metrics(tmp_path / "moved", term).fit()

    ranks.results(3, partial(until, 2))
    ranks.results(2, partial(until, 4))
    ranks.results(1, lambda rank: invariant.finish(with_metrics, tmp_path / "moved"))
    ranks.results(1, lambda rank: invariant.finish(with_metrics, tmp_path / "straight"))
    assert support.read_log(tmp_path / "moved") == support.read_log(tmp_path / "straight")
