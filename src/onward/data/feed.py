"""Choosing the feed for a dataset, and bringing its batches to the device."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from onward.data.batching import Batching, Microbatches, Steps
from onward.data.indexed.epoch_feed import EpochFeed
from onward.data.indexed.feed import IndexedFeed
from onward.data.indexed.mixture_feed import MixtureFeed
from onward.data.indexed.sampler_feed import SamplerFeed
from onward.data.loading.prefetch import prefetched
from onward.data.loading.worker_steps import loaded_by_workers
from onward.data.spec import Data
from onward.data.streams.feed import StreamFeed
from onward.torchutil.tree import to_device

Feed = IndexedFeed | StreamFeed

_PREFETCHED_ON = "cuda"


def open_feed(data: Data, batching: Batching) -> Feed:
    batching = replace(batching, workers=batching.workers or data.workers)
    if data.is_stream:
        return StreamFeed(data, batching)
    if data.is_mixture:
        return MixtureFeed(data, batching)
    return EpochFeed(data, batching) if data.batches is None else SamplerFeed(data, batching)


def is_prefetched_on(device: torch.device) -> bool:
    return device.type == _PREFETCHED_ON


def steps_on(
    device: torch.device, feed: Feed, first: int = 0, last: int | None = None, position: Any = None
) -> Steps:
    """The feed's steps, whose `load` gives batches on `device`. Close it when done."""
    steps = feed.steps(first, last, position)
    if feed.workers:
        steps = loaded_by_workers(steps, feed.fetcher, feed.workers, pin=device.type == "cuda")
    if is_prefetched_on(device):
        return prefetched(steps, device)
    return steps if feed.gives_host_tensors and device.type == "cpu" else _each_moved(steps, device)


def _each_moved(steps: Steps, device: torch.device) -> Steps:
    with closing(steps):
        for step_data in steps:
            step_data.load = partial(_moved, step_data.load, device)
            yield step_data


def _moved(load: Callable[[], Microbatches], device: torch.device) -> Microbatches:
    microbatches = load()
    for microbatch in microbatches:
        microbatch.batch = to_device(microbatch.batch, device)
    return microbatches
