"""What a GPU's path through the step costs and computes, as far as a CPU can show it."""

import copy
import math
import weakref
from collections import Counter
from itertools import pairwise
from statistics import median
from unittest import mock

import interruptions
import pytest
import ranks
import support
import torch
import torch.nn.functional as F
import toy
from as_on_a_gpu import take_the_gpus_paths
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset

from onward import Callback, Data, Trainer, TrainingConf, TrainState, setup
from onward.distributed.fsdp import shard
from onward.errors import InputError
from onward.status import read_status

STEPS = 8


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    take_the_gpus_paths(monkeypatch)


class Operations(TorchDispatchMode):
    """Every tensor operation, views included. The profiler's marks, which a hand-written loop has
    and Onward goes past, are none."""

    def __init__(self):
        super().__init__()
        self.names, self.marks = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.name().startswith("profiler::"):
            self.names.append(operation.name())
        return operation(*args, **kwargs or {})

    def of_each_step(self, batches):
        """From one step's first call of the loss to the next one's, without the first step."""
        return [self.names[start:end] for start, end in pairwise(self.marks[batches::batches])]


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.embedding, self.head = nn.Embedding(10, 8), nn.Linear(8, 10)
        self.layers = nn.TransformerEncoder(layer, 12)

    def forward(self, tokens):
        return self.head(self.layers(self.embedding(tokens)).mean(1))


MODELS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 10)), torch.float32),
    "transformer": (Transformer, torch.int64),
}
MISSED = pytest.mark.xfail(strict=True, reason="several batches that count their tokens take more")


@pytest.mark.parametrize(
    ("kind", "keys", "counts_tokens", "batches", "clip"),
    [
        ("mlp", 0, False, 1, None),
        ("mlp", 0, True, 1, None),
        ("mlp", 40, True, 1, 1.0),
        ("mlp", 3, False, 8, None),
        ("transformer", 0, True, 1, None),
        pytest.param("mlp", 3, True, 2, None, marks=MISSED),
        pytest.param("transformer", 40, True, 2, 1.0, marks=MISSED),
    ],
)
def test_a_step_adds_at_most_12_operations(tmp_path, kind, keys, counts_tokens, batches, clip):
    assert added_operations(tmp_path, kind, keys, counts_tokens, batches, clip) <= 12


@pytest.mark.parametrize(("kind", "batches"), [("mlp", 2), ("mlp", 8), ("transformer", 2)])
def test_several_batches_that_count_their_tokens_add_6_and_5_each(tmp_path, kind, batches):
    assert added_operations(tmp_path, kind, 3, True, batches, None) == 6 + 5 * batches


def test_sending_for_the_numbers_adds_a_view_and_a_copy(tmp_path):
    job = "mlp", 3, True, 2, None
    sending = added_operations(tmp_path / "always", *job, seconds_between_looks=0)
    assert sending == added_operations(tmp_path / "never", *job) + 2


def added_operations(
    run_dir, kind, keys, counts_tokens, batches, clip, seconds_between_looks=math.inf
):
    """The clock decides which steps send for the numbers, so here all do, or only the first."""
    make, dtype = MODELS[kind]
    x, y = torch.randint(10, (200, 6)).to(dtype), torch.randint(10, (200,))

    def loss_fn(model, batch):
        seen.marks.append(len(seen.names))
        logits = model(batch[0])
        result = {"loss": F.cross_entropy(logits, batch[1])}
        result |= {f"key {n}": logits[0, :1] if n % 2 else logits.max() for n in range(keys)}
        return result | {"weight": (batch[1] >= 0).sum()} if counts_tokens else result

    model = make()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=True)
    with Operations() as seen:
        for step in torch.arange(STEPS * batches * 2).view(STEPS, batches, 2).tolist():
            optimizer.zero_grad()
            for index in map(torch.tensor, step):
                loss = loss_fn(model, [x.index_select(0, index), y.index_select(0, index)])["loss"]
                (loss / batches if batches > 1 else loss).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
    by_hand = median(map(len, seen.of_each_step(batches)))

    sizes = {"max_steps": STEPS, "batch_size": 2, "grad_agg_freq": batches}
    conf = TrainingConf(**sizes, grad_clip_max_norm=clip, device="cpu")
    state = TrainState(model, optimizer)
    looks = mock.patch("onward.step.backlog._SECONDS_BETWEEN_LOOKS", seconds_between_looks)
    with looks, Operations() as seen:
        Trainer(state, loss_fn, TensorDataset(x, y), conf, run_dir=run_dir).fit()
    steps = seen.of_each_step(batches)
    usual = min(steps, key=len)
    assert median((Counter(step) - Counter(usual)).total() for step in steps) == 0
    assert not any("aten::_local_scalar_dense" in step for step in steps)  # which would wait
    return len(usual) - by_hand


