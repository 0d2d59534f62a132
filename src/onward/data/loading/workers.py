"""Loading in worker processes that outlive epochs, ignore signals and never outlive the job."""

import faulthandler
import gc
import multiprocessing
import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import chain, count, islice
from multiprocessing import resource_tracker
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data import DataLoader

from onward import liveness
from onward.data.loading.handover import Handover, Receiver, Work
from onward.data.loading.transfer import reduce_from_worker
from onward.data.start_method import Method, start_method
from onward.errors import InputError
from onward.processes import SIGNALS, die_with_parent
from onward.torchutil.private import end_workers

BATCHES_AHEAD = 4
"""How many batches each worker loads in advance."""
_PATIENCE_SECONDS = (2, 4, 8, 16, None)


def worker_results(
    work: Work, messages: Iterator[bytes], workers: int, *, pin: bool
) -> AbstractContextManager[Iterator[Any]]:
    """`work(message)` for each message, in order, done ahead of time."""
    start = _forked if start_method() == "fork" else _spawned
    return start(work, messages, workers, pin)


@contextmanager
def _forked(
    work: Work, messages: Iterator[bytes], workers: int, pin: bool
) -> Iterator[Iterator[Any]]:
    first = [*islice(messages, BATCHES_AHEAD * workers)]  # Each try at starting sends these.
    # A fork copies any lock that another thread, such as gloo's, holds at that instant, and the
    # child may then wait for it forever. So workers that don't report for work are replaced.
    for patience in _PATIENCE_SECONDS:
        ready = multiprocessing.get_context("fork").Semaphore(0)
        loader = _loader("fork", work, chain(first, messages), workers, pin, ready)
        with _running(loader) as results:
            if all(ready.acquire(timeout=patience) for _ in range(workers)):
                yield results
                return


@contextmanager
def _spawned(
    work: Work, messages: Iterator[bytes], workers: int, pin: bool
) -> Iterator[Iterator[Any]]:
    first = [*islice(messages, BATCHES_AHEAD * workers)]  # Read these while signals still arrive.
    if os.name == "posix":
        # Starting this helper of Python's unblocks signals, so it can't be left to the loader.
        with _signals_blocked():
            resource_tracker.ensure_running()
    handover = Handover(work)
    loader = _loader("spawn", handover, chain(first, messages), workers, pin, None)
    with ExitStack() as stack:
        try:
            # After a failure the workers are ended inside this `try`, because torch may report the
            # same death as a RuntimeError at any moment until then.
            with ExitStack() as starting:
                results = starting.enter_context(_running(loader))
                handover.complete()
                stack.push(starting.pop_all())
        except (EOFError, ConnectionError, RuntimeError) as error:
            raise InputError(
                "A data worker ended while it was starting; its own error is above. With the start "
                "method 'spawn' or 'forkserver', each worker runs the main script again, so the "
                'training must be under `if __name__ == "__main__":`.'
            ) from error
        yield results


class _Work:
    """The work in the form of a dataset, for a DataLoader. Its indices are the messages."""

    def __init__(self, work: Any) -> None:
        self._work = work

    def __getitem__(self, message: bytes) -> Any:
        return self._work(message)


def _loader(
    method: Method,
    work: Work | Handover,
    messages: Iterable[bytes],
    workers: int,
    pin: bool,
    ready: Any,
) -> DataLoader[Any]:
    return DataLoader(
        _Work(work),  # type: ignore[arg-type]
        batch_size=None,
        sampler=messages,
        collate_fn=_unchanged,
        num_workers=workers,
        prefetch_factor=BATCHES_AHEAD,
        pin_memory=pin,
        multiprocessing_context=multiprocessing.get_context(method),
        # The job may be killed before a worker can ask who its parent is.
        worker_init_fn=partial(_prepare_worker, os.getpid(), work, ready),
        # Without its own, it would draw from the global one.
        generator=torch.Generator(torch.get_default_device()),
    )


@contextmanager
def _running(loader: DataLoader[Any]) -> Iterator[Iterator[Any]]:
    others = {*multiprocessing.active_children()}
    # A worker inherits the blocking, so no signal can end it before it has set them aside.
    with _signals_blocked():
        batches = [iter(loader)]  # This is the only reference, so that dropping it ends the loader.
    started = {*multiprocessing.active_children()} - others
    try:
        yield (next(batches[0]) for _ in count())
    finally:
        end_workers(batches, started)


@contextmanager
def _signals_blocked() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS) if os.name == "posix" else None
    try:
        yield
    finally:
        if before is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _unchanged(batch: Any) -> Any:
    return batch


def _prepare_worker(parent: int, work: object, ready: Any, _: int) -> None:
    gc.freeze()  # Inherited garbage may own threads or GPU memory, which a fork can't release.
    # Schedulers signal every process of a job. The main process needs its workers until it has
    # finished the step, and ends them itself.
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if os.name == "posix":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        # How the hang watchdog asks for the stacks. A spawned worker has only standard error.
        # To read the stacks of other threads, which go on running, can crash the worker.
        faulthandler.register(signal.SIGURG, file=liveness.stacks_descriptor, all_threads=False)
    die_with_parent(parent)
    ForkingPickler.register(torch.Tensor, reduce_from_worker)
    if isinstance(work, Receiver):
        work.receive()
    if ready is not None:
        ready.release()
