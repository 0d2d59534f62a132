"""Training on device meshes, against the single process and the unbroken run."""

import gc
import io
import json
import os
import signal
import sys
import time
import warnings
import weakref
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from datetime import timedelta
from functools import partial

import pytest
import ranks
import support
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
import toy
from as_on_a_gpu import take_the_gpus_paths
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.utils.data import DistributedSampler

from onward import Callback, Data, Trainer, TrainingConf, TrainState, WeightAverage, setup
from onward.callbacks import MetricCallback
from onward.cli import main as onward
from onward.distributed.mesh import data_group, data_world
from onward.errors import InputError, NonFiniteError, OnwardWarning
from onward.metrics import Metric
from onward.torchutil.private import timeout_of
from onward.weights import export

close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def grid(*shape):
    setup(TrainingConf(device="cpu"))
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))


class Count(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("seen", 0, reduce="sum")

    def update(self, logits, targets):
        self.seen += len(targets)

    def compute(self):
        return {"value": self.seen}


class Speller(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters, self.norm = nn.Embedding(8, 4), nn.LayerNorm(4)
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)
        self.plain, self.head = nn.Linear(4, 4), nn.Linear(4, 8)

    def forward(self, letters):
        hidden = self.down(self.up(self.norm(self.letters(letters))).tanh())
        return self.head(F.dropout(self.plain(hidden), 0.2, self.training))


def laid_out(layout):
    """The model and its data_mesh."""
    mesh = None if layout == "whole" else grid(2, 2)
    torch.manual_seed(0)
    model = Speller()
    if "tp" in layout:
        plan = {
            "letters": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
            "norm": SequenceParallel(),
            "up": ColwiseParallel(input_layouts=Shard(1)),
            "down": RowwiseParallel(),
            "head": ColwiseParallel(use_local_output=False),
        }
        parallelize_module(model, mesh["tp"], plan)
        mesh = mesh["dp"]
    if "sdp" in layout:
        fully_shard(model, mesh=mesh)
    return model, None if layout == "hsdp" else mesh


class Watcher(Callback):
    def __init__(self, count):
        self.count, self.total = count, torchmetrics.SumMetric()

    def on_before_update(self, run):
        run.log(norm=run.update.gradient_norm, mean=run.update.loss)
        if run.step == 1 and run.rank == run.world_size - 1:
            run.skip()

    def on_validation_start(self, run):
        self.total.reset()

    def on_validation_step(self, run, batch, outputs):
        self.total.update(batch.sum())

    def on_validation_end(self, run, metrics):
        metrics["letters"] = self.total.compute().item()

    def on_fit_end(self, run):
        run.log(trained_on=self.count.compute()["value"], images=run.state.record.image_samples)
        for name in ("up", "plain"):
            run.log_histogram(name, getattr(run.state.model, name).weight)


def job(run_dir, layout, *callbacks):
    """Its epochs end with a step of one batch, and its validation with a round of one."""
    settings = {"batch_size": 2, "grad_agg_freq": 4, "max_steps": 5, "grad_clip_max_norm": 0.5}
    cadences = {"summary_freq": 3, "rec_validation_freq": 4, "save_network_freq": 2}
    conf = TrainingConf(device="cpu", save_in_background=False, **settings, **cadences)
    setup(conf)
    model, data_mesh = laid_out(layout)
    count = Count()

    def loss_fn(model, words):
        logits, targets = model(words[:, :-1]).flatten(0, 1), words[:, 1:].flatten()
        with loss_parallel() if "tp" in layout else nullcontext():
            loss = F.cross_entropy(logits, targets, ignore_index=0)
        figures = {"size": logits.square().mean(), "num_images": len(words)}
        if model.training and "sdp" not in layout:  # which would count its dummy passes
            count.update(logits, words)
        return {
            "loss": loss,
            "weight": targets.count_nonzero(),
            "outputs": (logits, targets),
        } | figures

    words = torch.randint(8, (22, 5), generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, foreach=True)
    state = TrainState(model, optimizer, average=WeightAverage(model, 0.5), extras={"count": count})
    confusion = torchmetrics.StatScores("multiclass", num_classes=8)
    metrics = [MetricCallback(Count(), "count"), MetricCallback(confusion, "scores")]
    return Trainer(
        state,
        loss_fn,
        words[:17],
        conf,
        run_dir=run_dir,
        validation=words[17:],
        callbacks=[Watcher(count), *metrics, *callbacks],
        data_mesh=data_mesh,
    )


def assert_like_one_process(run_dir, single, *, but=()):
    logs = [support.read_log(folder) for folder in (run_dir, single)]
    close(*([{k: v for k, v in line.items() if k not in but} for line in log] for log in logs))
    for which in ("newest", "average"):
        files = [folder.with_suffix(".safetensors") for folder in (run_dir, single)]
        for folder, file in zip((run_dir, single), files, strict=True):
            export(folder, file, which)
        close(*map(load_file, files))
    counts = [
        [file.read_text().split('"counts"')[1].split("]")[0] for file in sorted(found)]
        for found in (folder.glob("results/histograms/*/*") for folder in (run_dir, single))
    ]
    assert counts[0] == counts[1] and len(counts[0]) == 2


SQUARES = ["fsdp_tp", "hsdp", "tp_replicas"]


class Killer(Callback):
    """At the end of step 3, it begins the next job. The last one is killed, and so are all."""

    def __init__(self, folder, layouts):
        self.folder, self.layouts = folder, layouts

    def on_step_end(self, run):
        if run.step == 3:
            begin_all(self.folder, self.layouts)


def begin_all(folder, layouts):
    if not layouts:
        dist.barrier()
        time.sleep(0.2)  # so that no rank sees another die first
        os.kill(os.getpid(), signal.SIGKILL)
    job(folder / f"killed_{layouts[0]}", layouts[0], Killer(folder, layouts[1:])).fit()


def test_meshes_agree_with_one_process_and_resume_exactly(tmp_path):
    single = job(tmp_path / "single", "whole")
    single.fit()
    words = torch.arange(25).view(5, 5) % 8
    expected = single.predict(words), single.replay(4)

    def first(rank):
        warnings.simplefilter("error", OnwardWarning)
        begin_all(tmp_path, SQUARES)

    def second(rank):
        warnings.simplefilter("error", OnwardWarning)
        for layout in SQUARES:
            assert rank or support.checkpoint_steps(tmp_path / f"killed_{layout}") == [2]
            job(tmp_path / f"killed_{layout}", layout).fit()
        for layout in SQUARES:
            trainer = job(tmp_path / layout, layout)
            trainer.fit()
            if layout == "fsdp_tp":
                close(trainer.predict(words), expected[0])
                replay = trainer.replay(4)
                assert replay.matches and not replay.differences
                assert [b.indices for b in replay.batches] == [
                    b.indices for b in expected[1].batches
                ]
                close(replay.gradient_norms, expected[1].gradient_norms)

    assert ranks.outcomes(4, first) == [None] * 4
    ranks.results(4, second)
    for layout in SQUARES:
        support.assert_same_run(tmp_path / f"killed_{layout}", tmp_path / layout)
        but = ["trained_on"] * ("sdp" in layout)
        assert_like_one_process(tmp_path / layout, tmp_path / "single", but=but)


class Branches(nn.Module):
    """`rare` serves only the batch with the example 2, and `idle` none."""

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.BatchNorm1d(4), nn.Linear(4, 6), nn.Linear(6, 1)
        self.rare, self.idle = nn.Linear(4, 6), nn.Linear(4, 6)

    def forward(self, x, ids):
        hidden = self.up(self.norm(x) if len(x) > 1 else x)
        return self.down((hidden + self.rare(x) if 2 in ids else hidden).tanh())


def branches(mesh, seed=0):
    torch.manual_seed(seed)
    model = Branches()
    if mesh is not None:
        plan = {name: ColwiseParallel() for name in ("up", "rare", "idle")}
        parallelize_module(model, mesh["tp"], plan | {"down": RowwiseParallel()})
    return model


def squared_error(model, batch):
    x, y, ids = batch
    return {"loss": F.mse_loss(model(x, ids).float(), y), "ids": ids.double().square().mean()}


def small(mesh, data=None, loss_fn=squared_error, *, model=None, options=None, **settings):
    """A trainer without noise of its own."""
    model = branches(mesh) if model is None else model
    settings = {"batch_size": 2, "grad_agg_freq": 2, "max_steps": 4} | settings
    options = {"data_mesh": mesh and mesh["dp"], **(options or {})}
    state = TrainState(model, torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1))
    data = toy.Noisy(10) if data is None else data
    return Trainer(state, loss_fn, data, TrainingConf(device="cpu", **settings), **options)


