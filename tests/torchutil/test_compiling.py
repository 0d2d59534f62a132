"""Compiled losses: which graphs a fit makes, and that a resume gets the same ones."""

import json
import os
import shutil
import signal
import warnings
from functools import partial

import forked
import pytest
import ranks
import support
import torch
import torch.nn.functional as F
import toy
from torch import nn

from onward import Callback, Data, Trainer, TrainingConf, TrainState
from onward.errors import InputError, OnwardWarning
from onward.physics import Constraint, Problem, laplacian


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch.compiler.config.patch(recompile_limit=8):
        yield
    torch.compiler.reset()


class Graphs:
    """A backend that notes for each graph whether it is dynamic, and how often it runs."""

    def __init__(self):
        self.dynamic, self.calls = [], 0

    def __call__(self, graph, inputs):
        self.dynamic.append(any(isinstance(value, torch.SymInt) for value in inputs))

        def run(*arguments):
            self.calls += 1
            return graph(*arguments)

        return run


def weighted(model, batch):
    x, y, _ = batch
    prediction = model(x)
    loss = F.mse_loss(prediction.float(), y)
    return {"loss": loss, "weight": (y > -1).sum(), "outputs": (prediction, y)}


def mean(model, x):
    return model(x)


def lengths(sizes, loss_fn, **options):
    """A Trainer whose batches have these lengths, in turn."""
    data = Data([torch.ones(size) for size in sizes], shuffle=False)
    return toy.dial(data, loss_fn, batch_size=1, max_steps=len(sizes), options=options)


@pytest.mark.parametrize("settings", [{}, {"amp": True, "grad_clip_max_norm": 0.5}])
def test_each_shape_is_compiled_once_and_the_run_is_the_eager_one(tmp_path, settings):
    graphs, job = Graphs(), partial(toy.job, batch_size=3, **settings)
    job(tmp_path / "eager", loss_fn=weighted).fit()
    job(tmp_path / "run", loss_fn=torch.compile(weighted, backend=graphs, fullgraph=True)).fit()
    assert graphs.dynamic == [False] * 4  # batches of 3 and of 1, in training and in validation
    support.assert_same_run(tmp_path / "run", tmp_path / "eager")


def test_a_compiled_model_gets_static_graphs_only_during_the_fit():
    graphs, trainer = Graphs(), lengths([5, 3, 5, 4], mean)
    trainer.state.compile_model(backend=graphs)
    trainer.fit()
    assert graphs.dynamic == [False] * 3
    trainer.state.model(torch.ones(1, 9))
    assert graphs.dynamic[3:] == [True]


def test_the_fits_of_a_sweep_dont_use_up_each_others_graphs():
    graphs = Graphs()
    for first in (2, 6, 10):
        lengths(range(first, first + 4), torch.compile(mean, backend=graphs)).fit()
    assert graphs.dynamic == [False] * 12 and graphs.calls == 12


def test_ever_changing_shapes_stay_compiled_and_are_announced_once():
    graphs = Graphs()
    trainer = lengths(range(2, 30), loss := torch.compile(mean, backend=graphs, fullgraph=True))
    with pytest.warns(OnwardWarning, match="keeps meeting new shapes.*pad batches") as caught:
        trainer.fit()
    assert len(caught) == 1 and graphs.dynamic == [False] * 8 + [True] and graphs.calls == 28
    with torch.no_grad():  # The script can go on, although fullgraph fails at torch's limit.
        assert loss(trainer.state.model, torch.ones(1, 40)) == -28


def test_many_shapes_can_be_exact_as_the_warning_advises():
    graphs, torch.compiler.config.recompile_limit = Graphs(), 20
    lengths(range(2, 14), torch.compile(mean, backend=graphs, dynamic=False)).fit()
    assert graphs.dynamic == [False] * 12


def test_reaching_torchs_limit_is_announced():
    torch.compiler.config.recompile_limit = 2
    with pytest.warns(OnwardWarning, match="runs uncompiled"):
        lengths([2, 3, 4], torch.compile(mean, backend="eager", dynamic=False)).fit()


def test_dynamic_shapes_that_were_asked_for_are_kept_and_announced():
    graphs, compiled = Graphs(), torch.compile(mean, backend="eager")

    def marking(model, x):
        torch._dynamo.mark_dynamic(x, 1)
        return compiled(model, x)

    for loss_fn in (torch.compile(mean, backend=graphs, dynamic=True), marking):
        with pytest.warns(OnwardWarning, match="asked for dynamic shapes"):
            lengths([5, 3], loss_fn).fit()
    assert graphs.dynamic == [True]


def test_the_warning_as_an_error_leaves_the_compiler_in_order():
    with warnings.catch_warnings(action="error", category=OnwardWarning):
        with pytest.raises(OnwardWarning, match="asked for dynamic shapes"):
            lengths([5], torch.compile(mean, backend="eager", dynamic=True)).fit()
        torch.compiler.reset()
        lengths([5, 3], torch.compile(mean, backend=(graphs := Graphs()))).fit()
    assert graphs.dynamic == [False] * 2


