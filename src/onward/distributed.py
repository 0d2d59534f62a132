"""The ranks of a job and the few things that they say to each other."""

import atexit
import os
import pickle
import sys
import time
import uuid
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from onward.errors import InputError, some
from onward.interrupts import die_with_parent

_SLOT_BYTES = 4096
_side_groups: dict[str, tuple[Any, Any]] = {}


def is_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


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
        die_with_parent()
    store, rank, size = next(rendezvous("env://"))
    on_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=torch._C._distributed_c10d.PrefixStore(_fresh_prefix(store, rank, size), store),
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
    _side_groups.clear()
    # After an error the peers may be stuck in a collective, and an orderly exit would wait for it.
    if is_joined() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


class World:
    """The ranks of a process group. With a single process every exchange is free."""

    def __init__(self, group: Any = None, *, alone: bool = False) -> None:
        alone = alone or not is_joined()
        self.group = group
        self.rank: int = 0 if alone else dist.get_rank(group)
        self.size: int = 1 if alone else dist.get_world_size(group)

    @classmethod
    def on_host(cls, channel: str = "control") -> "World":
        """All ranks, over a gloo group of that name. Talk there never waits for a GPU, and a
        thread that has a channel to itself can't get between another's collectives."""
        if cls().size == 1:
            return cls()
        parent, group = _side_groups.get(channel, (None, None))
        if parent is not dist.group.WORLD:
            group = dist.new_group(backend="gloo")
            _side_groups[channel] = (dist.group.WORLD, group)
        return cls(group)

    def any(self, flag: bool) -> bool:
        """Whether `flag` holds on any rank of a group on the host."""
        if self.size == 1:
            return flag
        votes = torch.tensor([flag], dtype=torch.int32, device="cpu")
        dist.all_reduce(votes, group=self.group)
        return bool(votes)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, in rank order, by one collective (two when one is large)."""
        if self.size == 1:
            return [value]
        # These pickles pass between the job's own ranks only, as in all_gather_object.
        payload = pickle.dumps(value)
        message = len(payload).to_bytes(8, "little") + payload
        slots = self._gather_bytes(message, _SLOT_BYTES)
        longest = 8 + max(int.from_bytes(slot[:8], "little") for slot in slots)
        if longest > _SLOT_BYTES:
            slots = self._gather_bytes(message, longest)
        return [pickle.loads(slot[8:]) for slot in slots]

    def _gather_bytes(self, message: bytes, width: int) -> list[bytes]:
        mine = torch.frombuffer(bytearray(message[:width].ljust(width, b"\0")), dtype=torch.uint8)
        if dist.get_backend(self.group) == "nccl":
            mine = mine.cuda()
        slots = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(slots, mine, group=self.group)
        return [slot.cpu().numpy().tobytes() for slot in slots]

    def gather_outcomes(self, work: Any) -> list[Any]:
        """Run `work()` on every rank and gather the results; if it fails anywhere, all raise."""
        if self.size == 1:
            return [work()]
        failure = None
        try:
            mine = work()
        except Exception as error:
            failure = error
            mine = _Failure(error)
        outcomes = self.gather(mine)
        if failure is not None:
            raise failure
        for outcome in outcomes:
            if isinstance(outcome, _Failure):
                raise outcome.kind(outcome.message)
        return outcomes

    def on_first(self, work: Any) -> Any:
        """Run `work()` on rank 0 alone, and give all ranks its result or its error."""
        return self.gather_outcomes(work if self.rank == 0 else lambda: None)[0]


class _Failure:
    """An error in a form that is sure to reach the other ranks."""

    def __init__(self, error: Exception) -> None:
        ours = type(error).__module__ == InputError.__module__
        self.kind = type(error) if ours else RuntimeError
        self.message = str(error) if ours else f"Another rank failed: {error!r}"


def is_sharded(tensor: Any) -> bool:
    # Whoever has a DTensor has imported its module, which takes too long to import for a look.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    """The part of `tensor` that this rank holds, sharing its memory."""
    part: torch.Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()
    return part


def broadcast_from_first(tensors: Iterable[torch.Tensor]) -> None:
    """Overwrite each tensor with rank 0's, packed into few messages."""
    if whole := [tensor.detach() for tensor in tensors if not is_sharded(tensor)]:
        # What DistributedDataParallel itself calls; torch has no public form of it.
        dist._broadcast_coalesced(dist.group.WORLD, whole, 2**27, 0)  # type: ignore[arg-type,attr-defined,unused-ignore]
