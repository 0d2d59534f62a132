"""Signals and the clock: the reasons to save and leave before the run is over."""

import math
import os
import signal
import threading
import time
from types import FrameType
from typing import Any, Self

from onward.conf import TrainingConf
from onward.processes import SIGNALS


class Interrupts:
    """While this is entered, a signal only takes note, and the loop acts on it between steps."""

    def __init__(self, conf: TrainingConf, job_start: float, *, several_ranks: bool) -> None:
        self.signal = 0
        self._process = os.getpid()
        self._several_ranks = several_ranks
        self._first_ctrl_c: float | None = None
        self._handlers: dict[int, Any] = {}
        self._limit = job_start + 60 * (conf.time_limit_minutes or math.inf)
        self._save_period = 60 * (conf.save_every_minutes or math.inf)
        self.note_save()

    def __enter__(self) -> Self:
        # Only the main thread may set handlers. In another, signals remain its business.
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._process:  # A child that the user forked must still be able to end.
            self.__exit__()
            signal.raise_signal(number)
        elif number == signal.SIGINT:
            now = time.monotonic()
            if self._first_ctrl_c is None:
                self._first_ctrl_c = now
            # One Ctrl-C may reach a rank twice: from the terminal, and from its launcher.
            elif not self._several_ranks or now - self._first_ctrl_c > 1:
                raise KeyboardInterrupt
        self.signal = self.signal or number

    def note_save(self) -> None:
        self._next_save = time.monotonic() + self._save_period
        self._alarm = min(self._next_save, self._limit)

    @property
    def pending(self) -> bool:
        return bool(self.signal) or time.monotonic() >= self._alarm

    @property
    def save_due(self) -> bool:
        return time.monotonic() >= self._next_save

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() >= self._limit
