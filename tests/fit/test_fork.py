"""Forks, against their parents, against straight runs, and against plain loops."""

import copy
import itertools
import json
import os
import shutil
import signal
import warnings

import forked
import interruptions
import pytest
import ranks
import support
import torch
import toy
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR, StepLR
from torch.utils.data import IterableDataset
from yaml_job import job  # noqa: F401

from onward import Callback, Data, StopCriterionConf, Trainer, TrainingConf, TrainState
from onward.callbacks import CosineSchedule, LRSchedulerCallback
from onward.distributed.fsdp import shard
from onward.errors import CheckpointError, InputError, OnwardWarning
from onward.status import read_status
from onward.weights import export

REPLAYED = pytest.mark.filterwarnings("ignore:The stream can't restore its place")


def at(run_dir, step):
    return support.checkpoint_path(run_dir, step)


def changes(run_dir):
    return " ".join(json.loads((run_dir / "lineage.json").read_text())[-1]["changes"])


class Notes(Callback):
    def on_step_end(self, run):
        run.write_result("note.txt", str(run.step))
        run.log_text("text", str(run.step))


@pytest.fixture
def parent(tmp_path):
    toy.job(tmp_path / "parent", keep_every=5, callbacks=[Notes()]).fit()
    return tmp_path / "parent"


@pytest.mark.parametrize("step", [5, 10, 18])
def test_a_fork_that_is_left_unchanged_equals_its_parent(parent, tmp_path, step, capsys):
    before = support.files_in(parent)
    toy.job(tmp_path / "fork", fork_from=at(parent, step), callbacks=[Notes()]).fit()
    support.assert_same_run(tmp_path / "fork", parent)
    assert support.files_in(tmp_path / "fork" / "results") == support.files_in(parent / "results")
    assert support.files_in(parent) == before
    assert f"at step {step}, unchanged" in capsys.readouterr().out
    status = read_status(tmp_path / "fork")
    assert [(fork.parent, fork.step) for fork in status.lineage] == [(str(parent), step)]
    assert (status.restarts, status.steps_redone) == (0, 0)


def test_a_fork_has_only_what_came_before_it(parent, tmp_path):
    (parent / "results" / "table.csv").write_text("step,x\n4,1\n5,2\n6,3\n")
    fork = tmp_path / "fork"
    with pytest.raises(toy.Crash):
        toy.job(fork, fork_from=at(parent, 5), callbacks=[toy.At(6, toy.crash)]).fit()
    assert (fork / "results" / "table.csv").read_text() == "step,x\n4,1\n5,2\n"
    assert len([*fork.glob("results/note/*")]) == 5
    assert [line["step"] for line in support.read_log(fork)] == [4, 5]


@pytest.mark.parametrize("how", interruptions.INTERRUPTIONS)
def test_a_fork_resumes_without_its_parent(tmp_path, how):
    interruptions.job(tmp_path / "parent", dict, keep_every=2).fit()

    def build():
        return {"fork_from": at(tmp_path / "parent", 2)}

    other = {"seed": 7, "grad_agg_freq": 2, "save_network_freq": 100}
    interruptions.job(tmp_path / "straight", build, **other).fit()
    interruptions.interrupt(tmp_path / "fork", build, how, **other)
    shutil.rmtree(tmp_path / "parent")
    interruptions.job(tmp_path / "fork", build, **other).fit()
    support.assert_same_run(tmp_path / "fork", tmp_path / "straight")
    assert "The seed was 0 and is now 7. The step size" in changes(tmp_path / "fork")


def test_a_fork_that_is_killed_at_any_write_before_its_first_step_begins_again(tmp_path):
    settings = {"best_metric": "position", "callbacks": [Notes()]}
    toy.job(tmp_path / "parent", keep_every=5, **settings).fit()
    assert read_status(tmp_path / "parent").best["step"] < 15

    def fork(run_dir, dying_at=None):
        renames = itertools.count(1)
        for name in ("rename", "replace"):

            def dying(*paths, original=getattr(os, name)):  # noqa: B008
                if next(renames) == dying_at:
                    signal.raise_signal(signal.SIGKILL)
                original(*paths)

            setattr(os, name, dying)
        toy.job(run_dir, fork_from=at(tmp_path / "parent", 15), **settings).fit()

    for moment in range(1, 12):
        child = ranks.FORK.Process(target=fork, args=(tmp_path / str(moment), moment))
        child.start(), child.join()
        assert child.exitcode == -signal.SIGKILL
        toy.job(tmp_path / str(moment), fork_from=at(tmp_path / "parent", 15), **settings).fit()
        support.assert_same_run(tmp_path / str(moment), tmp_path / "parent")
        export(tmp_path / str(moment), tmp_path / "best.safetensors", "best")


