"""Choosing the feed for a dataset, and bringing its batches to the device."""

from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from typing import Any

import torch

from onward.data.indexed import IndexedFeed
from onward.data.spec import Data
from onward.data.stream import StreamFeed
from onward.data.work import Batching, Piece, Work
from onward.tree import pinned, to_device

Feed = IndexedFeed | StreamFeed
Steps = Generator[Work, None, None]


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
        for work in steps:
            work.load = partial(_moved, work.load, device)
            yield work


def _moved(load: Callable[[], list[Piece]], device: torch.device) -> list[Piece]:
    pieces = load()
    for piece in pieces:
        piece.batch = to_device(piece.batch, device)
    return pieces


def _one_step_ahead(steps: Steps, device: torch.device) -> Steps:
    """Copy the next step's batches through pinned memory, on a side stream, while this one runs."""
    side = torch.cuda.Stream(device)
    upcoming: list[tuple[Work, list[Piece]]] = []

    def send_next() -> None:
        if (work := next(steps, None)) is None:
            return
        # The copy may reuse the memory of an earlier batch, so that batch's step must be over.
        # This also covers graph objects, whose tensors record_stream() couldn't reach.
        side.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(side):
            pieces = work.load()
            for piece in pieces:
                piece.batch = to_device(pinned(piece.batch), device)
        upcoming.append((work, pieces))

    def receive(pieces: list[Piece]) -> list[Piece]:
        torch.cuda.current_stream(device).wait_stream(side)
        send_next()
        return pieces

    with closing(steps):
        send_next()
        while upcoming:
            work, pieces = upcoming.pop()
            work.load = partial(receive, pieces)
            yield work