def outcome(trainer):
    metrics = trainer.fit().metrics
    return metrics, [*map(whole, trainer.state.model.parameters())]


def with_holes(model, batch):
    """The batch with the example 0 has no weight, and the one with 5 spoils its step."""
    loss, ids = squared_error(model, batch)["loss"], batch[2]
    spoilt = loss * torch.nan if 0 in ids or 5 in ids else loss
    return {"loss": spoilt, "weight": torch.tensor(0 if 0 in ids else 3)}


def cases(mesh):
    """Each is a small trainer whose outcome doesn't depend on the mesh."""
    examples, rank = toy.Noisy(10), mesh and mesh["dp"].get_local_rank()
    place = {"num_replicas": 2, "rank": rank} if mesh else {"num_replicas": 1, "rank": 0}
    in_order = Data(examples, shuffle=False)
    yield small(mesh, grad_clip_max_norm=0.1, options={"validation": toy.Stream(5)})
    yield small(mesh, toy.Stream(10))
    yield small(mesh, Data(examples, order=DistributedSampler(examples, **place)))
    yield small(mesh, in_order, with_holes, on_nonfinite="skip")
    with pytest.MonkeyPatch.context() as patch:
        take_the_gpus_paths(patch)
        yield small(mesh, in_order, with_holes, max_steps=1, grad_clip_max_norm=0.1)
    # Each replica begins with other weights, and the first one's count.
    yield small(mesh, model=branches(mesh, seed=dist.get_rank() if mesh else 0))