def test_a_checkpoint_from_the_middle_of_a_validation_forks_too(tmp_path):
    interruptions.job(tmp_path / "straight", dict).fit()
    interruptions.interrupt(tmp_path / "parent", dict, "signal in a validation")
    interruptions.job(tmp_path / "fork", lambda: {"fork_from": tmp_path / "parent"}).fit()
    support.assert_same_run(tmp_path / "fork", tmp_path / "straight")


def cooling(step):
    return min(1, (19 - step) / 8)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (None, lambda optimizer: LambdaLR(optimizer, cooling)),
        (lambda optimizer: LambdaLR(optimizer, lambda _: 1), lambda o: LambdaLR(o, cooling)),
        (lambda optimizer: StepLR(optimizer, 100), lambda optimizer: StepLR(optimizer, 12)),
    ],
)
def test_a_cool_down_equals_the_run_that_had_its_schedule_from_the_start(tmp_path, before, after):
    toy.job(tmp_path / "parent", scheduler=before, cosine=False, max_steps=30, keep_every=10).fit()
    toy.job(tmp_path / "fork", scheduler=after, fork_from=at(tmp_path / "parent", 10)).fit()
    toy.job(tmp_path / "straight", scheduler=after).fit()
    support.assert_same_run(tmp_path / "fork", tmp_path / "straight")
    assert "length was 30 steps and is now 18" in changes(tmp_path / "fork")


@pytest.mark.parametrize("new", ["function", "callback"])
def test_a_new_schedule_applies_from_the_forks_first_step(tmp_path, new):
    constant = {"scheduler": lambda optimizer: LambdaLR(optimizer, lambda _: 1)}
    other = {"scheduler": lambda optimizer: LambdaLR(optimizer, lambda step: 1 / (1 + step))}
    before, after = (
        (constant, other) if new == "function" else ({}, {"callbacks": [CosineSchedule()]})
    )
    common = {"cosine": False, "summary_freq": 1}
    toy.job(tmp_path / "parent", **before, **common).fit()
    toy.job(tmp_path / "straight", **copy.deepcopy(after), **common).fit()
    toy.job(tmp_path / "fork", fork_from=at(tmp_path / "parent", 10), **after, **common).fit()
    fork, straight = (support.read_log(tmp_path / name)[10:] for name in ("fork", "straight"))
    assert [line["train/lr"] for line in fork] == [line["train/lr"] for line in straight]
    assert changes(tmp_path / "fork")


def halving(interval):
    return [LRSchedulerCallback(lambda optimizer: StepLR(optimizer, 1, 0.5), interval)]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda: [CosineSchedule(min_lr=0)], list),
        (lambda: [LRSchedulerCallback(lambda o: OneCycleLR(o, 0.1, total_steps=19))], list),
        (lambda: halving("step"), lambda: halving("epoch")),
        (lambda: halving("epoch"), lambda: halving("step")),
        (lambda: halving("epoch"), lambda: [CosineSchedule()]),
    ],
)
def test_nothing_is_left_of_the_parents_schedule(tmp_path, before, after):
    def settings_in(name, callbacks, **options):
        trainer = toy.job(tmp_path / name, callbacks=callbacks, cosine=False, **options)
        trainer.fit()
        rates = [line.get("train/lr") for line in support.read_log(tmp_path / name)]
        return rates[-4:], trainer.state.optimizer.param_groups[0]["betas"]

    settings_in("parent", before(), keep_every=10)
    fork = settings_in("fork", after(), fork_from=at(tmp_path / "parent", 10))
    assert fork == settings_in("straight", after())
    assert changes(tmp_path / "fork")


def test_a_resume_says_when_its_run_is_no_fork_of_what_it_is_given(parent, tmp_path):
    fork, other = tmp_path / "fork", tmp_path / "other"
    toy.job(other).fit()
    toy.job(fork, fork_from=at(parent, 5)).fit()
    for run_dir, source in [(other, parent), (fork, other), (fork, at(parent, 10))]:
        with pytest.warns(OnwardWarning, match="fork_from is ignored"):
            toy.job(run_dir, fork_from=source).fit()
    moved = shutil.copytree(parent, tmp_path / "elsewhere" / "parent")
    with warnings.catch_warnings(action="error", category=OnwardWarning):
        toy.job(fork, fork_from=at(moved, 5)).fit()


