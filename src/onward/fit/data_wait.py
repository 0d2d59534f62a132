"""Waiting for data in a way that a signal or the time limit can end, so that the job can save."""

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, Self, TypeVar

from onward.fit.interrupts import Interrupts
from onward.state.progress import Progress

_PATIENCE_SECONDS = 10
_FIRST_PATIENCE_SECONDS = 60
"""With the time limit, before the first step. Otherwise a short job might never advance."""

Result = TypeVar("Result")


class DataHung(BaseException):
    """It must get past a dataset's own `except Exception`."""


class DataWait:
    def __init__(self, interrupts: Interrupts, progress: Progress) -> None:
        self._interrupts, self._progress = interrupts, progress
        self._since: float | None = None
        self._done = threading.Event()
        self._thread: threading.Thread | None = None

    def __enter__(self) -> Self:
        if hasattr(signal, "SIGURG") and threading.current_thread() is threading.main_thread():
            self._handler: Any = signal.signal(signal.SIGURG, self._give_up)
            self._thread = threading.Thread(target=self._watch, name="onward-data", daemon=True)
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._thread is not None:
            self._done.set()
            self._thread.join()
            signal.signal(signal.SIGURG, signal.SIG_DFL if self._handler is None else self._handler)

    def __call__(self, load: Callable[[], Result]) -> Result:
        """Raises DataHung if `load` takes long while the job should leave. The data is then in no
        state to go on with."""
        try:
            try:
                self._since = time.monotonic()
                return load()
            finally:
                self._since = None
        except DataHung:  # It may have come in the `finally`.
            self._since = None
            raise

    def _is_overdue(self) -> bool:
        if (since := self._since) is None:
            return False
        waited = time.monotonic() - since
        if self._interrupts.signal or self._progress.examples_since_start:
            must_leave = self._interrupts.signal or self._interrupts.out_of_time
            return bool(must_leave) and waited > _PATIENCE_SECONDS
        return self._interrupts.out_of_time and waited > _FIRST_PATIENCE_SECONDS

    def _watch(self) -> None:
        """Only a signal gets the main thread out of a sleep, a read or a lock."""
        while not self._done.wait(0.5):
            if self._is_overdue():
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)

    def _give_up(self, number: int, _: FrameType | None) -> None:
        if self._is_overdue():
            self._since = time.monotonic()  # Its cleaning up gets as long again.
            raise DataHung