def check_the_cases(mesh, expected):
    for trainer, (metrics, weights) in zip(cases(mesh), expected, strict=True):
        found, trained = outcome(trainer)
        # Its running statistics have seen the first replica's batches only.
        close(found | {"validation/loss": 0}, metrics | {"validation/loss": 0})
        close(trained, weights)
        means = [None] * 4
        dist.all_gather_object(means, trainer.state.model.norm.running_mean.tolist())
        assert means == means[:1] * 4


def in_float16(mesh):
    return outcome(small(mesh, amp=True, amp_dtype="float16", amp_init_scale=2.0**17))


def check_partial_results(mesh, expected):
    def in_terms(model, batch):
        loss = DTensor.from_local(squared_error(model, batch)["loss"], mesh["tp"], [Replicate()])
        ids = DTensor.from_local(batch[2].double().square().mean() / 2, mesh["tp"], [Partial()])
        return {"loss": loss, "ids": ids}

    close(outcome(small(mesh, toy.Stream(10), in_terms)), expected)


def check_what_is_noticed(mesh, rank):
    class ByRank(toy.Noisy):
        def __getitem__(self, index):
            return super().__getitem__((index + (rank == 3)) % 10)

    def on_a_part(model, batch):
        return model.up(batch[0]).square().mean()

    def with_a_gain(model, batch):
        return model.down(model.up(batch[0]) * model.gain).square().mean()

    gained, counting = branches(mesh), branches(mesh)
    gained.gain = nn.Parameter(torch.ones(3))
    counting.register_buffer("heads", torch.tensor([rank % 2]))
    for trainer, message in [
        (small(mesh, ByRank()), r"ranks \[2, 3\] share a model, but got different examples"),
        (small(mesh, toy.Noisy(10 + rank % 2)), r"\[10, 11, 10, 11\] examples"),
        (small(mesh, toy.Stream(first=rank)), "must read the same stream"),
        (small(mesh, loss_fn=on_a_part), "different losses"),
        (
            small(mesh, loss_fn=with_a_gain, model=gained),
            r"gradients for a parameter of shape \[3\]",
        ),
        (small(mesh, model=counting), r"buffer of shape \[1\]"),
    ]:
        with pytest.raises(InputError, match=message):
            trainer.fit()
    with pytest.raises(NonFiniteError, match="step 2, on the examples with indices 4, 5"):
        small(mesh, Data(toy.Noisy(10), shuffle=False), with_holes).fit()

    model, conf = Branches(), TrainingConf(device="cpu")
    early = TrainState(model, torch.optim.SGD(model.parameters()))
    parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    searching = TrainState(model, torch.optim.LBFGS(model.parameters()))
    for state, message in [(early, "optimizer after parallelize_module"), (searching, "L-BFGS")]:
        with pytest.raises(InputError, match=message):
            Trainer(state, squared_error, toy.Noisy(), conf, data_mesh=mesh["dp"])
    with pytest.raises(InputError, match="rank_invariant"):
        small(mesh, rank_invariant=True)


