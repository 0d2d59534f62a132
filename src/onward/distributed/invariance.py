"""What holds while a job with `rank_invariant` runs, for the parts that have no config to ask."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# A CPU's kernels divide their sums between the threads. torchrun leaves a rank one thread, and a
# lone process has many, so only one thread is the same everywhere.
THREADS = 1

Place = tuple[int, int, int]
"""A batch's place in the run: the step, 0 for training or else the number of the validation, and
the offset of its first example."""
TRIAL: Place = (-1, 0, 0)
"""The place of a pass that counts for nothing."""

_required = [False]
_batches: list[Place | None] = [None]


@contextmanager
def requiring(invariant: bool) -> Iterator[None]:
    threads = torch.get_num_threads()
    _required.append(invariant)
    if invariant:
        torch.set_num_threads(THREADS)
    try:
        yield
    finally:
        _required.pop()
        if invariant:
            torch.set_num_threads(threads)


def is_required() -> bool:
    return _required[-1]


@contextmanager
def at_batch(place: Place) -> Iterator[None]:
    """Around the user's code for one batch, which only one rank runs."""
    _batches.append(place if is_required() else None)
    try:
        yield
    finally:
        _batches.pop()


def current_batch() -> Place | None:
    """None outside a batch, and where no invariance is required."""
    return _batches[-1]
