"""Checkpoints between device meshes, against plain tensors in one process."""

import pytest
import ranks
import support
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from onward import Trainer, TrainingConf, TrainState, WeightAverage, setup
from onward.checkpoint.manifest import verify
from onward.errors import DamagedCheckpointError, InputError
from onward.metrics import Metric
from onward.weights import export, load_weights

LAYOUTS = ["replicas", "fsdp", "hsdp", "tp", "tp_replicas", "fsdp_tp"]


class Net(nn.Module):
    """No size divides evenly, and some ranks get nothing of the last layer."""

    def __init__(self):
        super().__init__()
        self.words, self.places, self.norm = nn.Embedding(7, 5), nn.Embedding(3, 5), nn.LayerNorm(5)
        self.up, self.down = nn.Linear(5, 7), nn.Linear(7, 5)
        self.plain, self.head = nn.Linear(5, 5), nn.Linear(5, 1)

    def forward(self, words):
        hidden = self.words(words) + self.places(words % 3)
        return self.plain(self.down(self.up(hidden).tanh()))


def meshes(rows=2):
    setup(TrainingConf(device="cpu"))
    size = torch.distributed.get_world_size()
    grid = init_device_mesh("cpu", (rows, size // rows), mesh_dim_names=("dp", "tp"))
    return init_device_mesh("cpu", (size,)), grid


def laid_out(layout, line=None, grid=None):
    model = Net()
    if "tp" in layout:
        plan = {
            "words": RowwiseParallel(input_layouts=Replicate()),
            "places": ColwiseParallel(output_layouts=Replicate()),
            "norm": SequenceParallel(),
            "up": ColwiseParallel(use_local_output=False),
            "down": RowwiseParallel(),
            "head": ColwiseParallel(),
        }
        parallelize_module(model, line if layout == "tp" else grid["tp"], plan, src_data_rank=None)
    if "sdp" in layout:
        fully_shard(model, mesh={"fsdp": line, "hsdp": grid, "fsdp_tp": grid["dp"]}[layout])
    return model


def state_of(model, *, adam=False):
    """Adam has many operations, and DTensor takes long to plan each for each shape."""
    weights = model.parameters()
    optimizer = torch.optim.Adam(weights, 0.1) if adam else torch.optim.SGD(weights, 0.25, 0.5)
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
    expected, loaded = built("replicas"), state_of(Net())
    loaded.restore_checkpoint(path)
    assert_same(tensors_of(loaded), tensors_of(expected))
    for which, weights in (("newest", expected.model), ("average", expected.average)):
        export(path, file := path.with_suffix(".safetensors"), which)
        assert_same(load_file(file), dict(weights.state_dict()))
    saved = [tensor for file in path.glob("*.safetensors") for tensor in load_file(file).values()]
    once = sum(tensor.numel() for tensor in tensors_of(expected).values())
    assert sum(tensor.numel() for tensor in saved) == once, "each number is written once"


def test_a_checkpoint_moves_between_layouts(tmp_path):
    built("replicas").save_checkpoint(tmp_path / "single")

    def main(rank):
        mesh = meshes()
        states = {layout: built(layout, *mesh) for layout in LAYOUTS}
        for layout, state in states.items():
            state.save_checkpoint(tmp_path / layout)
        for place, (layout, state) in enumerate(states.items()):
            expected = tensors_of(state)
            update(state)
            for source in ("single", LAYOUTS[place - 1], LAYOUTS[place - 3], layout):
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
        state.optimizer.state[state.model.norm.weight]["momentum_buffer"] = term
        with pytest.raises(InputError, match="buffer can't be saved: it is a partial sum"):
            state.save_checkpoint(tmp_path / "partial")

        states["fsdp"].save_checkpoint(damaged := tmp_path / "damaged")
        if rank == 2:
            file = damaged / "state-00002.safetensors"
            file.write_bytes(file.read_bytes()[:-4] + b"oops")
        with pytest.raises(DamagedCheckpointError, match=r"00002\.safetensors.*checksum"):
            states["hsdp"].restore_checkpoint(damaged)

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


class Examples(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("seen", 0, reduce="sum")

    def update(self, batch):
        self.seen += len(batch)

    def compute(self):
        return {"value": self.seen}


def fit(run_dir, layout, steps, *mesh, **options):
    """Returns the number of examples that the run has counted."""
    conf = TrainingConf(max_steps=steps, batch_size=2, grad_agg_freq=4, device="cpu")
    conf.save_frozen_once = True
    setup(conf)
    state, examples = state_of(model := laid_out(layout, *mesh), adam=True), Examples()
    for frozen in (model.words, model.norm, model.down, model.head):
        frozen.requires_grad_(False)
    state.extras["examples"] = examples

    def loss_fn(model, batch):
        examples.update(batch)
        return (model(batch) - 1).square().mean()

    options |= {"data_mesh": mesh[1]["dp"]} if "tp" in layout else {}
    Trainer(state, loss_fn, torch.arange(64) % 7, conf, run_dir=run_dir, **options).fit()
    return examples.compute()["value"]


def test_a_run_with_frozen_parameters_goes_from_mesh_to_mesh(tmp_path):
    moved, forked, single = tmp_path / "moved", tmp_path / "forked", tmp_path / "single"

    def main(rank):
        mesh, counted = meshes(), []
        for steps, layout in enumerate(["fsdp_tp", "hsdp", "tp_replicas"], 1):
            counted.append(fit(moved, layout, steps, *mesh))
        return [*counted, fit(forked, "replicas", 4, fork_from=moved)]

    assert ranks.results(4, main) == [[8, 16, 24, 32]] * 4
    earlier = set()
    for step in (1, 2, 3):
        manifest = verify(path := support.checkpoint_path(moved, step))
        frozen = [load_file(moved / "frozen" / name) for name in manifest.frozen.keys() - earlier]
        earlier |= manifest.frozen.keys()
        stored = sum(tensor.numel() for file in frozen for tensor in file.values())
        assert 0 < stored <= 35 + 10 + 40 + 6, "no mesh stores a frozen number twice"
        assert not any("down" in name for name in load_file(path / "state-00000.safetensors"))
    assert fit(moved, "replicas", 4) == fit(single, "replicas", 4) == 32
    for run_dir in (single, moved, forked):
        export(run_dir, whole := run_dir.with_suffix(".whole"))
        torch.testing.assert_close(load_file(whole), load_file(single.with_suffix(".whole")))
        export(run_dir, trained := run_dir.with_suffix(".trained"), trainable=True)
        assert {name.split(".")[0] for name in load_file(trained)} == {"places", "up", "plain"}
