"""How long the ranks wait for each other."""

from datetime import timedelta

import pytest
import ranks
import support
import torch
import torch.distributed as dist
from torch import nn

from onward import TrainingConf, setup
from onward.distributed import World
from onward.distributed.fsdp import shard


def minutes_of(group):
    return group._get_backend(torch.device("cpu")).options._timeout / timedelta(minutes=1)


@pytest.mark.parametrize(
    ("users", "key", "expected"), [(None, None, 30), (None, 7, 7), (360, None, 360), (360, 7, 7)]
)
def test_every_group_has_the_same_timeout(users, key, expected):
    def main(rank):
        if users:
            dist.init_process_group("gloo", timeout=timedelta(minutes=users))
            World.on_host("earlier")
        device = setup(TrainingConf(device="cpu", collective_timeout_minutes=key))
        mesh = shard(nn.Linear(2, 2), device).weight.device_mesh
        groups = [dist.group.WORLD, mesh.get_group()]
        return [*map(minutes_of, groups + [World.on_host(n).group for n in ("earlier", "later")])]

    assert ranks.results(2, main) == [[expected] * 4] * 2


@pytest.mark.parametrize("on_host", [False, True])
def test_a_rank_gives_up_on_one_that_never_comes(on_host, tmp_path):
    def main(rank):
        dist.init_process_group("gloo", timeout=timedelta(hours=6))
        world = World.on_host() if on_host else World()
        setup(TrainingConf(device="cpu", collective_timeout_minutes=0.002))
        if rank == 1:
            return support.wait_until((tmp_path / "gave up").exists)
        try:
            return world.any(True)
        finally:
            (tmp_path / "gave up").touch()

    assert "Timed out" in str(ranks.outcomes(2, main)[0])
