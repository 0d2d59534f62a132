"""The option `--restarts`: a process that stays small, and starts the job again when it fails."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from onward.cli.output import print_error
from onward.cli.ranks import is_srun_task
from onward.errors import (
    CheckpointError,
    DamagedCheckpointError,
    InputError,
    MissingExtraError,
    OnwardError,
)
from onward.processes import HANG_EXIT_CODE, SIGNALS, die_with_parent

_SUPERVISOR = "ONWARD_SUPERVISOR"
_REFUSAL = 78  # sysexits' EX_CONFIG. Only the supervisor sees it.
_MOST_IDLE_RESTARTS = 2


def supervise(arguments: Sequence[str], run_dir: str | None, restarts: int) -> int:
    """Run `onward ARGUMENTS` until it needs or deserves no restart, and return its exit code."""
    _refuse_what_cannot_restart(run_dir)
    assert run_dir is not None
    job = _SupervisedJob(arguments)
    newest, restarted = -1, 0
    idle = 0  # The restarts in a row that made no newer checkpoint.
    while True:
        code = job.run()
        if code == _REFUSAL:
            return 1
        if code == 0 or code - 128 in SIGNALS or job.signal:
            return code
        before, newest = newest, max(newest, _newest_checkpoint(run_dir))
        idle = idle + 1 if restarted and newest == before else 0
        if idle == _MOST_IDLE_RESTARTS:
            _announce(code, f"Giving up, since {idle} restarts in a row made no newer checkpoint.")
            return code
        if restarted == restarts:
            _announce(code, f"Giving up after {restarts} restart{'s' * (restarts > 1)}.")
            return code
        restarted += 1
        _announce(code, f"Restart {restarted} of {restarts}.")


class _SupervisedJob:
    """Starts the command, and passes this process's signals on to it."""

    def __init__(self, arguments: Sequence[str]) -> None:
        # -P, since the command `onward` doesn't import itself from the working folder either.
        self._command = [sys.executable, "-P", "-m", "onward", *arguments]
        self._environment = os.environ | {
            _SUPERVISOR: str(os.getpid()),
            "ONWARD_JOB_START": str(time.monotonic()),
        }
        self._child: subprocess.Popen[bytes] | None = None
        self.signal = 0
        for number in SIGNALS:
            signal.signal(number, self._pass_on)

    def _pass_on(self, number: int, _: object) -> None:
        self.signal = number
        if self._child is not None:
            self._child.send_signal(number)

    def run(self) -> int:
        """Its exit code, as a shell would give it."""
        if self.signal:
            return 128 + self.signal
        # In our session it would get a Ctrl-C from the terminal too, and two abort its save.
        child = subprocess.Popen(self._command, env=self._environment, start_new_session=True)
        self._child = child
        if self.signal:  # It came while there was nobody to pass it to.
            child.send_signal(self.signal)
        code = child.wait()
        return code if code >= 0 else 128 - code


def _refuse_what_cannot_restart(run_dir: str | None) -> None:
    if run_dir is None:
        raise InputError("--restarts needs a run_dir, or there would be nothing to resume.")
    refusal = "--restarts can't start one rank of several again, without the others."
    remedy = "Use torchrun's --max-restarts, or on one machine --ranks in place of the launcher."
    if "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError(f"{refusal} {remedy}")
    if is_srun_task():
        from onward.distributed.srun import OPT_OUT

        raise InputError(f"{refusal} {remedy} {OPT_OUT}")


def _newest_checkpoint(run_dir: str) -> int:
    from onward.status import read_status

    try:
        return max(read_status(run_dir).checkpoints, default=-1)
    except (OnwardError, OSError):  # The job didn't get as far as making its folder.
        return -1


def _announce(code: int, decision: str) -> None:
    names = {128 + number: f"was killed by {number.name}" for number in signal.Signals}
    what = "hung" if code == HANG_EXIT_CODE else names.get(code, f"failed with exit code {code}")
    print(f"The job {what}. {decision}", file=sys.stderr)


def die_with_supervisor() -> None:
    """End when the supervisor does, if this process is its child. Ranks follow their launcher."""
    if _SUPERVISOR in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:
        die_with_parent(int(os.environ[_SUPERVISOR]))


@contextmanager
def as_supervised() -> Iterator[None]:
    """Surround the job, and tell a supervisor of an error that every restart would meet again."""
    die_with_supervisor()
    is_supervised = os.environ.pop(_SUPERVISOR, None) is not None  # Our subprocesses aren't.
    try:
        yield
    except (InputError, MissingExtraError, CheckpointError) as error:
        if not is_supervised or isinstance(error, DamagedCheckpointError):
            raise
        print_error(error)
        raise SystemExit(_REFUSAL) from error
