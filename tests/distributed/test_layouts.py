"""Data and models that the user has already divided between the ranks."""

import copy
import warnings

import pytest
import ranks
import torch
import toy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DistributedSampler, Subset

from onward import Data, TrainingConf, setup
from onward.errors import InputError, OnwardWarning


def steps_of(data, **settings):
    """The examples that this rank had in each step of two epochs."""
    seen = {}

    def loss_fn(model, x):
        seen.setdefault(trainer.state.step, []).extend(x.tolist())
        return model(x)

    trainer = toy.dial(data, loss_fn, batch_size=2, grad_agg_freq=6, max_epochs=2, **settings)
    trainer.fit()
    return seen


class OnlyEven(DistributedSampler):
    """Shares out another order than its parent, from a generator that it holds."""

    def __iter__(self):
        self.generator.manual_seed(self.epoch)
        evens = 2 * torch.randperm(len(self.dataset) // 2, generator=self.generator)
        return iter(evens[self.rank :: self.num_replicas].tolist())

    generator = torch.Generator()


def at_epoch(sampler, epoch):
    sampler.set_epoch(epoch)
    return sampler


@pytest.mark.parametrize("size", [2, 3])
def test_a_distributed_sampler_gives_its_whole_order_once(size):
    x = torch.arange(32)
    samplers = {
        "shuffled": lambda **place: DistributedSampler(x, seed=5, **place),
        "in order": lambda **place: DistributedSampler(x, shuffle=False, **place),
        "subclass": lambda **place: OnlyEven(x, **place),
    }

    def main(rank):
        setup(TrainingConf(device="cpu"))
        found = {name: steps_of(Data(x, order=make())) for name, make in samplers.items()}
        found["lambda"] = steps_of(Data(x, order=lambda e: at_epoch(samplers["shuffled"](), e)))
        listed = Data(x.tolist(), order=samplers["shuffled"]())
        assert steps_of(listed, num_workers=1) == found["lambda"] == found["shuffled"]
        trainer = toy.dial(x, lambda model, batch: batch.double().mean(), batch_size=5)
        assert trainer.validate(listed)["validation/loss"] == pytest.approx(15.5)
        return found

    found = ranks.results(size, main)
    for name, make in samplers.items():
        orders = [[*at_epoch(make(num_replicas=1, rank=0), epoch)] for epoch in (0, 1)]
        steps = [order[at : at + 12] for order in orders for at in range(0, len(order), 12)]
        for step, expected in enumerate(steps):
            together = [index for rank in found for index in rank[name].get(step, [])]
            assert sorted(together) == sorted(expected)
        assert len(found[0][name]) == len(steps)


def test_data_that_differs_between_the_ranks_is_refused_or_warned_of():
    def main(rank):
        setup(TrainingConf(device="cpu"))
        x = torch.arange(32)
        for data, message in [
            (Data(x, order=lambda epoch: [*DistributedSampler(x)]), "own share.*order=sampler"),
            (Data(x, order=range(5 + rank)), "own share"),
            (x[rank:], r"\[32, 31\] examples"),
        ]:
            with pytest.raises(InputError, match=message):
                steps_of(data)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            steps_of(Data(x, order=x.roll(rank)))
            steps_of(Subset(x, range(rank, 32, 2)))
        return [str(w.message)[:13] for w in said if w.category is OnwardWarning]

    assert ranks.results(2, main) == [["order differs", "Each rank has"], []]


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def trainer_of(model, data_mesh=None):
    x = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
    settings = {"lr": 0.1, "batch_size": 2, "grad_agg_freq": 4, "max_steps": 3}
    settings |= {"options": {"data_mesh": data_mesh}}
    return toy.dial(x, lambda m, b: (m(b) - b).square().mean(), model=model, **settings)


def in_parallel(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def in_both(*shape):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "model"))
    return fully_shard(in_parallel(net(), mesh["model"]), mesh=mesh["data"])


def test_a_layout_that_doesnt_fit_the_data_is_refused_and_the_others_are_right():
    def ignored_by_fsdp():
        model = nn.Sequential(in_parallel(net(), line()), nn.Linear(4, 4))
        return fully_shard(model, ignored_params={*model[0].parameters()})

    def marked():
        model = net()
        model[0].weight.tensor_model_parallel = True
        return model

    def line():
        return init_device_mesh("cpu", (4,))

    def main(rank):
        cpu = setup(TrainingConf(device="cpu"))
        square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
        for model, message in [
            (in_parallel(net(), line()), r'0.weight is distributed.*data_mesh=mesh\["dp"\]'),
            (distribute_module(net(), line()), "something other"),
            (in_both(2, 2), "something other"),
            (in_both(1, 4), "something other"),
            (ignored_by_fsdp(), "something other"),
            (fully_shard(net(), mesh=square["shards"]), "2 of the 4 ranks"),
            (FullyShardedDataParallel(net(), device_id=cpu), "older FSDP"),
            (marked(), "another library"),
            (net()[: 1 + 2 * (rank == 3)], "different models.*2.bias"),
        ]:
            with pytest.raises(InputError, match=message):
                trainer_of(model)
        rows, columns = square["replicas"], square["shards"]
        for model, data_mesh, message in [
            (
                in_parallel(net(), columns),
                columns,
                r"same examples, but data_mesh divides.*\[0, 1\]",
            ),
            (in_parallel(net(), columns), square, "must see the same examples"),
            (in_parallel(net(), columns), rows.get_group(), "DeviceMesh, not a ProcessGroup"),
            (in_parallel(net(), columns), rows if rank < 3 else None, "none was given on rank 3"),
            (in_parallel(net(), columns), rows if rank else columns, "slices of one mesh"),
            (fully_shard(net(), mesh=square), columns, r"over the ranks \[0, 1, 2, 3\], but"),
            (fully_shard(net(), mesh=rows), columns, "Give both the same mesh"),
            (net(), rows, "no parameter is distributed"),
        ]:
            with pytest.raises(InputError, match=message):
                trainer_of(model, data_mesh)

        names = ("replicas", "shards", "model")
        cube = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=names)
        alone = init_device_mesh("cpu", (1, 4), mesh_dim_names=("data", "model"))
        hybrid = cube["replicas", "shards"]
        right = [
            (fully_shard(net(), mesh=square), None),
            (fully_shard(net(), mesh=square), square),
            (in_both(4, 1), None),
            (in_parallel(net(), alone["model"]), alone["data"]),
            (in_parallel(net(), rows), columns),
            (fully_shard(in_parallel(net(), cube["model"]), mesh=hybrid), hybrid),
        ]
        for model, data_mesh in right:
            trainer_of(model, data_mesh).fit()
        return [[weight.full_tensor().detach() for weight in m.parameters()] for m, _ in right]

    found = ranks.results(4, main)
    trainer_of(single := copy.deepcopy(net())).fit()
    torch.testing.assert_close(found, [[[*single.parameters()]] * 6] * 4)
