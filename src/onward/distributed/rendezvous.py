"""Joining the process group that a launcher describes, also after it has restarted the ranks."""

import atexit
import os
import socket
import sys
import threading
import time
import uuid
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout
from torch.distributed.rendezvous import rendezvous

from onward.distributed import srun
from onward.distributed.world import World, forget_side_groups, is_joined, set_timeout
from onward.errors import InputError, some, warn
from onward.processes import die_with_parent

_SECONDS_BEFORE_A_NOTICE = 60
_unconfirmed: list[Any] = []
"""The group of srun's tasks, until they have turned out to share a run_dir."""


def join(device: torch.device, timeout: timedelta | None = None) -> None:
    """Join the process group that a launcher described in the environment, if it did. The
    `timeout` of collectives also holds for a group that was joined before."""
    if not is_joined():
        if task := srun.this_task():
            _join_tasks(task, device, timeout)
        elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            _join_ranks(device, timeout)
    if timeout is not None and is_joined():
        set_timeout(timeout)


def part_from_other_runs(run_dir: object) -> None:
    """srun's tasks join before they know their `run_dir`. If that differs between them, they are
    runs of their own, and each goes on alone."""
    if not is_joined() or dist.group.WORLD not in _unconfirmed:
        return
    try:
        places = set(World.on_host().gather(None if run_dir is None else str(run_dir)))
    except RuntimeError as error:
        error.add_note(f"Another of srun's tasks has ended, or doesn't train. {srun.OPT_OUT}")
        raise
    if len(places) > 1:
        _leave()
        del os.environ["RANK"]
        srun.keep_apart()
    elif run_dir is not None:
        _unconfirmed.clear()
    elif not os.environ.get(srun.SWITCH):
        warn(
            f"srun's {World().size} tasks train one model together, since no run_dir tells them "
            f"apart. {srun.OPT_OUT} If not, {srun.SWITCH}=together silences this."
        )


def join_alone(device: torch.device) -> None:
    """Give a lone process a group of its own, as a mesh needs."""
    if not is_joined():
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(_backend_for(device), store=store, rank=0, world_size=1)
        atexit.register(_leave)


def _backend_for(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def _join_ranks(device: torch.device, timeout: timedelta | None) -> None:
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        if os.environ["WORLD_SIZE"] == "1":
            return
        raise InputError(
            f"RANK and WORLD_SIZE are set, but {' and '.join(missing)} not. "
            "Launch with torchrun, or unset them to train in one process."
        )
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun's ranks are outside its process group.
        die_with_parent(os.getppid())
    store, rank, size = next(rendezvous("env://", timeout=_time_to_arrive(timeout)))
    dist.init_process_group(
        _backend_for(device),
        store=_fresh_part(store, rank, size),
        rank=rank,
        world_size=size,
        timeout=timeout,
        device_id=device if device.type == "cuda" else None,
    )
    atexit.register(_leave)


def _join_tasks(task: srun.Task, device: torch.device, timeout: timedelta | None) -> None:
    place = f"{task.host}:{task.port}"
    waiting = f"Task {task.rank} is still waiting for srun's other tasks, at {place}."
    notice = threading.Timer(
        _SECONDS_BEFORE_A_NOTICE, print, [waiting, srun.OPT_OUT], {"file": sys.stderr}
    )
    notice.start()
    try:
        store = _meet(task, _time_to_arrive(timeout))
    except (OSError, dist.DistError) as error:
        raise ConnectionError(
            f"srun's {task.size} tasks could not meet at {place}. MASTER_ADDR and MASTER_PORT "
            f"choose another place. {srun.OPT_OUT}"
        ) from error
    finally:
        notice.cancel()
    # Without a device_id, NCCL starts at its first use. So runs of their own may share a GPU.
    dist.init_process_group(
        _backend_for(device), store=store, rank=task.rank, world_size=task.size, timeout=timeout
    )
    _unconfirmed.append(dist.group.WORLD)
    os.environ["RANK"] = str(task.rank)  # Not WORLD_SIZE too, or a subprocess would try to join.
    atexit.register(_leave)


def _meet(task: srun.Task, timeout: timedelta) -> Any:
    is_first, listener = task.rank == 0, None
    if is_first and task.host == srun.LOOPBACK:  # torch would listen on every interface.
        listener = socket.create_server((task.host, task.port)).detach()
    while True:
        store = dist.TCPStore(  # type: ignore[attr-defined]
            task.host,
            task.port,
            is_master=is_first,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=listener,
        )
        try:
            # Under the step's name, a task can't join another job that happens to have the port.
            return _fresh_part(_part(store, task.step), task.rank, task.size)
        except dist.DistNetworkError:
            # If each task runs several programs, that was the store of rank 0's previous one.
            if is_first:
                raise


def _time_to_arrive(timeout: timedelta | None) -> timedelta:
    """Ranks may start far apart, however quick their collectives are meant to be."""
    return max(timeout or default_pg_timeout, default_pg_timeout)


def _fresh_part(store: Any, rank: int, size: int) -> Any:
    return _part(store, _fresh_prefix(store, rank, size))


def _part(store: Any, prefix: str) -> Any:
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]


def _fresh_prefix(store: Any, rank: int, size: int) -> str:
    """A name that the ranks of this start share, and that no earlier start used.

    torchrun keeps one store across restarts, with the dead ranks' addresses in it, and each machine
    counts restarts in its own way. So every rank asks rank 0 under a name that it has just drawn.
    Rank 0 can't tell a dead rank's question from a new one, and answers until it has been heard.
    """
    name = f"onward/{uuid.uuid4()}"
    if rank != 0:
        store.set(f"onward/asking/{rank}", name)
        prefix: str = store.get(f"{name}/answer").decode()
        store.set(f"{prefix}/heard/{rank}", "yes")
        return prefix
    waiting, deadline = [*range(1, size)], time.monotonic() + store.timeout.total_seconds()
    while waiting := [other for other in waiting if not store.check([f"{name}/heard/{other}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"The ranks {some(waiting)} didn't join within {store.timeout}.")
        for other in waiting:
            store.set(store.get(f"onward/asking/{other}").decode() + "/answer", name)
        time.sleep(0.01)
    return name


def _leave() -> None:
    forget_side_groups()
    _unconfirmed.clear()
    # After an error the peers may be stuck in a collective, and an orderly exit would wait for it.
    if is_joined() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
