"""Joining the process group that a launcher describes, also after it has restarted the ranks."""

import atexit
import os
import sys
import time
import uuid
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from onward.distributed.processes import die_with_parent
from onward.distributed.world import forget_side_groups, is_joined
from onward.errors import InputError, some


def join(device: torch.device) -> None:
    """Join the process group that a launcher described in the environment, if it did."""
    if is_joined() or "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        if os.environ["WORLD_SIZE"] == "1":
            return
        raise InputError(
            f"RANK and WORLD_SIZE are set, but {' and '.join(missing)} not. "
            "Launch with torchrun, or unset them to train in one process."
        )
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun's ranks are outside its process group.
        die_with_parent(os.getppid())
    store, rank, size = next(rendezvous("env://"))
    prefixed = dist.PrefixStore(_fresh_prefix(store, rank, size), store)  # type: ignore[attr-defined]
    on_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=prefixed,
        rank=rank,
        world_size=size,
        device_id=device if on_gpu else None,
    )
    atexit.register(_leave)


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
    # After an error the peers may be stuck in a collective, and an orderly exit would wait for it.
    if is_joined() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
