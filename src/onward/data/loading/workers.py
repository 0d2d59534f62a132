"""Loading in worker processes that outlive epochs, ignore signals and never outlive the job."""

import faulthandler
import gc
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, count, islice
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data import DataLoader

from onward.data.loading.transfer import reduce_from_worker
from onward.distributed.processes import SIGNALS, die_with_parent
from onward.torchutil.private import end_workers

BATCHES_AHEAD = 4
"""For each worker."""
_PATIENCE_SECONDS = (2, 4, 8, 16, None)


@contextmanager
def worker_results(
    work: Callable[[bytes], Any], messages: Iterator[bytes], workers: int, *, pin: bool
) -> Iterator[Iterator[Any]]:
    """`work(message)` for each message, in order, done ahead of time."""
    first = [*islice(messages, BATCHES_AHEAD * workers)]  # Each try at starting sends these.
    # A fork copies any lock that another thread, such as gloo's, holds at that instant, and the
    # child may then wait for it forever. So workers that don't report for work are replaced.
    for patience in _PATIENCE_SECONDS:
        ready = (
            multiprocessing.Semaphore(0) if multiprocessing.get_start_method() == "fork" else None
        )
        others = {*multiprocessing.active_children()}
        batches = [_start_workers(_Work(work), chain(first, messages), workers, pin, ready)]
        started = {*multiprocessing.active_children()} - others
        try:
            if ready is None or all(ready.acquire(timeout=patience) for _ in range(workers)):
                # The list holds the only reference, so that dropping it ends the loader.
                yield (next(batches[0]) for _ in count())
                return
        finally:
            end_workers(batches, started)


class _Work:
    """To a DataLoader it is a dataset."""

    def __init__(self, work: Callable[[bytes], Any]) -> None:
        self._work = work

    def __getitem__(self, message: bytes) -> Any:
        return self._work(message)


def _start_workers(
    work: _Work, messages: Iterable[bytes], workers: int, pin: bool, ready: Any
) -> Any:
    # The job may be killed before a worker can ask who its parent is.
    parent = None if multiprocessing.get_start_method() == "forkserver" else os.getpid()
    loader: DataLoader[Any] = DataLoader(
        work,  # type: ignore[arg-type]
        batch_size=None,
        sampler=messages,
        collate_fn=_unchanged,
        num_workers=workers,
        prefetch_factor=BATCHES_AHEAD,
        pin_memory=pin,
        worker_init_fn=partial(_prepare_worker, parent, ready),
        # Without its own, it would draw from the global one.
        generator=torch.Generator(torch.get_default_device()),
    )
    # A worker inherits the blocking, so no signal can end it before it has set them aside.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS) if os.name == "posix" else None
    try:
        return iter(loader)
    finally:
        if before is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _unchanged(batch: Any) -> Any:
    return batch


def _prepare_worker(parent: int | None, ready: Any, _: int) -> None:
    gc.freeze()  # Inherited garbage may own threads or GPU memory, which a fork can't release.
    # Schedulers signal every process of a job. The main process needs its workers until it has
    # finished the step, and ends them itself.
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if os.name == "posix":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        # How the hang watchdog asks for the stacks. In a notebook, sys.stderr has no descriptor.
        faulthandler.register(signal.SIGURG, file=2, all_threads=True)
    die_with_parent(parent or os.getppid())
    ForkingPickler.register(torch.Tensor, reduce_from_worker)
    if ready is not None:
        ready.release()
