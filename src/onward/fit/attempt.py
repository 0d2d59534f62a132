"""Telling `onward status` how this start of the job stands, and where its time goes."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from onward.conf import Cadence
from onward.runfolder.attempts import AttemptFile
from onward.state.train_state import TrainState

_HEARTBEAT_SECONDS = 2.0


class AttemptTracker:
    """No result depends on it. Without a `file`, as on all ranks but 0, it writes nothing."""

    def __init__(
        self, state: TrainState, file: AttemptFile | None, save_cadence: Cadence = 0
    ) -> None:
        """`save_cadence` is the one in the run's `config.yaml`."""
        self._state, self._file, self._save_cadence = state, file, save_cadence
        self._seconds = dict.fromkeys(("steps", "data", "validation", "saving"), 0.0)
        self._lap_started = self._next_heartbeat = time.perf_counter()
        self._writing = threading.Lock()  # A save in the background writes too.

    def start_lap(self) -> None:
        self._lap_started = time.perf_counter()

    def end_lap(self, activity: str) -> None:
        """Count the time since the last lap for `activity`."""
        now = time.perf_counter()
        self._seconds[activity] += now - self._lap_started
        self._lap_started = now

    def end_step(self) -> None:
        self.end_lap("steps")
        if self._lap_started >= self._next_heartbeat:
            self._next_heartbeat = self._lap_started + _HEARTBEAT_SECONDS
            self.write("running")

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        self.start_lap()
        try:
            yield
        finally:
            self.end_lap(activity)

    @property
    def initial_weights(self) -> str | None:
        return None if self._file is None else self._file.attempt.initial_weights

    def note_check(self, **findings: Any) -> None:
        """Set the Attempt's fields on how the resume's check came out."""
        if self._file is not None:
            vars(self._file.attempt).update(findings)
            self._next_heartbeat = 0.0

    def note_checkpoint(self, step: int) -> None:
        """Written at once: by this the next start can tell that a checkpoint is missing."""
        if self._file is not None:
            with self._writing, suppress(OSError):
                self._file.attempt.checkpoints.append(step)
                self._write(self._file)

    def note_save_cadence(self, cadence: Cadence) -> None:
        """A change is written at once, or the next start would look for saves that weren't due."""
        changed = cadence != self._save_cadence
        if changed and self._file is not None and not self._file.attempt.other_save_cadence:
            with self._writing, suppress(OSError):
                self._file.attempt.other_save_cadence = True
                self._write(self._file)

    def write(self, outcome: str, detail: str = "") -> None:
        if self._file is not None:
            with self._writing, suppress(OSError):
                self._file.attempt.outcome, self._file.attempt.detail = outcome, detail
                self._write(self._file)

    def _write(self, file: AttemptFile) -> None:
        file.attempt.step, file.attempt.seconds = self._state.step, self._seconds
        file.write()