def test_a_new_validation_set_starts_its_best_afresh_under_a_new_name(tmp_path):
    toy.job(tmp_path / "parent", best_metric="validation/loss").fit()
    new = {"fork_from": tmp_path / "parent", "data": toy.Noisy(30), "max_steps": 20}
    toy.job(tmp_path / "old name", best_metric="validation/loss", **new).fit()
    assert "best validation/loss is still the one to beat" in changes(tmp_path / "old name")
    named = {"validation": {"b": toy.Noisy(9)}, "best_metric": "validation/b/loss"}
    result = toy.job(tmp_path / "new name", **named, **new).fit()
    assert (result.best_step, result.best) == (20, result.metrics["validation/b/loss"])
    assert "to beat" not in changes(tmp_path / "new name")


def examples_of(run_dir, data, fork_from=None, **settings):
    """Those of each step that this start takes."""
    steps = []

    class NewStep(Callback):
        def on_batch_start(self, run):
            steps.append([])

    def loss_fn(model, x):
        steps[-1] += x.tolist()
        return model(x)

    options = {"run_dir": run_dir, "fork_from": fork_from, "callbacks": [NewStep()]}
    toy.dial(data, loss_fn, options=options, keep_every=1, **settings).fit()
    return steps


def flat(steps):
    return [example for step in steps for example in step]


@pytest.mark.parametrize("sizes", [(4, 6, 5), (6, 4, 23), (3, 50, 1), (5, 5, 2)])
def test_other_steps_go_on_with_the_very_next_example(tmp_path, sizes):
    data = torch.arange(23)
    order = flat(examples_of(None, data, batch_size=23, max_epochs=4))
    seen, source, step = [], None, 0
    for place, size in enumerate(sizes):
        steps = examples_of(tmp_path / str(place), data, source, batch_size=size, max_epochs=4)
        assert seen + flat(steps) == order
        assert {*map(len, steps[:1])} <= {min(size, 23 - len(seen) % 23)}
        seen, step = seen + flat(steps[:2]), step + 2
        source = at(tmp_path / str(place), step)


def test_with_drop_last_no_step_is_short(tmp_path):
    data = Data(torch.arange(23), shuffle=False, drop_last=True)
    examples_of(tmp_path / "parent", data, batch_size=4, max_steps=2)
    steps = examples_of(tmp_path / "fork", data, tmp_path / "parent", batch_size=6, max_epochs=2)
    assert [(step[0], len(step)) for step in steps] == [(8, 6), (14, 6), (0, 6), (6, 6), (12, 6)]
    steps = examples_of(tmp_path / "late", data, tmp_path / "parent", batch_size=16, max_steps=3)
    assert steps == [[*range(16)]]


class Numbers(IterableDataset):
    """Shuffled anew by the global generator, both when it opens and as it goes."""

    def __init__(self, first=0):
        self.first = first

    def __iter__(self):
        left = (torch.randperm(40) + self.first).tolist()
        while left:
            yield left.pop(torch.randint(len(left), ()))


@REPLAYED
@pytest.mark.parametrize("kind", ["indexed", "stream"])
@pytest.mark.parametrize("new", ["indexed", "stream"])
def test_new_data_begins_with_its_first_example(tmp_path, kind, new):
    old = torch.arange(40) if kind == "indexed" else Numbers()
    examples_of(tmp_path / "parent", old, batch_size=4, max_steps=3)
    data = Data(Numbers(100), first_step=3) if new == "stream" else torch.arange(100, 136)
    steps = examples_of(tmp_path / "fork", data, tmp_path / "parent", batch_size=4, max_steps=5)
    steps += examples_of(tmp_path / "fork", data, batch_size=4, max_epochs=1)
    assert sorted(flat(steps)) == [*range(100, 140 if new == "stream" else 136)]
    assert "The data is new" in changes(tmp_path / "fork")


@REPLAYED
def test_a_stream_that_is_replayed_loses_no_example_to_other_steps_or_seeds(tmp_path):
    seen = flat(examples_of(tmp_path / "a", Numbers(), batch_size=4, max_steps=2))
    for name, source, size, last in [("b", "a", 3, 4), ("c", "b", 5, 6), ("c", "b", 5, 10)]:
        settings = {"batch_size": size, "seed": size, "max_steps": last}
        seen += flat(examples_of(tmp_path / name, Numbers(), tmp_path / source, **settings))
    assert sorted(seen) == [*range(40)]
    assert [fork.step for fork in read_status(tmp_path / "c").lineage] == [2, 4]


