"""A small job whose parts a test chooses, and the three ways to interrupt it."""

import signal

import pytest
import support
import torch
import toy
from torch import nn

from onward import Callback, Trainer, TrainingConf, TrainState, setup


def squared_error(model, x):
    return (model(x) - x.sin()).square().mean()


def job(run_dir, build, *callbacks, **settings):
    """`build()` returns any of the TrainState's and the Trainer's arguments. Of its 12 steps,
    every third has a validation and every fourth a checkpoint."""
    cadences = {"summary_freq": 1, "rec_validation_freq": 3, "save_network_freq": 4}
    conf = TrainingConf(**{"max_steps": 12, "batch_size": 4, "device": "cpu"} | cadences | settings)
    setup(conf)
    x = torch.randn(30, 4)
    parts = {"loss_fn": squared_error, "data": x, "validation": x[:10], **build()}
    model = parts.pop("model") if "model" in parts else nn.Linear(4, 4)
    optimizer = parts.pop("optimizer", None) or torch.optim.Adam(model.parameters(), lr=0.05)
    of_state = {key: parts.pop(key) for key in ("scheduler", "extras", "average") if key in parts}
    parts["callbacks"] = [*parts.get("callbacks", ()), *callbacks]
    return Trainer(TrainState(model, optimizer, **of_state), conf=conf, run_dir=run_dir, **parts)


class TerminateInValidation(Callback):
    def on_validation_step(self, run, batch, outputs):
        if run.step == 6:
            signal.raise_signal(signal.SIGTERM)


def terminate(run):
    signal.raise_signal(signal.SIGTERM)


INTERRUPTIONS = {
    "crash": lambda: toy.At(7, toy.crash),
    "signal in a step": lambda: toy.At(7, terminate),
    "signal in a validation": TerminateInValidation,
}


def interrupt(run_dir, build, how="crash", **settings):
    with pytest.raises((toy.Crash, SystemExit)):
        job(run_dir, build, INTERRUPTIONS[how](), **settings).fit()


def assert_resumes_exactly(folder, build, **settings):
    """In each of the three ways. Any of Onward's warnings fails the test."""
    job(folder / "straight", build, **settings).fit()
    for how in INTERRUPTIONS:
        interrupt(folder / how, build, how, **settings)
        job(folder / how, build, **settings).fit()
        support.assert_same_run(folder / how, folder / "straight")
