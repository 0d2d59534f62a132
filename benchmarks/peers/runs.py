"""Running a contender's script in real processes, and again if its job sends itself a signal.

The processes are forked from one that has only imported the script, so none spends time on that.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
import torch.distributed as dist

from benchmarks.peers.job import SIGNALLED_STEP, STEPS, Job

TIME_LIMIT = 120  # seconds for one start


class Run(NamedTuple):
    weights: bytes
    log: list[tuple[int, float]]
    """Each logged step, with its loss."""
    steps_redone: int
    warnings: str
    """What the last start wrote to its standard error."""


def run(script, parent, **settings):
    job = Job(Path(tempfile.mkdtemp(dir=parent)), **settings)
    if job.signal:
        _start(script, job)
        if job.steps_computed != SIGNALLED_STEP:
            raise _failure(script, job, f"didn't end at its {job.signal.name}")
    if any(_start(script, job)):
        raise _failure(script, job, "failed")
    return Run(
        (job.folder / "weights").read_bytes(),
        script.read_log(job),
        job.steps_computed - STEPS,
        _warnings(job),
    )


def _warnings(job):
    return (job.folder / "stderr-0").read_text().replace(str(job.folder), "RUN")


def _failure(script, job, what):
    return RuntimeError(f"{script.__name__} {what}, on {job}:\n{_warnings(job)}")


def _start(script, job):
    """Returns the ranks' exit codes."""
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=_train, args=(script, job, n)) for n in range(job.ranks or 1)]
    for process in ranks:
        process.start()
    try:
        for process in ranks:
            _wait(process)
    finally:
        for process in ranks:
            with suppress(ProcessLookupError):  # A killed process leaves its data workers behind.
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
    return [process.exitcode for process in ranks]


def _wait(process):
    """A `join` with a limit would wait for orphaned data workers too, as they hold its pipe."""
    for _ in range(10 * TIME_LIMIT):
        process.join(0.1)
        if not process.is_alive():
            return


def _train(script, job, rank):
    os.setpgid(0, 0)
    for stream, path in ((sys.stdout, os.devnull), (sys.stderr, job.folder / f"stderr-{rank}")):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), stream.fileno())
    torch.set_num_threads(1)
    if job.ranks and job.ranks > 1:
        _join_ranks(job, rank)
    model = script.train(job)
    if rank == 0:
        (job.folder / "weights").write_bytes(safetensors.torch.save(model.state_dict()))


def _join_ranks(job, rank):
    """With torchrun's variables, but through a file, so that nothing listens beyond loopback."""
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(job.ranks)))
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    dist.init_process_group("gloo", f"file://{job.folder}/store", rank=rank, world_size=job.ranks)
