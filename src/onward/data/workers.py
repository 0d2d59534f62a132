"""Loading in worker processes that outlive epochs, ignore signals and never outlive the job."""

import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor
from torch.utils.data import DataLoader

from onward.data.fetch import Fetcher, Ticket
from onward.interrupts import SIGNALS, die_with_parent
from onward.tree import raw_bytes

# Below this size a tensor crosses faster through the pipe than through shared memory.
_INLINE_BYTES = 128 * 1024


@contextmanager
def worker_batches(
    fetcher: Fetcher, tickets: Iterable[Ticket], workers: int, *, pin: bool
) -> Iterator[Iterator[Any]]:
    """The batch of each ticket, in order, loaded ahead of time."""
    loader: DataLoader[Any] = DataLoader(
        fetcher,  # type: ignore[arg-type]
        batch_size=None,
        sampler=tickets,
        collate_fn=_unchanged,
        num_workers=workers,
        prefetch_factor=4,
        pin_memory=pin,
        worker_init_fn=_start_worker,
        generator=torch.Generator(
            torch.get_default_device()
        ),  # or it would draw from the global one
    )
    # A worker inherits the blocking, so no signal can end it before it has set them aside.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS) if os.name == "posix" else None
    try:
        batches: Any = iter(loader)
    finally:
        if before is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
    try:
        yield batches
    finally:
        _end_workers(batches)


def _end_workers(batches: Any) -> None:
    # Workers hold nothing of value, and an orderly end would wait for batches that nobody wants.
    if batches._worker_pids_set:
        torch._C._remove_worker_pids(id(batches))
        batches._worker_pids_set = False
    if hasattr(batches, "_pin_memory_thread"):
        batches._shutdown_workers()  # That thread would wait forever on half a message.
    for worker in batches._workers:
        worker.kill()
    batches._shutdown_workers()


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(_: int) -> None:
    # Schedulers signal every process of a job. The main process needs its workers until it has
    # finished the step, and ends them itself.
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if os.name == "posix":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    die_with_parent()
    ForkingPickler.register(torch.Tensor, _reduce)


def _reduce(tensor: torch.Tensor) -> Any:
    plain = tensor.layout == torch.strided and tensor.is_cpu and not tensor.is_nested
    plain = plain and tensor.is_contiguous() and not (tensor.requires_grad or tensor.is_quantized)
    if plain and 0 < tensor.nbytes <= _INLINE_BYTES:
        return _rebuild, (bytearray(raw_bytes(tensor)), tensor.dtype, tuple(tensor.shape))
    return reduce_tensor(tensor)


def _rebuild(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    # The clone is aligned like any other tensor; BLAS may round differently otherwise.
    return torch.frombuffer(data, dtype=dtype).view(shape).clone()