class Mixed(nn.Module):
    """A gradient of every kind that needs a way of its own to be cleared."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.ones(3, 2), freeze=False, sparse=True)
        dtypes = (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64)
        self.dense = nn.ParameterList(torch.ones(5, 7, dtype=dtype) for dtype in dtypes)
        self.dense.extend([torch.ones(7, 5).T, torch.ones(()), torch.ones(0), torch.ones(99)])
        self.sometimes = nn.Parameter(torch.ones(2))

    def forward(self, x):
        parts = [self.table(torch.tensor([0, 2])), *self.dense]
        parts += [self.sometimes] if x != 4 else []
        return sum(part.sum().real.float() for part in parts) * x


@pytest.mark.parametrize("set_aside", [2**30, 0])
@pytest.mark.parametrize("values", [[0], [0, 4], [4, 0], [4, 0, 8, 0], [0, 0, 8, 4]])
def test_a_batch_without_weight_adds_to_no_kind_of_gradient(values, set_aside, monkeypatch):
    monkeypatch.setattr("onward.step.gate._MOST_BYTES_SET_ASIDE", set_aside)

    def loss_fn(model, x):
        weight = (x > 0).sum()
        return {"loss": model(x[0]) / weight, "weight": weight}

    model, plain, data = Mixed(), Mixed(), Data(torch.tensor(values).float(), shuffle=False)
    toy.dial(data, loss_fn, model=model, max_steps=1, batch_size=1, grad_agg_freq=len(values)).fit()
    for x in (real := [value for value in values if value]):
        (plain(torch.tensor(float(x))) / len(real)).backward()
    torch.optim.SGD(plain.parameters(), lr=1).step()
    support.assert_same_tensors(model.state_dict(), plain.state_dict())


def test_a_reentrant_checkpoint_is_covered_too():
    def loss_fn(model, x):
        inputs = x.clone().requires_grad_()
        loss = torch.utils.checkpoint.checkpoint(model, inputs, use_reentrant=True)
        return {"loss": loss, "weight": x.isfinite().sum()}

    data = Data(torch.tensor([3, torch.nan]), shuffle=False)
    trainer = toy.dial(data, loss_fn, max_steps=1, batch_size=1, grad_agg_freq=2)
    trainer.fit()
    assert trainer.state.model.weight.item() == -3


@pytest.mark.parametrize("shards", [False, True])
def test_ranks_leave_out_a_batch_without_weight(shards):
    def loss_fn(model, x):
        return {"loss": model(x).sum() / (x > 0).sum(), "weight": (x > 0).sum()}

    def train(rank):
        model = nn.Linear(1, 2, bias=False).requires_grad_(False)
        model.weight.zero_().requires_grad_()
        device = setup(TrainingConf(device="cpu"))
        data = Data(torch.tensor([[0.0], [2], [6], [0]]), shuffle=False)
        sizes = {"max_steps": 2, "batch_size": 1, "grad_agg_freq": 4}
        trainer = toy.dial(data, loss_fn, model=shard(model, device) if shards else model, **sizes)
        loss = trainer.fit().metrics["train/loss"]
        return loss, (model.weight.full_tensor() if shards else model.weight).flatten().tolist()

    assert ranks.results(2, train) == [(-16, [-8, -8])] * 2


def test_the_log_and_the_trace_equal_those_of_numbers_that_are_read_at_once(tmp_path, monkeypatch):
    def train(run_dir):
        def loss_fn(model, batch):
            result = toy.regression_loss(model, batch)
            return result | {f"key {n}": result["loss"].bfloat16() * n for n in range(70)}

        toy.job(run_dir, loss_fn=loss_fn, grad_clip_max_norm=0.5).fit()

    train(tmp_path / "late")
    monkeypatch.undo()
    train(tmp_path / "at once")
    support.assert_same_run(tmp_path / "late", tmp_path / "at once")
    assert len({(run / "trace.bin").read_bytes() for run in tmp_path.iterdir()}) == 1


def test_numbers_that_are_slow_to_arrive_are_not_waited_for(tmp_path, monkeypatch):
    waits, steps = [], []

    class Slow:
        def record(self):
            pass

        def query(self):
            return False

        def synchronize(self):
            waits.append(len(steps))

    def loss_fn(model, x):
        steps.append(x)
        return {"loss": model(x) * 0, "x": x.mean()}

    monkeypatch.setattr("torch.cpu.Event", Slow)
    data, options = Data(torch.arange(2000.0), shuffle=False), {"run_dir": tmp_path}
    cadences = dict.fromkeys(("summary_freq", "print_stats_freq", "save_network_freq"), 1000)
    toy.dial(data, loss_fn, max_steps=2000, batch_size=1, options=options, **cadences).fit()
    assert {*waits} == {1000, 2000}
    assert [line["train/x"] for line in support.read_log(tmp_path)] == [499.5, 1499.5]


def test_a_logged_parameter_has_the_value_of_its_own_step():
    trainer = toy.dial(torch.ones(1), lambda m, x: {"loss": m(x), "w": m.weight}, max_steps=3)
    assert trainer.fit().metrics["train/w"] == -1


def test_a_negative_weight_is_refused_once_it_is_read():
    with pytest.raises(InputError, match="0 or more, not -1"):
        toy.dial(torch.ones(1), lambda m, x: {"loss": m(x), "weight": -x.sum()}, max_steps=3).fit()


def test_a_callback_may_keep_and_change_the_steps_weight():
    class Keeps(Callback):
        def on_step_end(self, run):
            kept.append(run.weight.neg_())

    def loss_fn(model, x):
        return {"loss": model(x), "weight": x.sum()}

    kept, data = [], Data(torch.tensor([1.0, 2, 3]), shuffle=False)
    toy.dial(data, loss_fn, max_steps=3, batch_size=1, options={"callbacks": [Keeps()]}).fit()
    assert kept == [-1, -2, -3]


def test_a_resume_is_exact_and_confirms_its_steps(tmp_path):
    def loss_fn(model, x):
        return {"loss": interruptions.squared_error(model, x), "weight": (x > 0).sum()}

    def build():
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=torch.tensor(0.1))
        return {"loss_fn": loss_fn, "model": model, "optimizer": optimizer}

    interruptions.assert_resumes_exactly(tmp_path, build, grad_agg_freq=3, summary_freq=5)
    assert read_status(tmp_path / "crash").attempts[-1].steps_confirmed == 3


ON_DEVICE = weakref.WeakSet()


class Sent:
    """A batch that takes up the device's memory for as long as its moved copy lives."""

    def __init__(self, examples):
        self.x = torch.stack(examples)

    def to(self, device):
        moved = copy.copy(self)
        ON_DEVICE.add(moved)
        return moved