def counted(run_dir, mesh, steps, data=None):
    """Trains to `steps`, and returns how many examples its metric has seen since the first."""
    model, count = branches(mesh), Count()

    def loss_fn(model, batch):
        count.update(None, batch[2])
        return squared_error(model, batch)

    state = TrainState(model, torch.optim.SGD(model.parameters(), lr=0.1), extras={"count": count})
    conf = TrainingConf(device="cpu", batch_size=2, grad_agg_freq=4, max_steps=4, summary_freq=4)
    leave = toy.At(steps, lambda run: steps < 4 and signal.raise_signal(signal.SIGTERM))
    options = {"run_dir": run_dir, "callbacks": [leave], "data_mesh": mesh and mesh["dp"]}
    with pytest.raises(SystemExit) if steps < 4 else nullcontext():
        Trainer(state, loss_fn, data or toy.Stream(40), conf, **options).fit()
    return count.compute()["value"]


def check_changes_of_layout(folder, mesh, rank):
    turned = init_device_mesh("cpu", (2, 2), mesh_dim_names=("tp", "dp"))
    with redirect_stdout(said := io.StringIO()), redirect_stderr(said):
        for steps, layout in enumerate([mesh, None, turned, mesh], 1):
            assert counted(folder / "moved", layout, steps, toy.StatefulStream(40)) == 8 * steps
    notice = "may differ: the size of data_mesh was not set and is now 2; the model's layout was"
    assert rank or notice in " ".join(said.getvalue().split())

    def own_stream(mesh):
        return toy.StatefulStream(20, first=100 * mesh["dp"].get_local_rank())

    for steps, layout in [(2, mesh), (4, turned)]:
        counted(folder / "own_moved", layout, steps, own_stream(layout))
    counted(folder / "own", mesh, 4, own_stream(mesh))


def check_the_groups(mesh):
    """Earlier Trainers have made them."""
    small(mesh, collective_timeout_minutes=7)
    groups = data_world().group, data_group(), mesh["tp"].get_group()
    assert {*map(timeout_of, groups)} == {timedelta(minutes=7)}
    ours = [*map(weakref.ref, groups[:2])]
    del groups
    dist.barrier()
    dist.destroy_process_group()
    gc.collect()
    assert [group() for group in ours] == [None, None]
    assert Count().compute() == {"value": 0}


def test_replicas_of_a_tensor_parallel_model(tmp_path):
    expected, halved = [*map(outcome, cases(None))], in_float16(None)
    assert expected[3][0]["train/skipped_steps"] and halved[0]["train/skipped_steps"]
    counted(tmp_path / "single", None, 4, toy.StatefulStream(40))

    def main(rank):
        warnings.simplefilter("error", OnwardWarning)
        mesh = grid(2, 2)
        check_the_cases(mesh, expected)
        close(in_float16(mesh), halved, rtol=1e-2, atol=1e-2)
        check_partial_results(mesh, expected[1])
        check_what_is_noticed(mesh, rank)
        check_changes_of_layout(tmp_path, mesh, rank)
        check_the_groups(mesh)

    ranks.results(4, main)
    close(support.read_log(tmp_path / "moved"), support.read_log(tmp_path / "single"))
    close(support.read_log(tmp_path / "own_moved"), support.read_log(tmp_path / "own"))


def command(words, code=0):
    sys.argv = ["onward", *words.split()]
    with pytest.raises(SystemExit) as end:
        onward()
    assert end.value.code == code


def test_a_job_has_its_data_mesh_and_says_that_it_needs_ranks(tmp_path, monkeypatch):
    (tmp_path / "meshed.py").write_text(RECIPE)
    (tmp_path / "job.yaml").write_text(JOB)
    monkeypatch.chdir(tmp_path)

    def main(rank):
        command("train job.yaml")
        with redirect_stdout(said := io.StringIO()):
            command("evaluate run --json --batches 1 --warmup 0")
            command("replay run 2 --json")
        return [*map(json.loads, said.getvalue().splitlines())]

    (scores, replay), silent = ranks.results(2, main)
    assert scores["validation/loss"] == support.read_log("run")[-1]["validation/loss"]
    assert replay["matches"] and not silent

    def alone(rank):
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        with redirect_stderr(said := io.StringIO()):
            command("evaluate run", code=1)
        return said.getvalue()

    assert "start them with --ranks" in ranks.results(1, alone)[0]


RECIPE = """
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from onward import Job, TrainState

def build(config, place):
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    model = torch.nn.Linear(4, 4, device="meta")
    parallelize_module(model, mesh["tp"], ColwiseParallel(output_layouts=Replicate()))
    state, x = TrainState(model, torch.optim.SGD(model.parameters(), lr=0.1)), torch.randn(8, 4)
    loss_fn = lambda model, x: (model(x) - x).square().mean()
    return Job(state, loss_fn, x, validation=x, data_mesh=mesh["dp"])
"""
JOB = """
build: meshed.build
run_dir: run
training: {max_steps: 2, batch_size: 4, device: cpu}
"""
