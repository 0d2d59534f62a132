"""Replayed steps, against what a callback saw in the run itself."""

import copy
import json
import math

import forked
import interruptions
import pytest
import ranks
import support
import torch
import toy
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from yaml_job import job  # noqa: F401

from onward import Callback, Data
from onward.callbacks import LRSchedulerCallback, SpikeGuard
from onward.distributed.fsdp import shard
from onward.errors import CheckpointError, InputError, NonFiniteError, OnwardWarning


class Witness(Callback):
    def __init__(self):
        self.norms, self.ids = {}, {}

    def on_before_update(self, run):
        named = run.state.model.named_parameters()
        self.norms[run.step + 1] = {name: p.grad.double().norm().item() for name, p in named}

    def on_batch_start(self, run):
        self.now = self.ids[run.step + 1] = []

    def loss_fn(self, model, batch):
        self.now += batch[2].tolist() if model.training else []
        return toy.regression_loss(model, batch)


def test_every_step_comes_out_as_it_did(tmp_path, placement):
    seen, settings = Witness(), {"summary_freq": 1, "grad_clip_max_norm": 0.01}
    toy.job(tmp_path, loss_fn=seen.loss_fn, callbacks=[seen], keep_every=5, **settings).fit()
    before, log = support.files_in(tmp_path), support.read_log(tmp_path)
    trainer = toy.job(tmp_path, **settings)
    for step in (18, 6, 1, 12, 5, 10, 11):
        replay = trainer.replay(step)
        assert replay.matches is True and replay.updated and replay.step == step
        assert replay.loss == log[step - 1]["train/loss"]
        assert replay.indices == seen.ids[step]
        assert replay.gradient_norms == pytest.approx(seen.norms[step], rel=1e-12)
        assert [batch.indices for batch in replay.batches] == [
            batch.data[2].tolist() for batch in replay.batches
        ]
        total = sum(batch.loss * batch.weight for batch in replay.batches)
        assert total / len(replay.indices) == replay.loss
    assert support.files_in(tmp_path) == before


class Fades(Callback):
    def on_step_end(self, run):
        if run.step == 9:
            run.state.model[1].p = 0.0
            run.state.model[0].requires_grad_(False)


def stateful():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4))
    plateau = LRSchedulerCallback(
        lambda optimizer: ReduceLROnPlateau(optimizer, threshold=0.9, patience=0),
        metric="validation/loss",
    )
    return {"model": model, "callbacks": [plateau, Fades(), SpikeGuard(), toy.Wanderer()]}


def test_a_replay_leaves_the_trainer_as_it_was(tmp_path):
    interruptions.job(tmp_path / "straight", stateful, max_steps=14).fit()
    with pytest.raises(SystemExit):
        stop = toy.At(12, interruptions.terminate)
        interruptions.job(tmp_path / "run", stateful, stop, max_steps=14).fit()
    trainer = interruptions.job(tmp_path / "run", stateful, max_steps=14)
    state, noise = trainer.state, torch.get_rng_state()
    built = copy.deepcopy(state.model.state_dict())
    assert [trainer.replay(step).matches for step in (12, 8)] == [True, True]
    support.assert_same_tensors(state.model.state_dict(), built)
    assert (state.step, state.record.iterations, state.optimizer.state) == (0, 0, {})
    assert state.model[0].weight.grad is None and torch.equal(torch.get_rng_state(), noise)
    trainer.fit()
    support.assert_same_run(tmp_path / "run", tmp_path / "straight")


def test_a_trainer_that_has_trained_can_replay_and_keeps_its_weights(tmp_path):
    (trainer := toy.job(tmp_path)).fit()
    parts = trainer.state.model, trainer.state.optimizer, trainer.state.average
    before = copy.deepcopy([part.state_dict() for part in parts])
    assert trainer.replay(13).matches and trainer.state.step == 18
    torch.testing.assert_close([part.state_dict() for part in parts], before, rtol=0, atol=0)


