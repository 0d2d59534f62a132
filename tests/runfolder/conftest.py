"""A small job that logs and writes a result at every step, and saves every fourth."""

import multiprocessing
import os
import signal

import pytest
import torch

from onward import Callback, Trainer, TrainingConf, TrainState, setup


class Script(Callback):
    def __init__(self, at, at_end):
        self.at, self.at_end = at, at_end

    def on_step_end(self, run):
        run.log(near_2=abs(run.step - 2), near_6=abs(run.step - 6))
        run.write_result("note.txt", str(run.step))
        self.at.get(run.step, bool)(run)

    def on_fit_end(self, run):
        run.log(self.at_end)


def _train(run_dir, at=None, *, at_end=None, callbacks=(), loggers=(), config=None, **settings):
    """`at` maps steps to what should happen in them, and `at_end` is logged by on_fit_end."""
    usual = {"max_steps": 12, "batch_size": 4, "summary_freq": 1, "save_network_freq": 4}
    conf = TrainingConf(**usual | {"save_in_background": False, "device": "cpu"} | settings)
    setup(conf)
    model = torch.nn.Linear(2, 1)
    return Trainer(
        TrainState(model, torch.optim.SGD(model.parameters(), 0.1)),
        lambda model, batch: (model(batch) - batch.sin()).square().mean(),
        torch.randn(16, 2),
        conf,
        run_dir=run_dir,
        callbacks=[Script(at or {}, at_end or {}), *callbacks],
        loggers=loggers,
        config=config,
    ).fit()


@pytest.fixture(scope="session")
def train():
    return _train


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    _train(run_dir := tmp_path_factory.mktemp("reference"))
    return run_dir


@pytest.fixture
def run_dir(tmp_path):
    return tmp_path / "run"


@pytest.fixture(scope="session")
def kill(reference):  # After the reference, the children have nothing left to import.
    """Train in a process of its own, which gets SIGKILL in the given step."""

    def kill(run_dir, step, **options):
        at = {step: lambda _: os.kill(os.getpid(), signal.SIGKILL)}
        context = multiprocessing.get_context("fork")
        process = context.Process(target=_train, args=(run_dir, at), kwargs=options)
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL

    return kill


@pytest.fixture(scope="session")
def contents():
    def contents(folder):
        files = (path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}

    return contents
