"""Sending the CPU down a GPU's paths: numbers are read late, and batches are copied ahead."""

import functools

from onward.step.loss import Loss


def take_the_gpus_paths(monkeypatch):
    monkeypatch.setattr("onward.fit.plan.Loss", functools.partial(Loss, deferred_on="cpu"))
    monkeypatch.setattr("onward.data.feed._PREFETCHED_ON", "cpu")