@pytest.mark.parametrize("passes", ["once", "two turns", "closure"])
def test_the_device_holds_as_few_batches_in_a_step_of_40_as_in_one_of_4(passes, monkeypatch):
    def train(batches):
        def loss_fn(model, batch):
            assert batch in ON_DEVICE
            held.append(len(ON_DEVICE))
            return sum((part.weight - batch.x).square().mean() for part in model)

        held, model, losses = [], nn.ModuleList([toy.Dial(), toy.Dial()]), loss_fn
        kind = torch.optim.LBFGS if passes == "closure" else torch.optim.SGD
        optimizer = kind(model.parameters(), lr=0.1)
        if passes == "two turns":
            optimizer = {"a": kind(model[0].parameters()), "b": kind(model[1].parameters())}
            losses = dict.fromkeys(optimizer, loss_fn)
        conf = TrainingConf(max_steps=3, batch_size=2, grad_agg_freq=batches, device="cpu")
        data = Data(torch.arange(500.0), collate_fn=Sent)
        Trainer(TrainState(model, optimizer), losses, data, conf).fit()
        return max(held), model.state_dict()

    (few, _), (many, weights) = train(4), train(40)
    assert few == many == 4
    monkeypatch.undo()
    support.assert_same_tensors(weights, train(40)[1])
