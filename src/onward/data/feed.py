"""Choosing the feed for a dataset, and bringing its batches to the device."""

from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from typing import Any, NoReturn

import torch

from onward.data.batching import Batching, Microbatch, StepData
from onward.data.indexed import IndexedFeed
from onward.data.spec import Data
from onward.data.stream import StreamFeed
from onward.torchutil.tree import pinned, to_device

Feed = IndexedFeed | StreamFeed
Steps = Generator[StepData, None, None]


def open_feed(data: Data, batching: Batching) -> Feed:
    return StreamFeed(data, batching) if data.is_stream else IndexedFeed(data, batching)


def steps_on(
    device: torch.device, feed: Feed, first: int = 0, last: int | None = None, position: Any = None
) -> Steps:
    """The feed's steps, whose `load` gives batches on `device`. Close it when done."""
    steps = feed.steps(first, last, position)
    if device.type == "cuda":
        return _one_step_ahead(steps, device)
    return steps if feed.gives_host_tensors and device.type == "cpu" else _each_moved(steps, device)


def _each_moved(steps: Steps, device: torch.device) -> Steps:
    with closing(steps):
        for step_data in steps:
            step_data.load = partial(_moved, step_data.load, device)
            yield step_data


def _moved(load: Callable[[], list[Microbatch]], device: torch.device) -> list[Microbatch]:
    microbatches = load()
    for microbatch in microbatches:
        microbatch.batch = to_device(microbatch.batch, device)
    return microbatches


def _one_step_ahead(steps: Steps, device: torch.device) -> Steps:
    """Copy the next step's batches through pinned memory, on a side stream, while this one runs."""
    side = torch.cuda.Stream(device)
    upcoming: list[StepData | Exception] = []

    def send_next() -> None:
        """An error waits for its own step's turn, which may never come."""
        try:
            step_data = next(steps, None)
        except Exception as error:
            upcoming.append(error)
            return
        if step_data is not None:
            try:
                step_data.load = partial(receive, send(step_data))
            except Exception as error:
                step_data.load = partial(raise_later, error)
            upcoming.append(step_data)

    def send(step_data: StepData) -> list[Microbatch]:
        # The copy may reuse the memory of an earlier batch, so that batch's step must be over.
        # This also covers graph objects, whose tensors record_stream() couldn't reach.
        side.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(side):
            microbatches = step_data.load()
            for microbatch in microbatches:
                microbatch.batch = to_device(pinned(microbatch.batch), device)
        return microbatches

    def receive(microbatches: list[Microbatch]) -> list[Microbatch]:
        torch.cuda.current_stream(device).wait_stream(side)
        send_next()
        return microbatches

    with closing(steps):
        send_next()
        while upcoming:
            following = upcoming.pop()
            yield raise_later(following) if isinstance(following, Exception) else following


def raise_later(error: Exception) -> NoReturn:
    raise error
