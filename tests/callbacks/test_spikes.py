"""on_before_update, skipped steps and SpikeGuard, against plain loops that leave steps out."""

import copy

import interruptions
import pytest
import ranks
import support
import torch
import toy
from torch import nn

from onward import Callback, Data, Trainer, TrainingConf, TrainState, setup
from onward.callbacks import SpikeGuard
from onward.distributed.fsdp import shard
from onward.errors import InputError, NonFiniteError


class BeforeUpdate(Callback):
    def __init__(self, action):
        self.action = action

    def on_before_update(self, run):
        self.action(run)


def skipping(*steps):
    return BeforeUpdate(lambda run: run.skip() if run.step + 1 in steps else None)


def skipped_in(run_dir):
    return [line["step"] for line in support.read_log(run_dir) if "train/skipped" in line]


@pytest.mark.parametrize("amp", [False, True])
def test_the_hook_sees_the_whole_gradient_unscaled_and_unclipped(amp, placement):
    def look(run):
        gradient = run.state.model.weight.grad.item()
        seen.append((run.step, gradient, run.update.gradient_norm, run.update.loss))

    seen, data = [], Data(torch.tensor([2.0, 10, 20, 40]), shuffle=False)
    settings = {"max_steps": 2, "batch_size": 1, "grad_agg_freq": 2, "grad_clip_max_norm": 1}
    options = {"callbacks": [BeforeUpdate(look)]}
    toy.dial(data, options=options, amp=amp, amp_init_scale=8, **settings).fit()
    assert seen == [(0, 6, 6, 0), (1, 30, 30, pytest.approx(-30))]


def test_what_the_hook_does_to_the_gradient_is_clipped_and_checked(placement):
    def train(change, **settings):
        def replace(run):
            run.state.model.weight.grad = change(run.state.model.weight.grad)

        options = {"callbacks": [BeforeUpdate(replace)]}
        (trainer := toy.dial(torch.ones(1), max_steps=1, options=options, **settings)).fit()
        return trainer.state.model.weight.item()

    assert train(lambda gradient: gradient * -8, grad_clip_max_norm=2) == pytest.approx(2)
    with pytest.raises(NonFiniteError):
        train(lambda gradient: gradient * torch.nan)


def test_the_hook_may_skip_a_nonfinite_step_and_is_spared_those_that_are_left_out(placement):
    data, calls = Data(torch.tensor([1, torch.nan, 1]), shuffle=False), []
    settings = {"max_steps": 3, "batch_size": 1}
    trainer = toy.dial(data, options={"callbacks": [skipping(2)]}, **settings)
    assert trainer.fit().metrics["train/loss"] == -0.5 and trainer.state.model.weight == -2
    options = {"callbacks": [BeforeUpdate(lambda run: calls.append(run.step))]}
    toy.dial(data, options=options, on_nonfinite="skip", **settings).fit()
    assert calls == [0, 2]


def planted(spikes=(20, 21, 35)):
    """Examples for 50 steps of 8, in order."""
    x = torch.randn(50, 8, 4, generator=torch.Generator().manual_seed(0))
    x[[step - 1 for step in spikes]] *= 300
    return x.flatten(0, 1)


def train(run_dir, x, *callbacks, model=None, **settings):
    conf = TrainingConf(max_steps=50, batch_size=4, grad_agg_freq=2, device="cpu", **settings)
    setup(conf)
    model = nn.Linear(4, 4) if model is None else model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    state = TrainState(model, optimizer, scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 9))
    data, loss_fn = Data(x, shuffle=False), interruptions.squared_error
    result = Trainer(state, loss_fn, data, conf, run_dir=run_dir, callbacks=callbacks).fit()
    return model, result


@pytest.mark.parametrize("way", ["guard", "hook", "skip_steps"])
def test_skipping_equals_a_plain_loop_without_those_steps(tmp_path, way, placement):
    def normalised():
        return nn.ModuleList([nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False)])

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.statistics = normalised()

        def forward(self, x):
            self.statistics(x)
            return self.linear(x)

    x, spikes = planted(), [20, 21, 35]
    callbacks = {"guard": [SpikeGuard()], "hook": [skipping(*spikes)]}.get(way, [])
    model, result = train(
        tmp_path, x, *callbacks, model=Net, skip_steps=[] if callbacks else spikes
    )

    torch.manual_seed(0)
    optimizer = torch.optim.Adam((plain := Net()).parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 9)
    for step, batches in enumerate(x.view(50, 2, 4, 4), 1):
        if step not in spikes:
            optimizer.zero_grad()
            for batch in batches:
                (interruptions.squared_error(plain, batch) / 2).backward()
            optimizer.step(), scheduler.step()
    support.assert_same_tensors(model.state_dict(), plain.state_dict())
    assert skipped_in(tmp_path) == spikes and result.metrics["train/skipped_steps"] == 3