def test_a_stream_with_state_goes_on_from_its_place(tmp_path):
    def ids(name, **settings):
        stream = toy.StatefulStream(30)
        toy.job(tmp_path / name, data=stream, **settings).fit()
        return stream.examples.read

    ids("parent", max_steps=2)
    assert ids("fork", fork_from=tmp_path / "parent", batch_size=3, max_steps=3)[:6] == [
        *range(8, 14)
    ]


def test_other_examples_of_the_same_number_are_noticed(tmp_path):
    examples_of(tmp_path / "parent", torch.arange(23), batch_size=4, max_steps=2)
    examples_of(
        tmp_path / "fork", -torch.arange(23), tmp_path / "parent", batch_size=4, max_steps=3
    )
    assert "The data has other examples" in changes(tmp_path / "fork")


@pytest.mark.parametrize("sharded", [False, True])
def test_a_fork_on_two_ranks_equals_its_parent(tmp_path, sharded):
    def main(rank):
        def model():
            return shard(toy.net(), torch.device("cpu")) if sharded else toy.net()

        toy.job(tmp_path / "parent", model=model, max_steps=12).fit()
        toy.job(
            tmp_path / "fork", model=model, max_steps=12, fork_from=at(tmp_path / "parent", 5)
        ).fit()

    ranks.results(2, main)
    support.assert_same_run(tmp_path / "fork", tmp_path / "parent")


def test_frozen_parameters_come_along(tmp_path):
    def build(**more):
        model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))
        return {"model": model, **more}

    interruptions.job(tmp_path / "parent", build, save_frozen_once=True).fit()
    export(tmp_path / "parent", tmp_path / "expected")
    source = at(tmp_path / "parent", 4)
    interruptions.job(
        tmp_path / "fork", lambda: build(fork_from=source), save_frozen_once=True
    ).fit()
    shutil.rmtree(tmp_path / "parent")
    export(tmp_path / "fork", tmp_path / "found")
    found, expected = (support.load_file(tmp_path / name) for name in ("found", "expected"))
    support.assert_same_tensors(found, expected)
    assert len([*tmp_path.glob("fork/frozen/*")]) == 1


def test_a_checkpoint_that_stands_alone_brings_no_log_and_says_so(parent, tmp_path):
    alone = shutil.copytree(at(parent, 10), tmp_path / "alone")
    toy.job(tmp_path / "fork", fork_from=alone).fit()
    support.assert_same_tensors(*map(support.saved_tensors, (tmp_path / "fork", parent)))
    assert support.read_log(tmp_path / "fork") == support.read_log(parent)[-5:]
    assert "lines of the log" in changes(tmp_path / "fork")
    toy.job(tmp_path / "fork").fit()  # Its resume finds nothing amiss.


def test_a_state_that_was_saved_by_hand_goes_on_at_its_step(tmp_path):
    def trainer(steps, **options):
        def build():
            model = nn.Linear(4, 4)
            optimizer = torch.optim.Adam(model.parameters())
            return {
                "model": model,
                "optimizer": optimizer,
                "scheduler": StepLR(optimizer, 3),
                **options,
            }

        return interruptions.job(None, build, max_steps=steps)

    (first := trainer(5)).fit()
    first.state.save_checkpoint(tmp_path / "state")
    (fork := trainer(12, fork_from=tmp_path / "state")).fit()
    (straight := trainer(12)).fit()
    support.assert_same_tensors(fork.state.model.state_dict(), straight.state.model.state_dict())


def test_a_stop_by_a_callback_is_the_parents_alone(tmp_path):
    toy.job(tmp_path / "parent", callbacks=[toy.At(3, lambda run: run.stop())]).fit()
    assert toy.job(fork_from=tmp_path / "parent").fit().step == 18
    stop = StopCriterionConf(metric="train/loss", patience=0, freq=4)
    toy.job(tmp_path / "stopped", stop=stop).fit()
    assert toy.job(fork_from=tmp_path / "stopped", stop=stop).fit().step == 4


def test_a_second_fit_without_a_folder_goes_on_and_doesnt_fork_again(parent):
    trainer = toy.job(fork_from=at(parent, 5), data=(data := toy.Noisy()))
    trainer.fit()
    read = len(data.read)
    assert trainer.fit().step == 18 and len(data.read) == read


def test_milestones_outlast_pruning_and_the_key(tmp_path):
    toy.job(tmp_path, keep_every=4, keep_checkpoints=1, max_steps=9, cosine=False).fit()
    toy.job(tmp_path, keep_checkpoints=1, cosine=False).fit()
    assert support.checkpoint_steps(tmp_path) == [4, 8, 18]


