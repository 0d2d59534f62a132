"""Watching which examples a run gets, in one go and through interruptions."""

import random

import numpy as np
import ranks
import torch
import toy
from interruptions import terminate

from onward import Callback, TrainingConf, setup


class Steps(Callback):
    """The batches of each step that this process has taken, by its number from 1."""

    def __init__(self):
        self.batches, self.epoch_ends = {}, []

    def loss(self, model, batch):
        if model.training:
            self.current.append(batch.tolist())
        return model(batch.float().cos())

    def on_batch_start(self, run):
        self.current = self.batches[run.step + 1] = []

    def on_epoch_end(self, run):
        self.epoch_ends.append(run.step)


def trainer(data, watcher=None, *callbacks, step=0, options=None, **settings):
    watcher = watcher or Steps()
    options = {**(options or {}), "callbacks": [watcher, *callbacks]}
    made = toy.dial(data, watcher.loss, options=options, **settings)
    made.state.step = step
    return made


def batches(data, **settings):
    """For each step, its batches."""
    trainer(data, watcher := Steps(), **settings).fit()
    return [*watcher.batches.values()]


def flat(nested):
    return [item for part in nested for item in part]


def steps(data, **settings):
    """For each step, its examples."""
    return [*map(flat, batches(data, **settings))]


def interrupted(make, run_dir, at, workers=(0,), **settings):
    """As `batches`, for a run that ends after each step in `at`, by a signal and a crash in turn,
    and is started again with new objects and the next number of workers."""
    watcher = Steps()
    for turn, step in enumerate([*at, None]):
        end = toy.crash if turn % 2 else terminate
        own = {"num_workers": workers[turn % len(workers)], "options": {"run_dir": run_dir}}
        torch.manual_seed(0)
        try:
            trainer(make(), watcher, toy.At(step, end), **own, **settings).fit()
        except (SystemExit, toy.Crash):
            assert step is not None
        else:
            assert step is None
    return [*watcher.batches.values()]


def on_ranks(size, make, **settings):
    """For each step, the examples of all ranks, sorted."""

    def main(rank):
        setup(TrainingConf(device="cpu"))
        return steps(make(), **settings)

    return [sorted(flat(parts)) for parts in zip(*ranks.results(size, main), strict=True)]


def jitter(example):
    """A transform that draws from all three global generators."""
    return example + (torch.rand(()).item() + np.random.rand() + random.random()) / 3
