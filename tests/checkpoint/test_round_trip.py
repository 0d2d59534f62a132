"""What goes into a checkpoint comes out again."""

import math
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import support
import torch
import torch.distributed as dist
import toy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from round_trips import Box, exactly, round_trip, state_of
from safetensors.torch import load_file
from torch import nn

from onward import Callback, TrainState
from onward.errors import CheckpointError, InputError, NonFiniteError, OnwardWarning

DTYPES = [torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.bool, torch.complex128]
TENSORS = st.builds(
    lambda array, dtype: torch.from_numpy(array).to(dtype),
    arrays.arrays(np.float32, arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
    st.sampled_from(DTYPES),
)
NUMPY = arrays.arrays(
    arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
)
KEYS = st.text(max_size=3) | st.integers() | st.sampled_from(["$", "1", 1, None, (1, "a"), 0.5])
LEAVES = st.one_of(KEYS, st.floats(), st.binary(), TENSORS, NUMPY, NUMPY.map(lambda a: a[()]))
STATES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


@given(STATES)
def test_any_state_survives(tmp_path_factory, value):
    assert exactly(round_trip(value, tmp_path_factory.mktemp("any"))) == exactly(value)


def test_the_awkward_values_survive(tmp_path):
    grid = torch.arange(12.0).view(3, 4)
    value = {
        "keys": {1: torch.ones(1), "1": torch.zeros(1), "$": "tensor"},
        "numbers": (math.inf, -math.inf, math.nan, -0.0, 2**100, 1j, np.float32(0.1)),
        "views": [grid.T, grid[1:, ::2], grid[:1, 1], torch.ones(1).expand(3), (grid * 1j).conj()],
        "sparse": grid.to_sparse(),
        "containers": [Counter(a=2), OrderedDict(b=1), deque([1], 3), {1, 2}, defaultdict(list)],
        "torch": [torch.Size([1]), torch.bfloat16, torch.device("cpu"), torch.get_rng_state()],
        "generators": [np.random.default_rng(0).bit_generator.state, np.random.get_state()],
        "path": Path("a/b"),
    }
    assert exactly(round_trip(value, tmp_path)) == exactly(value)


def cycle():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    "value", [object(), len, np.array([None]), namedtuple("Pair", "a")(1), cycle()]
)
def test_what_cannot_be_stored_is_refused_by_name_before_training(tmp_path, value):
    class Hoarder(Callback):
        def on_checkpoint_save(self, run, checkpoint):
            checkpoint["odd"] = value

    for name, options in {
        "extras/box/odd": {"extras": {"box": Box({"odd": value})}},
        "callbacks/Hoarder/odd": {"callbacks": [Hoarder()]},
    }.items():
        trainer = toy.job(tmp_path, **options)
        with pytest.raises(InputError, match=f"{name}.* can't be saved"):
            trainer.fit()
        assert trainer.state.step == 0


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5, bias=False))
    model[2].weight = model[0].weight
    return model


def test_tied_weights_stay_tied_and_the_file_opens_without_onward(tmp_path):
    toy.dial(
        torch.arange(4),
        lambda m, x: m(x).square().mean(),
        model=(saved := tied()),
        max_steps=1,
        options={"run_dir": tmp_path},
    ).fit()
    state = state_of(tied())
    with torch.no_grad():
        state.restore_checkpoint(tmp_path)
    assert state.step == 1 and state.model[2].weight is state.model[0].weight
    support.assert_same_tensors(state.model.state_dict(), saved.state_dict())
    tied().load_state_dict(load_file(support.checkpoint_path(tmp_path) / "model.safetensors"))


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_wrappers_leave_no_trace_in_the_keys(tmp_path, process_group):
    def bare():
        return nn.ModuleDict({"module": nn.Linear(2, 2), "other": nn.Linear(2, 2)})

    def partly_compiled(model):
        model["other"] = torch.compile(model["other"])
        return model

    def replicated(model):
        return nn.parallel.DistributedDataParallel(model)

    wrappers = [lambda m: m, torch.compile, partly_compiled, lambda m: torch.compile(replicated(m))]
    for wrap_saved in wrappers:
        source = wrap_saved(bare())
        state_of(source).save_checkpoint(tmp_path / "saved")
        bare().load_state_dict(load_file(tmp_path / "saved" / "model.safetensors"))
        for wrap_loaded in wrappers:
            state = state_of(wrap_loaded(bare()))
            state.restore_checkpoint(tmp_path / "saved")
            assert all(map(torch.equal, state.model.parameters(), source.parameters()))


def test_a_train_state_is_useful_alone(tmp_path):
    def build():
        model = toy.Dial()
        optimizer = torch.optim.Adam(model.parameters())
        return TrainState(model, optimizer, scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 2))

    def train(state, steps):
        for _ in range(steps):
            state.optimizer.zero_grad()
            ((state.model.weight - 1) ** 2).backward()
            state.optimizer.step(), state.scheduler.step()
            state.step += 1
        return state

    resumed = build()
    with pytest.warns(OnwardWarning, match="no checkpoint at"):
        resumed.restore_checkpoint(tmp_path / "saved")
    train(build(), 3).save_checkpoint(tmp_path / "saved")
    resumed.restore_checkpoint(tmp_path / "saved")
    assert train(resumed, 2).model.weight == train(build(), 5).model.weight and resumed.step == 5
    with pytest.raises(CheckpointError, match="doesn't fit"):
        state_of(tied()).restore_checkpoint(tmp_path / "saved")
    (tmp_path / "saved" / "tokenizer.json").write_text("mine")
    for path in (tmp_path, tmp_path / "saved", tmp_path / "saved" / "tokenizer.json"):
        with pytest.raises(InputError, match="so it was left alone"):
            resumed.save_checkpoint(path)


def test_nonfinite_weights_never_reach_a_checkpoint_but_a_mask_may(tmp_path):
    model = toy.Dial()
    model.register_buffer("mask", torch.tensor(-math.inf))
    spoil = toy.At(4, lambda run: run.state.model.weight.data.fill_(math.nan))
    options = {"run_dir": tmp_path, "callbacks": [spoil]}
    with pytest.raises(NonFiniteError, match="step 4.* in weight, so"):
        toy.dial(
            torch.ones(1), model=model, max_steps=4, save_network_freq=2, options=options
        ).fit()
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000000002"]
