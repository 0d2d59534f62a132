"""Telling ranks that have no work whether the others' work waits for them in a collective."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from onward.distributed.world import World, background_groups
from onward.torchutil import private

_POLL_SECONDS = 0.005


@contextmanager
def working(size: int) -> Iterator[None]:
    """Around work on a batch of `size`, while every rank without one calls `size_if_needed`.

    A thread speaks for this rank, since the work itself may be stuck in that collective.
    """
    world, finished = World.on_host("idle"), threading.Event()
    with private.watching_collectives(background_groups()) as any_began:

        def report() -> None:
            while not (finished.wait(_POLL_SECONDS) or any_began()):
                pass
            world.gather(size if any_began() else 0)

        with ThreadPoolExecutor(1) as pool:
            reported = pool.submit(report)
            try:
                yield
            finally:
                finished.set()
        reported.result()


def size_if_needed() -> int:
    """The size of the batch of a rank whose work has begun a collective; 0 if all end without."""
    size: int = max(World.on_host("idle").gather(0))
    return size
