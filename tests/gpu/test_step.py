import copy
from functools import partial

import pytest
import support
import torch
import torch.nn.functional as F
import toy
from torch import nn
from torch.utils.data import TensorDataset

from onward import Callback, Data, Trainer, TrainingConf, TrainState, WeightTrainingStat, setup
from onward.callbacks import PerformanceCallback
from onward.errors import NonFiniteError

pytestmark = pytest.mark.filterwarnings("ignore:Synchronization debug mode")
CYCLES = 10**8  # A twentieth of a second or more, in which the host runs far ahead of the GPU.


def weighted_loss(model, batch):
    x, y, ids = batch
    loss = (model(x).float() - y).square().mean()
    return {"loss": loss, "weight": (ids % 3).sum(), "num_images": len(x), "outputs": (y, y)}


def examples(count=200, device="cpu"):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    return TensorDataset(*(t.to(device) for t in (x, x.sum(1, keepdim=True), torch.arange(count))))


class Counted(WeightTrainingStat):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.BatchNorm1d(4), toy.net())

    def forward(self, x):
        return self.net(x)


class ForbidWaiting(Callback):
    def on_step_end(self, run):
        torch.cuda.set_sync_debug_mode("error" if 2 <= run.step < 17 else "default")


def forbidding_waits(**settings):
    never = dict.fromkeys(("summary_freq", "rec_validation_freq", "save_network_freq"), 99)
    callbacks = [ForbidWaiting(), PerformanceCallback(unit="ids")]
    defaults = {"data": toy.Noisy(200), "loss_fn": weighted_loss, **never}
    return toy.job(device="cuda", callbacks=callbacks, **defaults | settings)


@pytest.mark.parametrize(
    "settings",
    [
        dict,
        lambda: {"grad_clip_max_norm": 1.0, "num_workers": 2},
        lambda: {"amp": True, "amp_dtype": "bfloat16"},
        lambda: {"data": examples(), "model": Counted},
        lambda: {"data": examples(device="cuda")},
        lambda: {"data": toy.StatefulStream(200)},
        lambda: {"optimizer": partial(torch.optim.AdamW, fused=True)},
    ],
)
def test_no_step_waits_for_the_gpu_between_logging_steps(tmp_path, settings):
    assert forbidding_waits(run_dir=tmp_path, **settings()).fit().step == 18


def test_a_step_that_does_wait_would_be_noticed():
    with pytest.raises(RuntimeError, match="synchronizing"):
        forbidding_waits(on_nonfinite="skip").fit()


@pytest.mark.parametrize("clip", [None, 0.5])
def test_weighted_accumulation_agrees_with_a_plain_loop_on_the_cpu(clip):
    conf = TrainingConf(max_steps=10, batch_size=4, grad_agg_freq=3, grad_clip_max_norm=clip)
    setup(conf)
    model, data = nn.Linear(4, 1), examples(120)
    plain = copy.deepcopy(model)
    state = TrainState(model, torch.optim.SGD(model.parameters(), lr=0.1))
    Trainer(state, weighted_loss, Data(data, shuffle=False), conf).fit()

    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for step in torch.arange(120).view(10, 3, 4):
        results = [weighted_loss(plain, data[batch]) for batch in step]
        total = sum(result["loss"] * result["weight"] for result in results)
        optimizer.zero_grad()
        (total / sum(result["weight"] for result in results)).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), clip or torch.inf)
        optimizer.step()
    assert model.weight.is_cuda
    torch.testing.assert_close(model.cpu().state_dict(), plain.state_dict())