@pytest.mark.parametrize("step", [2, 7])
def test_a_replay_leaves_a_stream_where_it_stood(tmp_path, step):
    toy.job(tmp_path / "straight", data=toy.StatefulStream()).fit()
    crashing = [toy.At(step + 1, toy.crash)]
    with pytest.raises(toy.Crash):
        toy.job(tmp_path / "run", data=toy.StatefulStream(), callbacks=crashing).fit()
    trainer = toy.job(tmp_path / "run", data=(stream := toy.StatefulStream()))
    assert [trainer.replay(step).loss] * 2 == [trainer.replay(step).loss for _ in range(2)]
    assert stream.place == 0
    trainer.fit()
    support.assert_same_run(tmp_path / "run", tmp_path / "straight")


def test_a_live_run_is_replayed_beside_its_job(tmp_path):
    ours, theirs = ranks.FORK.Pipe()

    def pause(run):
        theirs.send("paused")
        theirs.recv()

    def train():
        toy.job(tmp_path / "live", callbacks=[toy.At(9, pause)], save_in_background=False).fit()

    (live := ranks.FORK.Process(target=train)).start()
    try:
        assert ours.poll(60) and toy.job(tmp_path / "live").replay(8).matches
    finally:
        ours.send("go on")
        live.join()
    toy.job(tmp_path / "straight").fit()
    support.assert_same_run(tmp_path / "live", tmp_path / "straight")


def test_other_code_doesnt_match_and_other_settings_are_named(tmp_path):
    toy.job(tmp_path).fit()
    other = toy.job(tmp_path, loss_fn=lambda *given: toy.regression_loss(*given)["loss"] * 2)
    assert (replay := other.replay(11)).matches is False and "NOT" in str(replay)
    assert "autocast was off" in str(toy.job(tmp_path, amp=True, amp_dtype="bfloat16").replay(11))
    with pytest.warns(OnwardWarning, match="Applied from here on"):
        longer = toy.job(tmp_path, max_steps=30).replay(12)
    assert longer.matches is False and "period from 16 to 28" in str(longer)
    (tmp_path / "trace.bin").unlink()
    assert toy.job(tmp_path).replay(11).matches is None


@pytest.mark.parametrize("on_nonfinite", ["stop", "skip"])
def test_a_step_that_wasnt_finite_shows_its_batch(tmp_path, on_nonfinite, placement):
    def trainer():
        data = Data(torch.arange(12.0).where(torch.arange(12) != 11, torch.nan), shuffle=False)
        sizes = {"max_steps": 4, "batch_size": 2, "grad_agg_freq": 2, "save_network_freq": 2}
        return toy.dial(data, options={"run_dir": tmp_path}, on_nonfinite=on_nonfinite, **sizes)

    try:
        trainer().fit()
    except NonFiniteError:
        assert on_nonfinite == "stop"
    replay = trainer().replay(3)
    assert [(b.indices, math.isnan(b.loss)) for b in replay.batches] == [
        ([8, 9], False),
        ([10, 11], True),
    ]
    assert math.isnan(replay.gradient_norms["weight"]) and replay.matches is not False


def test_a_step_in_skip_steps_has_its_examples_and_no_pass(tmp_path):
    toy.job(tmp_path, skip_steps=[12]).fit()
    replay = toy.job(tmp_path, skip_steps=[12]).replay(12)
    assert (replay.matches, replay.updated, replay.batches, len(replay.indices)) == (
        True,
        False,
        [],
        2,
    )


def test_a_streams_examples_go_by_their_places(tmp_path):
    toy.job(tmp_path, data=toy.StatefulStream(50)).fit()
    replay = toy.job(tmp_path, data=toy.StatefulStream(50)).replay(12)
    assert replay.matches and replay.indices == [44, 45, 46, 47]
    assert [i for batch in replay.batches for i in batch.data[2].tolist()] == replay.indices


