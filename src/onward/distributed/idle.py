"""Telling ranks that have no work whether the others' work waits for them in a collective."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from onward.distributed.mesh import model_ranks
from onward.distributed.world import World, background_groups
from onward.torchutil import private

_POLL_SECONDS = 0.005


class _NeedingNoIdleRank:
    """The groups of Onward's other threads, and those of ranks that all have the same batch."""

    def __init__(self) -> None:
        self._background, self._sharers = background_groups(), {*model_ranks()}

    def __contains__(self, group: Any) -> bool:
        return group in self._background or (
            group.size() <= len(self._sharers)
            and self._sharers.issuperset(dist.get_process_group_ranks(group))
        )


@contextmanager
def working(size: int) -> Iterator[None]:
    """Around work on a batch of `size`, while every rank without one calls `size_if_needed`.

    A thread speaks for this rank, since the work itself may be stuck in that collective.
    """
    world, finished = World.on_host("idle"), threading.Event()
    with private.watching_collectives(_NeedingNoIdleRank()) as any_began:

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
