"""Giving spawned workers their work, which forked ones simply inherit."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from onward.errors import InputError

Work = Callable[[bytes], Any]

_ADVICE = (
    "With the start method 'spawn' or 'forkserver', the dataset, transform and collate_fn are "
    "pickled. Define their classes and functions at the top level of a file, with no lambdas, and "
    "open files on first use. Or use the start method 'fork', or set num_workers to 0."
)


class Handover:
    """Is pickled in place of the work, once for each worker, and arrives there as a `Receiver`.

    The work itself follows through a pipe. So a worker watches its job before it unpickles a large
    dataset, and the job doesn't wait forever to write one to a worker that has died.
    """

    def __init__(self, work: Work) -> None:
        self._work = work
        self._parcels: list[tuple[Any, Any, bytes]] = []
        self._error: Exception | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        ours, theirs = multiprocessing.Pipe()
        try:
            # Locks and shared values can be pickled only now, while their process starts.
            pickled = bytes(ForkingPickler.dumps(self._work))
        except Exception as error:  # Raised from here, it would leave a half-built DataLoader.
            self._error, pickled = error, b""
        self._parcels.append((ours, theirs, pickled))
        return Receiver, (theirs, torch.get_default_dtype())

    def complete(self) -> None:
        """Wait until every worker has its work. Raises EOFError or OSError if one has died."""
        if self._error is not None:
            raise InputError(
                f"The data can't be sent to its workers: {self._error}. {_ADVICE}"
            ) from self._error
        while self._parcels:
            ours, theirs, pickled = self._parcels.pop(0)
            theirs.close()  # Or the pipe would stay open after the worker's death.
            with ours:
                ours.send_bytes(pickled)
                if problem := ours.recv():
                    raise InputError(f"A worker can't unpickle the data: {problem}. {_ADVICE}")


class Receiver:
    """The worker's end. After `receive` it does the work."""

    def __init__(self, pipe: Any, default_dtype: torch.dtype) -> None:
        self._pipe, self._default_dtype = pipe, default_dtype

    def receive(self) -> None:
        torch.set_default_dtype(self._default_dtype)  # It decides the type of a dataset's tensors.
        with self._pipe as pipe:
            try:
                self._work: Work = pipe.recv()
            except Exception as error:
                pipe.send(f"{type(error).__name__}: {error}")
            else:
                pipe.send(None)

    def __call__(self, message: bytes) -> Any:
        return self._work(message)