@pytest.mark.parametrize("kind", ["turns", "closure"])
def test_several_losses_and_a_closure(tmp_path, kind):
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        if kind == "closure":
            return {"model": model, "optimizer": torch.optim.LBFGS(model.parameters(), max_iter=2)}
        optimizers = {n: torch.optim.Adam(m.parameters()) for n, m in zip("ab", model, strict=True)}
        losses = dict.fromkeys("ab", interruptions.squared_error)
        return {"model": model, "optimizer": optimizers, "loss_fn": losses}

    interruptions.job(tmp_path, build).fit()
    replay = interruptions.job(tmp_path, build).replay(7)
    assert replay.matches and len(replay.gradient_norms) == 4
    assert [batch.name for batch in replay.batches] == (["a", "b"] if kind == "turns" else [""])


@pytest.mark.parametrize("sharded", [False, True])
def test_two_ranks_replay_together(tmp_path, sharded):
    def main(rank):
        def model():
            return shard(toy.net(), torch.device("cpu")) if sharded else toy.net()

        (trainer := toy.job(tmp_path, model=model, max_steps=8)).fit()
        before = trainer.validate()
        replay = trainer.replay(7)
        assert trainer.validate() == before
        return replay.matches, replay.gradient_norms, [batch.indices for batch in replay.batches]

    first, second = ranks.results(2, main)
    alone = toy.job(tmp_path, max_steps=8).replay(7)
    assert first == second and first[0] is True
    assert first[1:] == (
        pytest.approx(alone.gradient_norms, 1e-4),
        [b.indices for b in alone.batches],
    )


def test_what_cannot_be_replayed_is_named(tmp_path):
    toy.job(tmp_path / "run", keep_checkpoints=2).fit()
    toy.job(tmp_path / "fork", fork_from=support.checkpoint_path(tmp_path / "run", 15)).fit()
    for run_dir, step, error, message in [
        ("run", 19, InputError, "never ran.*at step 18"),
        ("run", 0, InputError, "at least 1"),
        ("run", 15, CheckpointError, "No checkpoint before step 15 is left.* 15, 18"),
        ("fork", 15, InputError, "before a fork. Replay it in .*run"),
        ("absent", 3, InputError, "doesn't exist"),
    ]:
        with pytest.raises(error, match=message):
            toy.job(tmp_path / run_dir).replay(step)
    assert toy.job(tmp_path / "fork").replay(16).matches and not (tmp_path / "absent").exists()
    with pytest.raises(InputError, match="has none"):
        toy.job().replay(3)
    with pytest.raises(CheckpointError, match="the seed was 0"):
        toy.job(tmp_path / "run", seed=1).replay(17)


def test_the_first_steps_need_the_job_as_it_was_built(tmp_path):
    (trainer := toy.job(tmp_path, max_steps=4)).fit()
    with pytest.raises(CheckpointError, match="before step 2 is left.*hasn't trained yet"):
        trainer.replay(2)
    with pytest.raises(CheckpointError, match="other initial weights"):
        toy.job(tmp_path, max_steps=4, seed=1).replay(2)


def test_the_command(job, tmp_path):  # noqa: F811
    forked.onward("train", job, "run_dir=run", "training.save_network_freq=2")
    before = support.files_in("run")
    assert "Step 4: loss" in (printed := forked.onward("replay", "run", 4))
    assert "bit for bit" in printed and "0.weight" in printed
    found = json.loads(forked.onward("replay", "run", 4, "--json").splitlines()[-1])
    assert found["matches"] is True and found["batches"][0]["indices"] == found["indices"]
    assert "never ran" in forked.onward("replay", "run", 7, code=1)
    assert support.files_in("run") == before
    toy.job(tmp_path / "script", max_steps=1).fit()
    assert "trainer.replay(1)" in forked.onward("replay", tmp_path / "script", 1, code=1)
