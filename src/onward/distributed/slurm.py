"""A fit as a SLURM job: when it is preempted, it saves and goes back into the queue."""

import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from onward.distributed.world import World
from onward.processes import SIGNALS


@contextmanager
def as_job() -> Iterator[None]:
    """Around a whole fit, on every rank."""
    try:
        yield
    except SystemExit as leaving:
        is_interrupted = leaving.code in [128 + number for number in SIGNALS]
        if is_interrupted and "SLURM_JOB_ID" in os.environ:
            _leave_together()
        raise


def _leave_together() -> None:
    """The ranks wait for the first, because a launcher ends them all as soon as one exits."""
    requeued, handler = False, signal.getsignal(signal.SIGTERM)
    may_handle = threading.current_thread() is threading.main_thread() and handler is not None
    if may_handle:  # A requeue sends a SIGTERM, which must not cut the script's own exit short.
        signal.signal(signal.SIGTERM, lambda *_: None)
    with suppress(RuntimeError):  # A rank that is gone already changes nothing about this exit.
        requeued = World.on_host().on_first(_requeue_if_preempted)
    if may_handle and not requeued:
        signal.signal(signal.SIGTERM, handler)


def _requeue_if_preempted() -> bool:
    """SLURM requeues a preempted job only if it is still running when its grace time ends. One
    that has saved and exits sooner would count as failed."""
    job = _job_id()
    try:
        fields = dict(re.findall(r"(\S+?)=(\S*)", _scontrol("show", "job", job)))
        is_preempted = fields.get("PreemptTime", "None") != "None"
        # Otherwise it was cancelled meanwhile, or SLURM has requeued it.
        is_running = fields.get("JobState", "RUNNING") == "RUNNING"
        if not (is_preempted and is_running) or fields.get("Requeue") == "0":
            return False
        _scontrol("requeue", job)
    except (OSError, subprocess.SubprocessError) as error:
        reason = getattr(error, "stderr", None) or error
        print(f"scontrol failed, so the job {job} isn't requeued: {reason}", file=sys.stderr)
        return False
    print(f"The job {job} was preempted, and is in SLURM's queue again.", file=sys.stderr)
    return True


def _job_id() -> str:
    """One element of an array has the array's own id, which would stand for all of them."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def _scontrol(*arguments: str) -> str:
    command = ["scontrol", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
