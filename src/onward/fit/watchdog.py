"""`hang_timeout_minutes`: ending a job that makes no progress, and showing where it stood."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from onward import liveness
from onward.distributed import World
from onward.distributed.noticeboard import Noticeboard
from onward.errors import tell
from onward.files import replace_file, writing
from onward.fit.plan import Plan
from onward.processes import HANG_EXIT_CODE
from onward.runfolder.folder import RunFolder
from onward.runfolder.stacks import remove_unused, stacks_file, stacks_folder, where_it_stalled
from onward.state.train_state import TrainState
from onward.text.formatting import format_duration

_STANDARD_ERROR = 2
_LAST_ACTS_SECONDS = 30


def watch_for_hangs(
    plan: Plan, folder: RunFolder | None, world: World, stack: ExitStack
) -> list[Callable[[], object]]:
    """Until `stack` closes. What the caller adds to the result is done before the job is ended."""
    if (minutes := plan.conf.hang_timeout_minutes) is None:
        return []
    watchdog = _Watchdog(plan.state, 60 * minutes, world)
    stack.enter_context(watchdog.watching(folder))
    return watchdog.last_acts


class _Watchdog:
    """A thread on each rank. A job has progress as long as any of its ranks has."""

    def __init__(self, state: TrainState, seconds: float, world: World) -> None:
        self._state, self._seconds, self._world = state, seconds, world
        self._period = min(max(seconds / 20, 0.05), 2.0)
        self._board = Noticeboard(world) if world.size > 1 else None
        self._others_beats, self._done = 0, threading.Event()
        self._stacks: Path | None = None
        self._descriptor = _STANDARD_ERROR
        self.last_acts: list[Callable[[], object]] = []
        """They are done in reverse order, and may be stuck too."""

    @contextmanager
    def watching(self, folder: RunFolder | None) -> Iterator[None]:
        with ExitStack() as stack:
            if folder is not None:
                stack.enter_context(self._open_stacks(folder))
            if self._board is not None:
                stack.callback(_start(self._listen).join, 1)
            stack.callback(faulthandler.cancel_dump_traceback_later)
            stack.callback(_start(self._watch).join)  # Once it has begun to end the job, it does.
            stack.callback(self._done.set)
            yield

    @contextmanager
    def _open_stacks(self, folder: RunFolder) -> Iterator[None]:
        """Beforehand, since a stalled interpreter can't."""

        def number_of_this_start() -> int:
            remove_unused(folder.path)
            return folder.last_start() + 1

        self._stacks = stacks_folder(folder.path, self._world.on_first(number_of_this_start))
        path = stacks_file(self._stacks, self._world.rank)
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = path.open("ab")
        self._descriptor = liveness.stacks_descriptor = file.fileno()
        try:
            yield
        finally:
            liveness.stacks_descriptor = _STANDARD_ERROR
            file.close()
            with suppress(OSError):
                if not path.stat().st_size:
                    path.unlink()
                path.parent.rmdir()
                path.parent.parent.rmdir()

    def _own_progress(self) -> tuple[int, int]:
        return self._state.step, liveness.beats

    def _listen(self) -> None:
        assert self._board is not None
        seen = self._own_progress()
        with suppress(RuntimeError):  # The store is gone, and so is a rank.
            while not self._done.wait(self._period):
                before, seen = seen, self._own_progress()
                self._others_beats += self._board.others_have_beaten(this_one_has=seen != before)

    def _watch(self) -> None:
        seen, since = None, 0.0
        while True:
            # Code that keeps the interpreter's lock stops this thread too, but not this timer.
            self._end_anyway_after(self._seconds + 10 * self._period)
            if (now := (self._own_progress(), self._others_beats)) != seen:
                seen, since = now, time.monotonic()
            elif time.monotonic() - since > self._seconds:
                self._end_the_job()
            if self._done.wait(self._period):
                return

    def _end_anyway_after(self, seconds: float) -> None:
        seconds = min(seconds, threading.TIMEOUT_MAX / 2)
        faulthandler.dump_traceback_later(seconds, file=self._descriptor, exit=True)

    def _end_the_job(self) -> None:
        self._end_anyway_after(3 * _LAST_ACTS_SECONDS)
        try:
            self._write_stacks()
            if self._board is not None:
                # The other ranks get there within a few periods. To leave first would be to wake
                # them with an error.
                time.sleep(1 + 14 * self._period)
                _start(self._exchange_stacks).join(5)
            self._report()
            _start(self._do_last_acts).join(_LAST_ACTS_SECONDS)
        finally:
            os._exit(HANG_EXIT_CODE)

    def _write_stacks(self) -> None:
        faulthandler.dump_traceback(self._descriptor, all_threads=True)
        for child in multiprocessing.active_children():
            with suppress(OSError, AttributeError):
                os.write(self._descriptor, f"\nProcess {child.pid}:\n".encode())
                os.kill(child.pid or 0, signal.SIGURG)  # Any but a data worker ignores it.
                time.sleep(0.05)
        if self._board is not None and self._stacks is not None:
            board, path = self._board, stacks_file(self._stacks, self._world.rank)
            _start(lambda: board.post(path.name, path.read_bytes()))

    def _exchange_stacks(self) -> None:
        """For ranks that share no disk."""
        if self._board is None or self._stacks is None or self._world.rank != 0:
            return
        for rank in range(1, self._world.size):
            if not (path := stacks_file(self._stacks, rank)).exists():
                replace_file(path, [self._board.read(path.name) or b""])

    def _report(self) -> None:
        message = f"Stalled at step {self._state.step}"
        if self._stacks is not None:
            message += f": {where_it_stalled(self._stacks)}. The stacks are in {self._stacks}"
        tell(f"{message}. There was no progress for {format_duration(self._seconds)}.")

    def _do_last_acts(self) -> None:
        for act in (*reversed(self.last_acts), sys.stdout.flush):
            with suppress(Exception):
                act()


def _start(work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, name="onward-watchdog", daemon=True)
    thread.start()
    return thread