def test_a_refused_resume_points_to_forks(parent):
    with pytest.raises(CheckpointError, match="the seed was 0 and is now 1.*fork_from"):
        toy.job(parent, seed=1).fit()


def test_bad_sources_are_refused_and_nothing_is_changed(parent, tmp_path):
    export(parent, weights := tmp_path / "weights.safetensors")
    (link := tmp_path / "link").symlink_to(parent)
    before, fork = support.files_in(parent), tmp_path / "fork"
    for run_dir in (parent, link, parent / "inner"):
        for source in (parent, at(parent, 5), parent / "checkpoints"):
            with pytest.raises(InputError, match="never changes its parent"):
                toy.job(run_dir, fork_from=source)
    for source, message in [(at(parent, 7), "doesn't exist"), (weights, "init_from")]:
        with pytest.raises(CheckpointError, match=message):
            toy.job(fork, fork_from=source).fit()
    with pytest.raises(CheckpointError, match="doesn't fit.*init_from"):
        toy.job(fork, fork_from=parent, model=lambda: toy.net(9)).fit()
    with pytest.raises(InputError, match="must be the path"):
        toy.job(fork, fork_from=5)
    assert support.files_in(parent) == before and {*support.files_in(fork)} <= {".lock"}


def test_a_fork_overwrites_no_history(parent, tmp_path):
    with pytest.raises(toy.Crash):
        toy.job(tmp_path / "used", summary_freq=1, callbacks=[toy.At(3, toy.crash)]).fit()
    toy.job(tmp_path / "fork", fork_from=at(parent, 5)).fit()
    shutil.rmtree(tmp_path / "fork" / "checkpoints")
    for name in ("used", "fork"):
        with pytest.raises(CheckpointError, match="would overwrite"):
            toy.job(tmp_path / name, fork_from=parent).fit()
    with pytest.raises(CheckpointError, match="Give fork_from again"):
        toy.job(tmp_path / "fork").fit()


def test_a_step_to_skip_that_is_past_is_named(parent):
    with pytest.warns(OnwardWarning, match="skip_steps has 7, but .* after step 10"):
        toy.job(fork_from=at(parent, 10), skip_steps=[7, 12]).fit()


def test_a_yaml_run_is_forked_from_its_own_config(job):  # noqa: F811
    forked.onward("train", job, "run_dir=base", "training.keep_every=2")
    source = "fork_from=base/checkpoints/step-000000002"
    forked.onward("train", "base", "run_dir=same", source)
    support.assert_same_run("same", "base")
    printed = forked.onward("train", "base", "run_dir=other", source, "optimizer.lr=0.5")
    assert "lr from 0.001 to 0.5" in printed and "Warning" not in printed
    assert "lr from 0.001 to 0.5" in forked.onward("status", "other")


def test_lightnings_run_goes_on_as_it_would_have(tmp_path):
    import lightning

    x = torch.randn(48, 4)

    def parts():
        torch.manual_seed(0)
        optimizer = torch.optim.Adam((model := nn.Linear(4, 4)).parameters(), lr=0.05)
        return model, optimizer, StepLR(optimizer, 3, 0.5)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.adam, self.schedule = parts()

        def training_step(self, batch):
            return interruptions.squared_error(self.net, batch)

        def configure_optimizers(self):
            return [self.adam], [{"scheduler": self.schedule, "interval": "step"}]

    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        tmp_path, "{step}", every_n_train_steps=5, save_top_k=-1
    )
    quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
    theirs = lightning.Trainer(max_steps=12, callbacks=[saving], **quiet)
    theirs.fit(module := Module(), torch.utils.data.DataLoader(x, 4))

    def start(*callbacks):
        model, optimizer, scheduler = parts()
        state, data = TrainState(model, optimizer, scheduler=scheduler), Data(x, shuffle=False)
        conf = TrainingConf(max_steps=12, batch_size=4, device="cpu")
        options = {"run_dir": tmp_path / "fork", "fork_from": tmp_path / "step=5.ckpt"}
        Trainer(
            state, interruptions.squared_error, data, conf, callbacks=callbacks, **options
        ).fit()
        return model

    with pytest.raises(toy.Crash):
        start(toy.At(8, toy.crash))
    support.assert_same_tensors(start().state_dict(), module.net.state_dict())
    assert "Not brought along: " in changes(tmp_path / "fork")
    assert read_status(tmp_path / "fork").attempts[-1].steps_confirmed == 3