def test_a_torch_that_doesnt_tell_when_it_compiles_gets_static_graphs_too(monkeypatch):
    monkeypatch.delattr(type(torch._dynamo.callback_handler), "register_start_callback")
    lengths([5, 3, 4], torch.compile(mean, backend=(graphs := Graphs()))).fit()
    assert graphs.dynamic == [False] * 3 and torch.compiler.config.automatic_dynamic_shapes


def test_a_callback_that_resets_the_compiler_is_told_what_that_costs():
    class Reset(Callback):
        def on_step_end(self, run):
            torch.compiler.reset()

    with pytest.warns(OnwardWarning, match=r"torch.compiler.reset\(\)"):
        lengths([5, 3], torch.compile(mean, backend="eager"), callbacks=[Reset()]).fit()


class Ramp(nn.Module):
    """A loss with state that is in no state dict."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, model, x):
        self.calls += 1
        return model(x) * self.calls.clone()


class Holder:
    def __init__(self):
        self.ramp = Ramp()

    def __call__(self, model, x):
        return self.ramp(model, x)

    @torch.enable_grad()
    def decorated(self, model, x):
        return self.ramp(model, x)


@pytest.mark.parametrize(
    "make",
    [Ramp, Holder, lambda: Holder().decorated, lambda: partial(Holder.__call__, Holder())],
    ids=["module", "object", "decorated method", "partial"],
)
def test_a_losss_state_is_found_through_the_compiler_under_the_same_names(tmp_path, make):
    compiled = partial(torch.compile, backend="eager")
    for steps, wrap in [(2, compiled), (4, lambda loss_fn: loss_fn), (6, compiled)]:
        options = {"run_dir": tmp_path}
        trainer = toy.dial(torch.ones(1), wrap(make()), max_steps=steps, options=options)
        trainer.fit()
    assert trainer.state.model.weight == -(1 + 2 + 3 + 4 + 5 + 6)


def test_two_ranks_resume_a_compiled_loss(tmp_path):
    def main(rank):
        def job(name, *callbacks):
            torch.compiler.reset()
            loss_fn = torch.compile(weighted, backend=(graphs := Graphs()), fullgraph=True)
            toy.job(tmp_path / name, loss_fn=loss_fn, batch_size=3, callbacks=callbacks).fit()
            return graphs.dynamic

        dynamic = job("straight")
        with pytest.raises(SystemExit):
            job("resumed", toy.At(7, lambda run: signal.raise_signal(signal.SIGTERM)))
        return dynamic + job("resumed")

    assert all(dynamic and not any(dynamic) for dynamic in ranks.results(2, main))
    support.assert_same_run(tmp_path / "resumed", tmp_path / "straight")


def test_constraints_refuse_a_compiled_loss():
    model, conf = nn.Sequential(nn.Linear(1, 1), nn.Tanh()), TrainingConf(device="cpu")
    state = TrainState(model, torch.optim.SGD(model.parameters()))
    job = Problem({"a": Constraint(lambda u, x: laplacian(u(x), x), [0.5])}, conf).job(state)
    loss_fn = torch.compile(job.loss_fn, backend="aot_eager")
    with pytest.raises(InputError, match="Leave the loss function uncompiled"):
        Trainer(state, loss_fn, job.data, conf, callbacks=job.callbacks).fit()


CODE = """
import os, torch
from torch import nn
from onward import Callback, Job, TrainState

# Several threads share a sum differently in a static and in a dynamic kernel. The short batch is
# large enough that its dynamic kernel would take over the full ones.
torch.set_num_threads(2)

def loss_fn(model, x):
    y = nn.functional.dropout(model(x), 0.2)
    return {"loss": (y - y.mean(0)).mul(x).mean(), "compiled": float(torch.compiler.is_compiling())}

class Kill(Callback):
    def on_step_end(self, run):
        if str(run.step) == os.environ["KILL_AT"]:
            os.kill(os.getpid(), 9)

def build(config, place):
    model = place(nn.Linear(8, 8))
    state = TrainState(model, torch.optim.SGD(model.parameters(), lr=0.1))
    return Job(state, loss_fn, torch.randn(3 * 1200 + 700, 8), callbacks=[Kill()])
"""


@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
def test_inductor_resumes_exactly_after_a_short_batch(tmp_path):
    training = {"max_steps": 16, "batch_size": 1200, "device": "cpu", "save_in_background": False}
    training |= {"save_network_freq": 4, "summary_freq": 1}
    (tmp_path / "mine.py").write_text(CODE)
    job = {"build": "mine.build", "compile": "loss", "training": training}
    (tmp_path / "job.yaml").write_text(json.dumps(job))

    def train(name, kill_at=None):
        env = os.environ | {"KILL_AT": str(kill_at), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        env["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # Trying out the processor takes seconds.
        code = -signal.SIGKILL if kill_at else 0
        return forked.onward(
            "train", "job.yaml", f"run_dir={name}", cwd=tmp_path, env=env, code=code
        )

    train("resumed", kill_at=6)
    assert "arning" not in train("resumed") + train("straight")
    support.assert_same_run(tmp_path / "resumed", tmp_path / "straight")
    assert {line["train/compiled"] for line in support.read_log(tmp_path / "straight")} == {1}