@pytest.mark.parametrize("stop", [15, 20, 21, 34])
@pytest.mark.parametrize("how", [toy.crash, interruptions.terminate])
def test_a_restart_changes_none_of_the_guards_decisions(tmp_path, stop, how):
    x, settings = planted((20, 21, 22, 35)), {"save_network_freq": 7, "summary_freq": 3}
    train(tmp_path / "straight", x, SpikeGuard(patience=2), **settings)
    with pytest.raises((toy.Crash, SystemExit)):
        train(tmp_path / "resumed", x, SpikeGuard(patience=2), toy.At(stop, how), **settings)
    train(tmp_path / "resumed", x, SpikeGuard(patience=2), **settings)
    support.assert_same_run(tmp_path / "resumed", tmp_path / "straight")
    assert skipped_in(tmp_path / "straight") == [20, 21]


def test_a_lasting_change_becomes_the_new_normal_and_noise_is_no_spike(tmp_path):
    train(tmp_path / "shifted", planted(range(20, 51)), SpikeGuard(patience=3))
    assert skipped_in(tmp_path / "shifted") == [20, 21, 22]
    options = {"callbacks": [SpikeGuard()], "run_dir": tmp_path / "noisy"}
    noise = torch.randn(2000, generator=torch.Generator().manual_seed(0))
    toy.dial(
        noise,
        lambda m, x: (m.weight - x).square().mean(),
        lr=0.01,
        max_steps=500,
        batch_size=4,
        options=options,
    ).fit()
    assert skipped_in(tmp_path / "noisy") == []


def test_a_spike_in_the_gradient_alone_is_caught():
    data = Data(torch.tensor([1.0] * 12 + [2, 1]), shuffle=False)
    options = {"callbacks": [SpikeGuard()]}
    trainer = toy.dial(
        data, lambda m, x: m(x) - m(x).detach(), max_steps=14, batch_size=1, options=options
    )
    trainer.fit()
    assert trainer.state.model.weight == -13


@pytest.mark.parametrize("sharded", [False, True])
def test_ranks_skip_together(tmp_path, sharded):
    def model():
        return shard(nn.Linear(4, 4), torch.device("cpu")) if sharded else nn.Linear(4, 4)

    def main(rank):
        train(tmp_path / "guard", planted(), SpikeGuard(), skipping(*[5] * rank), model=model)
        train(tmp_path / "listed", planted(), model=model, skip_steps=[5, 20, 21, 35])

    ranks.results(2, main)
    assert skipped_in(tmp_path / "guard") == [5, 20, 21, 35]
    support.assert_same_tensors(*(support.saved_tensors(path) for path in tmp_path.iterdir()))


def test_each_turn_and_a_closures_first_evaluation_get_the_hook():
    def look(run):
        names.append(run.update.name)
        if run.update.name == "a":
            run.skip()

    names, model = [], nn.ModuleDict({"a": toy.Dial(), "b": toy.Dial()})
    optimizers = {name: torch.optim.LBFGS(part.parameters()) for name, part in model.items()}
    losses = {name: lambda m, x, name=name: (m[name].weight - 3) ** 2 for name in model}
    conf, before = TrainingConf(max_steps=1), copy.deepcopy(model["a"].weight)
    state = TrainState(model, optimizers)
    Trainer(state, losses, torch.ones(1), conf, callbacks=[BeforeUpdate(look)]).fit()
    assert (names, model["a"].weight, model["b"].weight) == (["a", "b"], before, 3)


def test_a_step_to_skip_may_be_added_at_a_resume(tmp_path, capsys):
    interruptions.job(tmp_path / "straight", dict, skip_steps=range(6, 8)).fit()
    interruptions.interrupt(tmp_path / "resumed", dict)
    interruptions.job(tmp_path / "resumed", dict, skip_steps=[7, 6]).fit()
    support.assert_same_run(tmp_path / "resumed", tmp_path / "straight")
    assert "skip_steps was [] and is now [6, 7]" in capsys.readouterr().out


def test_misuse_is_named():
    for action in (lambda run: run.skip(), lambda run: run.update):
        with pytest.raises(InputError, match="only in on_before_update"):
            toy.job(callbacks=[toy.At(1, action)]).fit()
    for steps in (5, "5", [0], [2.5]):
        with pytest.raises(InputError, match="skip_steps must be"):
            TrainingConf(skip_steps=steps)
    for options in ({"window": 1}, {"sigmas": 0}, {"sigmas": "6"}, {"patience": 0}):
        with pytest.raises(InputError, match=next(iter(options))):
            SpikeGuard(**options)
