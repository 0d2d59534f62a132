"""FSDP2 with its shards offloaded to the CPU."""

from unittest import mock

import ranks
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from onward import Trainer, TrainingConf, TrainState, setup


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
