"""Checkpoints between device meshes, against plain tensors in one process."""

import pytest
import ranks
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from onward import TrainingConf, TrainState, WeightAverage, setup
from onward.errors import InputError
from onward.weights import export, load_weights

LAYOUTS = ["replicas", "fsdp", "hsdp", "tp", "tp_replicas", "fsdp_tp"]


def net():
    """No size divides evenly, and some ranks get nothing of the last layer."""
    layers = {
        "words": nn.Embedding(7, 5),
        "places": nn.Embedding(3, 5),
        "norm": nn.LayerNorm(5),
        "up": nn.Linear(5, 7),
        "down": nn.Linear(7, 5),
        "plain": nn.Linear(5, 5),
        "head": nn.Linear(5, 1),
    }
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model


def meshes(rows=2):
    setup(TrainingConf(device="cpu"))
    size = torch.distributed.get_world_size()
    grid = init_device_mesh("cpu", (rows, size // rows), mesh_dim_names=("dp", "tp"))
    return init_device_mesh("cpu", (size,)), grid


def laid_out(layout, line=None, grid=None):
    model = net()
    if "tp" in layout:
        plan = {
            "words": RowwiseParallel(),
            "places": ColwiseParallel(),
            "norm": SequenceParallel(),
            "up": ColwiseParallel(),
            "down": RowwiseParallel(),
            "head": ColwiseParallel(),
        }
        parallelize_module(model, line if layout == "tp" else grid["tp"], plan)
    if "sdp" in layout:
        fully_shard(model, mesh={"fsdp": line, "hsdp": grid, "fsdp_tp": grid["dp"]}[layout])
    return model


def state_of(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1, foreach=False)
    return TrainState(model, optimizer, average=WeightAverage(model, 0.5))


def local(tensor):
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()


def update(state):
    """Each number's update depends on that number alone, so it is the same in every layout."""
    state.average.start()
    for weight in state.model.parameters():
        weight.grad = weight.detach().clone()
    state.optimizer.step()
    state.average.update()


def tensors_of(state):
    found = {f"average/{name}": mean for name, mean in state.average.state_dict().items()}
    for name, weight in state.model.named_parameters():
        found[f"model/{name}"] = weight
        found |= {f"{key}/{name}": value for key, value in state.optimizer.state[weight].items()}
    return {name: local(tensor).clone() for name, tensor in found.items()}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def built(layout, *mesh):
    """torch itself has put each of the same numbers in its place."""
    torch.manual_seed(0)
    update(state := state_of(laid_out(layout, *mesh)))
    return state


def check_in_one_process(path):
    expected, loaded = built("replicas"), state_of(net())
    loaded.restore_checkpoint(path)
    assert_same(tensors_of(loaded), tensors_of(expected))
    for which, weights in (("newest", expected.model), ("average", expected.average)):
        export(path, file := path.with_suffix(".safetensors"), which)
        assert_same(load_file(file), dict(weights.state_dict()))
    saved = [tensor for file in path.glob("*.safetensors") for tensor in load_file(file).values()]
    once = sum(tensor.numel() for tensor in tensors_of(expected).values())
    assert sum(tensor.numel() for tensor in saved) == once, "each number is written once"


def test_a_checkpoint_moves_between_any_two_layouts(tmp_path):
    built("replicas").save_checkpoint(tmp_path / "single")

    def main(rank):
        mesh = meshes()
        states = {layout: built(layout, *mesh) for layout in LAYOUTS}
        for layout, state in states.items():
            state.save_checkpoint(tmp_path / layout)
        for layout, state in states.items():
            expected = tensors_of(state)
            update(state)
            for source in ("single", *LAYOUTS):
                loaded = state_of(laid_out(layout, *mesh))
                loaded.restore_checkpoint(tmp_path / source)
                assert_same(tensors_of(loaded), expected)
                update(loaded)
                assert_same(tensors_of(loaded), tensors_of(state))
            for source in ("single/model.safetensors", "fsdp_tp"):
                load_weights(state.model, tmp_path / source)
                for name, weight in state.model.named_parameters():
                    assert_same(local(weight), expected[f"model/{name}"])

        state = states["tp"]
        term = DTensor.from_local(torch.ones(5), mesh[0], [Partial()])
        state.optimizer.state[state.model.norm.weight]["exp_avg"] = term
        with pytest.raises(InputError, match="exp_avg can't be saved: it is a partial sum"):
            state.save_checkpoint(tmp_path / "partial")

    ranks.results(4, main)
    for layout in LAYOUTS:
        check_in_one_process(tmp_path / layout)


def test_rows_that_fsdp_cuts_differently_for_each_tensor_parallel_rank(tmp_path):
    """7 rows are 2 + 2 + 0 and 1 + 1 + 1, where torch's own checkpoints expect otherwise."""
    built("replicas").save_checkpoint(tmp_path / "single")

    def main(rank):
        mesh = meshes(rows=3)
        state, loaded = built("fsdp_tp", *mesh), state_of(laid_out("fsdp_tp", *mesh))
        state.save_checkpoint(tmp_path / "mesh")
        loaded.restore_checkpoint(tmp_path / "single")
        assert_same(tensors_of(loaded), tensors_of(state))

    ranks.results(6, main)
    check_in_one_process(tmp_path / "mesh")
