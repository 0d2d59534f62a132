import signal
from functools import partial

import pytest
import support
import torch
import toy
from safetensors.torch import load_file
from torch import nn

from onward import Callback
from onward.status import read_status

job = partial(toy.job, device="cuda")


def interrupt(make, run_dir, **settings):
    term = toy.At(7, lambda run: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        make(run_dir, callbacks=[term], **settings).fit()


@pytest.mark.parametrize(
    "settings",
    [
        dict,
        lambda: {"amp": True},
        lambda: {"amp": True, "amp_dtype": "bfloat16", "grad_clip_max_norm": 0.5},
        lambda: {"num_workers": 2, "save_in_background": False},
        lambda: {"data": toy.StatefulStream()},
        lambda: {"optimizer": partial(torch.optim.AdamW, fused=True)},
        lambda: {"optimizer": partial(torch.optim.Adam, capturable=True)},
        lambda: {"optimizer": partial(torch.optim.LBFGS, lr=0.1, max_iter=2)},
        lambda: {"model": lambda: torch.compile(toy.net())},
    ],
)
def test_a_resume_is_exact(tmp_path, settings):
    job(tmp_path / "straight", **settings()).fit()
    interrupt(job, tmp_path / "resumed", **settings())
    job(tmp_path / "resumed", **settings()).fit()
    support.assert_same_run(tmp_path / "resumed", tmp_path / "straight")


def test_a_compiled_loss_resumes_exactly_after_a_short_batch(tmp_path):
    def loss_fn(model, batch):
        x, y, _ = batch
        prediction = model(x)
        loss = (prediction - y).square().mean()
        return {"loss": loss, "weight": (y > -1).sum(), "outputs": (prediction, y)}

    def compiled(run_dir, **settings):
        torch.compiler.reset()  # as in a new process
        whole = torch.compile(loss_fn, fullgraph=True)
        sizes = {"data": toy.Noisy(3 * 512 + 19), "batch_size": 512, "grad_agg_freq": 1}
        return job(run_dir, loss_fn=whole, deterministic=True, **sizes, **settings)

    compiled(tmp_path / "straight").fit()
    interrupt(compiled, tmp_path / "resumed")
    compiled(tmp_path / "resumed").fit()
    support.assert_same_run(tmp_path / "resumed", tmp_path / "straight")


def test_deterministic_makes_atomic_sums_repeat(tmp_path, capsys):
    def loss_fn(model, batch):
        spread = model(batch[0]) * torch.randn(2**18, device="cuda")
        bins = torch.randint(4, (spread.numel(),), device="cuda")
        sums = spread.new_zeros(4).index_add(0, bins, spread.flatten())
        return {"loss": (sums / 500 - 1).square().mean(), "outputs": (batch[1], batch[1])}

    job(loss_fn=loss_fn).fit()
    assert "For equal bits" in capsys.readouterr().out
    exact = partial(job, loss_fn=loss_fn, deterministic=True)
    exact(tmp_path / "straight").fit()
    interrupt(exact, tmp_path / "resumed")
    exact(tmp_path / "resumed").fit()
    assert "For equal bits" not in capsys.readouterr().out
    support.assert_same_run(tmp_path / "resumed", tmp_path / "straight")


def test_second_derivatives_repeat_whatever_the_process_did_before(tmp_path):
    def loss_fn(model, batch):
        x = batch[0].requires_grad_()
        with torch.enable_grad():
            u = model(x)
            (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
            (bend,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return {"loss": (u * slope + bend - 1).square().mean(), "outputs": (u, batch[1])}

    chain = x = torch.ones((), device="cuda", requires_grad=True)
    for _ in range(100):
        chain = chain.sin()
    for _ in range(200):  # The GPU's autograd thread has now built the most nodes.
        torch.autograd.grad(chain, x, create_graph=True)
    job(tmp_path / "first", loss_fn=loss_fn, deterministic=True).fit()
    for _ in range(200_000):  # And now this thread has.
        x.view(())
    job(tmp_path / "second", loss_fn=loss_fn, deterministic=True).fit()
    support.assert_same_run(tmp_path / "second", tmp_path / "first")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 8, 2, dropout=0.5, batch_first=True), nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.lstm(x[..., None])[0][:, -1])


def test_cudnns_own_dropout_resumes_too(tmp_path):
    exact = partial(job, model=Recurrent, deterministic=True)
    exact(tmp_path / "straight").fit()
    interrupt(exact, tmp_path / "resumed")
    exact(tmp_path / "resumed").fit()
    support.assert_same_run(tmp_path / "resumed", tmp_path / "straight")


@pytest.mark.parametrize(("first", "then"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_moves_between_devices(tmp_path, first, then):
    def run(run_dir, **settings):  # Dropout would draw other numbers on the other device.
        return toy.job(run_dir, model=lambda: nn.Linear(4, 1), **settings)

    run(tmp_path / "straight").fit()
    interrupt(run, tmp_path / "moved", device=first)
    run(tmp_path / "moved", device=then).fit()
    for read in (support.saved_tensors, support.read_log):
        moved, straight = read(tmp_path / "moved"), read(tmp_path / "straight")
        torch.testing.assert_close(moved, straight, atol=1e-5, rtol=1e-5)


def test_a_snapshot_holds_its_own_step_while_the_gpu_goes_on(tmp_path):
    class Stamp(Callback):
        def on_step_end(self, run):
            run.state.model.ballast.fill_(run.step)

    model = toy.Dial()
    model.register_buffer("ballast", torch.zeros(2**25))
    settings = {"max_steps": 6, "save_network_freq": 2, "device": "cuda"}
    options = {"run_dir": tmp_path, "callbacks": [Stamp()]}
    toy.dial(torch.ones(1), model=model, options=options, **settings).fit()
    for step in (2, 4, 6):
        saved = load_file(support.checkpoint_path(tmp_path, step) / "model.safetensors")
        assert saved["ballast"].unique().tolist() == [step] == [-saved["weight"].item()]


def test_the_trace_confirms_the_steps_that_are_redone(tmp_path):
    settings = {"device": "cuda", "deterministic": True, "summary_freq": 1}
    with pytest.raises(toy.Crash):
        toy.job(tmp_path, callbacks=[toy.At(8, toy.crash)], **settings).fit()
    toy.job(tmp_path, **settings).fit()
    assert read_status(tmp_path).attempts[-1].steps_confirmed == 3