def test_float16_follows_torchs_grad_scaler():
    def loss_fn(model, batch):
        return F.mse_loss(model(batch[0]), batch[1])

    conf = TrainingConf(max_steps=25, batch_size=8, amp=True, amp_init_scale=2.0**20)
    device = setup(conf)
    model, data = nn.Linear(4, 1).to(device), examples(device=device)
    plain = copy.deepcopy(model)
    state = TrainState(model, torch.optim.SGD(model.parameters(), lr=0.1))
    metrics = Trainer(state, loss_fn, Data(data, shuffle=False), conf).fit().metrics

    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(init_scale=2.0**20)
    for batch in torch.arange(200).view(25, 8):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = loss_fn(plain, data[batch])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert metrics["train/loss_scale"] == scaler.get_scale() < 2.0**20
    support.assert_same_tensors(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_that_are_sent_ahead_arrive_whole(workers):
    class Filled:
        def __len__(self):
            return 24

        def __getitem__(self, index):
            return {"x": torch.full((2**18,), float(index))}

    seen = []

    def loss_fn(model, batch):
        early = batch["x"].aminmax(dim=1)
        torch.cuda._sleep(CYCLES)
        seen.append(torch.stack([*early, *batch["x"].aminmax(dim=1)]))
        return model(batch["x"])

    settings = {"max_steps": 12, "batch_size": 2, "num_workers": workers}
    toy.dial(Data(Filled(), shuffle=False), loss_fn, device="cuda", **settings).fit()
    assert torch.cat(seen, 1).tolist() == [[*range(24)]] * 4


def test_latency_is_the_gpus_and_not_the_hosts():
    events = []

    def loss_fn(model, x):
        events.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
        events[-1][0].record()
        torch.cuda._sleep(CYCLES)
        events[-1][1].record()
        return model(x)

    options = {"callbacks": [PerformanceCallback(warmup=2)]}
    result = toy.dial(torch.ones(4), loss_fn, device="cuda", max_steps=6, options=options).fit()
    shortest = min(start.elapsed_time(end) for start, end in events)
    assert result.metrics["performance/train/latency_p50_ms"] >= shortest


def test_a_nonfinite_step_is_named_before_anything_is_saved(tmp_path):
    data = Data(torch.tensor([1, 1, torch.nan, 1, 1]), shuffle=False)
    trainer = toy.dial(data, device="cuda", batch_size=1, options={"run_dir": tmp_path})
    with pytest.raises(NonFiniteError, match="step 3, on the examples with indices 2"):
        trainer.fit()
    assert support.checkpoint_steps(tmp_path) == []


def test_a_batch_without_weight_adds_nothing_though_its_loss_is_nan():
    def loss_fn(model, x):
        return {"loss": model(x), "weight": x.isfinite().sum()}

    data = Data(torch.tensor([3, torch.nan]), shuffle=False)
    trainer = toy.dial(data, loss_fn, device="cuda", max_steps=1, batch_size=1, grad_agg_freq=2)
    assert trainer.fit().metrics["train/loss"] == 0
    assert trainer.state.model.weight.item() == -3


def test_modules_among_the_extras_move_with_the_model():
    student, teacher = nn.Linear(4, 1), nn.Linear(4, 1)
    state = TrainState(student, torch.optim.SGD(student.parameters(), 0.1), extras={"t": teacher})

    def loss_fn(model, batch):
        return F.mse_loss(model(batch[0]), teacher(batch[0]).detach())

    trainer = Trainer(state, loss_fn, examples(), TrainingConf(max_steps=200))
    trainer.fit()
    predicted = torch.cat(trainer.predict(examples(), lambda model, batch: model(batch[0])))
    torch.testing.assert_close(predicted, teacher.cpu()(examples().tensors[0]), atol=1e-4, rtol=0)


def test_cuda_may_be_the_default_device():
    data = examples()
    expected = toy.job(data=data, loss_fn=weighted_loss, device="cuda", model=toy.Dial)
    expected.fit()
    trainer = toy.job(data=data, loss_fn=weighted_loss, device="cuda", model=toy.Dial)
    with torch.device("cuda"):
        trainer.fit()
    assert trainer.state.model.weight == expected.state.model.weight != 0


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_peak_memory_doesnt_grow_with_the_batches_in_a_step(device):
    data = torch.ones(80, 2**20, device=device)

    def peak(batches):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        toy.dial(data, device="cuda", max_steps=3, batch_size=1, grad_agg_freq=batches).fit()
        return torch.cuda.max_memory_allocated() - before

    assert peak(40) <= 1.1 * peak(4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("values", [[torch.nan], [torch.nan, 2], [2, torch.nan]])
def test_the_fused_kernel_clears_gradients_of_any_dtype_and_layout(dtype, values):
    def loss_fn(model, x):
        return {"loss": sum(p.float().sum() for p in model) * x[0], "weight": x.isfinite().sum()}

    shapes = [torch.zeros(()), torch.zeros(3, 5).T, torch.zeros(70_001)]
    model = nn.ParameterList(zeros.to(dtype) for zeros in shapes)
    data, sizes = Data(torch.tensor(values), shuffle=False), {"grad_agg_freq": len(values)}
    toy.dial(data, loss_fn, model=model, device="cuda", max_steps=1, batch_size=1, **sizes).fit()
    assert all((p == (-2 if 2 in values else 0)).all() for p in model)
