"""FSDP2 with its shards offloaded to the CPU."""

import signal
from contextlib import suppress
from unittest import mock

import ranks
import support
import torch
import toy
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from onward import Trainer, TrainingConf, TrainState, setup
from onward.weights import export


def test_offloaded_shards_are_not_moved_to_their_meshs_device():
    """The meta device stands in for a GPU."""

    def main(rank):
        setup(TrainingConf(device="cpu"))
        model = fully_shard(nn.Linear(2, 2), offload_policy=CPUOffloadPolicy(pin_memory=False))
        state = TrainState(model, torch.optim.SGD(model.parameters()))
        with mock.patch.object(DeviceMesh, "device_type", "meta"):
            trainer = Trainer(state, print, [1, 2], TrainingConf(max_steps=1))
        return trainer.device.type, model.weight.to_local().device.type

    assert ranks.results(2, main) == [("meta", "cpu")] * 2


def offloaded():
    with torch.device("meta"):
        model = toy.net(7)
    for part in (model[0], model):
        fully_shard(part, offload_policy=CPUOffloadPolicy(pin_memory=False))
    return model


def job(run_dir, model, until=None):
    leave = toy.At(until, lambda run: signal.raise_signal(signal.SIGTERM))
    with suppress(SystemExit):
        toy.job(run_dir, model=model, callbacks=[leave], grad_clip_max_norm=0.5, max_steps=7).fit()


def test_offloading_agrees_with_one_process_and_resumes_exactly(tmp_path):
    def main(rank):
        job(tmp_path / "straight", offloaded)
        for until in (3, None):
            job(tmp_path / "resumed", offloaded, until)

    job(single := tmp_path / "single", lambda: toy.net(7))
    ranks.results(2, main)
    support.assert_same_run(tmp_path / "resumed", straight := tmp_path / "straight")
    torch.testing.assert_close(
        support.read_log(straight), support.read_log(single), rtol=0, atol=1e-5
    )
    for folder in (straight, single):
        export(folder, folder / "average.safetensors", "average")
    torch.testing.assert_close(
        *(load_file(it / "average.safetensors") for it in (straight, single))
    )
