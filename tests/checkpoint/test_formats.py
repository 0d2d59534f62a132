"""What each released format wrote still opens, whole.

`PYTHONPATH=tests python tests/checkpoint/test_formats.py` writes the fixture of the current format.
Never rewrite the fixture of a released one, nor change the job below.
"""

import shutil
import signal
from contextlib import nullcontext
from pathlib import Path

import pytest
import ranks
import support
import torch
import toy
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DistributedSampler

from onward import (
    Callback,
    Data,
    StopCriterionConf,
    Trainer,
    TrainingConf,
    TrainState,
    WeightAverage,
    setup,
)
from onward.callbacks import CosineSchedule, MetricCallback
from onward.checkpoint.manifest import FORMAT
from onward.distributed.fsdp import shard
from onward.errors import CheckpointError, OnwardWarning
from onward.metrics import MeanAbsoluteError
from onward.weights import describe, export, load_weights

FIXTURES = Path(__file__).parents[1] / "fixtures"
VERSIONS = range(1, FORMAT + 1)


class Preempt(Callback):
    def __init__(self, step=5):
        self.step = step

    def on_step_end(self, run):
        if run.step == self.step:
            signal.raise_signal(signal.SIGTERM)


def loss_fn(model, x):
    prediction, target = model(x), x.sum(1, keepdim=True)
    return {"loss": (prediction - target).square().mean(), "outputs": (prediction, target)}


def network():
    return nn.Sequential(nn.Linear(2, 3), nn.Dropout(0.25), nn.Linear(3, 1)).double()


def fit(run_dir, *callbacks, seed=0, sampler=False, frozen=False, **settings):
    cadences = {"summary_freq": 3, "rec_validation_freq": 2, "keep_checkpoints": 1} | settings
    conf = TrainingConf(
        max_steps=10, batch_size=2, grad_agg_freq=2, device="cpu", seed=seed, **cadences
    )
    device = setup(conf)
    model = shard(network(), device)
    model[0].requires_grad_(not frozen)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    data = torch.arange(22.0).double().view(11, 2).sin()
    return Trainer(
        TrainState(model, optimizer, average=WeightAverage(model, 0.5)),
        loss_fn,
        Data(data, order=DistributedSampler(data)) if sampler else data,
        conf,
        run_dir=run_dir,
        validation=data,
        callbacks=[CosineSchedule(), MetricCallback(MeanAbsoluteError(), "mae"), *callbacks],
        stop=StopCriterionConf(metric="validation/mae", freq=2),
    ).fit()


@pytest.mark.parametrize("kind", ["run", "sharded-run"])
@pytest.mark.parametrize("version", VERSIONS)
def test_a_run_resumes_to_the_result_that_its_own_release_reached(tmp_path, version, kind):
    fixture = FIXTURES / f"format-{version}"
    run_dir = shutil.copytree(fixture / kind, tmp_path / "run")
    fit(run_dir)
    export(run_dir, tmp_path / "weights")
    # Not bit for bit: the fixture comes from another machine.
    torch.testing.assert_close(
        load_file(tmp_path / "weights"), load_file(fixture / "final.safetensors")
    )
    torch.testing.assert_close(support.read_log(run_dir), support.read_log(fixture))


def test_a_run_with_frozen_files_resumes_to_the_result_that_its_own_release_reached(tmp_path):
    fixture = FIXTURES / "format-2" / "frozen-once"
    run_dir = shutil.copytree(fixture / "run", tmp_path / "run")
    fit(run_dir, frozen=True, save_frozen_once=True)
    final = load_file(fixture / "final.safetensors")
    export(run_dir, tmp_path / "weights")
    torch.testing.assert_close(load_file(tmp_path / "weights"), final)
    torch.testing.assert_close(support.read_log(run_dir), support.read_log(fixture))
    # The fingerprints are part of the format: the stored tensors are known again.
    assert [*describe(run_dir).frozen_files] == [
        run_dir / "frozen" / file.name for file in (fixture / "run" / "frozen").iterdir()
    ]
    export(run_dir, tmp_path / "trained", trainable=True)
    assert load_file(tmp_path / "trained").keys() == {"2.weight", "2.bias"}


def test_a_run_that_began_in_format_1_exports_what_it_once_trained(tmp_path):
    run_dir = shutil.copytree(FIXTURES / "format-1" / "run", tmp_path / "run")
    fit(run_dir, toy.At(6, lambda run: run.state.model[0].requires_grad_(False)))
    with pytest.warns(OnwardWarning, match="doesn't record what its run began with"):
        export(run_dir, tmp_path / "trained", trainable=True)
    assert load_file(tmp_path / "trained").keys() == network().state_dict().keys()


def test_a_run_of_format_1_goes_on_with_the_shares_of_its_distributed_sampler(tmp_path):
    fixture = FIXTURES / "format-1" / "with-sampler"
    run_dir = shutil.copytree(fixture / "run", tmp_path / "run")

    def main(rank):
        with pytest.warns(OnwardWarning, match="order differs") if rank == 0 else nullcontext():
            with pytest.raises(SystemExit):
                fit(run_dir, Preempt(7), sampler=True)
            fit(run_dir, sampler=True)

    ranks.results(2, main)
    torch.testing.assert_close(support.read_log(run_dir), support.read_log(fixture))


@pytest.mark.parametrize("version", VERSIONS)
def test_a_run_is_refused_with_another_seed(tmp_path, version):
    run_dir = shutil.copytree(FIXTURES / f"format-{version}" / "run", tmp_path / "run")
    with pytest.raises(CheckpointError, match=r"resumed: the seed was 0 and is now 1\. "):
        fit(run_dir, seed=1)


@pytest.mark.parametrize("version", VERSIONS)
def test_an_export_loads_with_its_record(version):
    file = FIXTURES / f"format-{version}" / "final.safetensors"
    assert load_weights(network(), file).iterations == describe(file).stats.iterations == 10


def write_fixture(folder):
    folder.mkdir(parents=True)
    ranks.outcomes(2, lambda rank: fit(folder / "sharded-run", Preempt()))
    write_run(folder)
    write_run(folder / "frozen-once", frozen=True, save_frozen_once=True)


def write_run(folder, **options):
    with pytest.raises(SystemExit):
        fit(folder / "run", Preempt(), **options)
    fit(folder / "straight", **options)
    export(folder / "straight", folder / "final.safetensors")
    shutil.copy(folder / "straight" / "metrics.jsonl", folder)
    shutil.rmtree(folder / "straight")


if __name__ == "__main__":
    write_fixture(FIXTURES / f"format-{FORMAT}")
