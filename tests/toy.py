"""Small jobs for the tests of the core."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import IterableDataset

from onward import Callback, Trainer, TrainingConf, TrainState, WeightAverage, setup
from onward.callbacks import CosineSchedule, MetricCallback
from onward.metrics import MeanAbsoluteError


class Noisy:
    """Regression examples, augmented with all three global generators."""

    def __init__(self, length=22):
        self.x = torch.randn(length, 4, generator=torch.Generator().manual_seed(1))
        self.read = []

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.read.append(index)
        noise = torch.randn(4, device=self.x.device) + np.random.randn() + random.random()
        return self.x[index] + 0.1 * noise, self.x[index].sum(0, keepdim=True), index


class Stream(IterableDataset):
    def __init__(self, length=10, first=0):
        self.examples, self.indices = Noisy(first + length), range(first, first + length)

    def __iter__(self):
        return (self.examples[index] for index in self.indices)


class StatefulStream(Stream):
    place = 0

    def __iter__(self):
        while self.place < len(self.indices):
            self.place += 1
            yield self.examples[self.indices[self.place - 1]]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def net(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Dropout(0.2), nn.Linear(width, 1))


def regression_loss(model, batch):
    """Its logged figures give away which examples it saw, and which random numbers."""
    x, y, ids = batch
    prediction = model(x)
    return {
        "loss": F.mse_loss(prediction.float(), y),
        "ids": (ids.double() ** 2).mean(),
        "draws": torch.rand(()).item() + np.random.rand() + random.random(),
        "outputs": (prediction, y),
    }


class Wanderer(Callback):
    """Has state, draws random numbers and logs."""

    position = 0.0

    def on_step_end(self, run):
        self.position += torch.randn(()).item()

    def on_epoch_end(self, run):
        run.log(position=self.position, epoch=run.epoch)

    def on_checkpoint_save(self, run, checkpoint):
        checkpoint["position"] = self.position

    def on_checkpoint_load(self, run, checkpoint):
        self.position = checkpoint["position"]


class Crash(Exception):
    pass


class At(Callback):
    """Calls `action(run)` at the end of a step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, run):
        if run.step == self.step:
            self.action(run)


def crash(run):
    raise Crash


def job(
    run_dir=None,
    *,
    data=None,
    model=net,
    optimizer=lambda weights: torch.optim.AdamW(weights, lr=0.01),
    scheduler=None,
    extras=None,
    loss_fn=regression_loss,
    callbacks=(),
    stop=None,
    init_from=None,
    fork_from=None,
    validation=None,
    cosine=True,
    **settings,
):
    """Three epochs of six steps, with one of nearly everything that a run can hold."""
    defaults = {
        "max_steps": 18,
        "batch_size": 2,
        "grad_agg_freq": 2,
        "summary_freq": 4,
        "rec_validation_freq": 5,
        "save_network_freq": 5,
        "device": "cpu",
    }
    conf = TrainingConf(**defaults | settings)
    setup(conf)
    model = model()
    optimizer = optimizer(model.parameters())
    state = TrainState(
        model,
        optimizer,
        scheduler=scheduler and scheduler(optimizer),
        extras=extras,
        average=WeightAverage(model, 0.5),
    )
    usual = [Wanderer(), MetricCallback(MeanAbsoluteError(), "mae")]
    usual += [CosineSchedule(warmup_steps=2)] if cosine and not scheduler else []
    return Trainer(
        state,
        loss_fn,
        Noisy() if data is None else data,
        conf,
        run_dir=run_dir,
        validation=Noisy(7) if validation is None else validation,
        callbacks=[*usual, *callbacks],
        stop=stop,
        init_from=init_from,
        fork_from=fork_from,
    )


class Dial(nn.Module):
    """One weight that starts at 0. The loss `weight × x` has the gradient x."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros((), dtype=torch.float32))

    def forward(self, x):
        return (self.weight * x).mean()


def dial(data, loss_fn=lambda model, x: model(x), *, model=None, lr=1.0, options=None, **settings):
    """A Trainer whose weight is minus the sum of its gradients."""
    model = Dial() if model is None else model
    state = TrainState(model, torch.optim.SGD(model.parameters(), lr=lr))
    conf = TrainingConf(**{"device": "cpu", **settings})
    return Trainer(state, loss_fn, data, conf, **options or {})
