"""The ranks of a job and the few things that they say to each other."""

import pickle
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.constants import default_pg_nccl_timeout

from onward.distributed.shards import is_sharded
from onward.errors import OnwardError
from onward.torchutil import private

_SLOT_BYTES = 4096
_side_groups: dict[str, tuple[Any, Any]] = {}
_chosen_timeouts: dict[Any, timedelta] = {}


def is_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def forget_side_groups() -> None:
    _side_groups.clear()
    _chosen_timeouts.clear()


def forget_channel(channel: str) -> None:
    """Its next use makes a new group. Every rank must call this."""
    _side_groups.pop(channel, None)


def set_timeout(timeout: timedelta) -> None:
    """For the collectives of the default group, and of Onward's groups, now and later."""
    default: Any = dist.group.WORLD
    _chosen_timeouts[default] = timeout
    for group in [default, *(side for parent, side in _side_groups.values() if parent is default)]:
        group.set_timeout(timeout)


def timeout_for_new_groups() -> timedelta | None:
    """The default group's, which torch doesn't pass on. None stands for torch's own."""
    if chosen := _chosen_timeouts.get(dist.group.WORLD):
        return chosen
    timeout = private.timeout_of(dist.group.WORLD)
    # NCCL's own 10 minutes are nobody's choice, and too short to wait for rank 0's work.
    is_nccls_own = dist.get_backend() == "nccl" and timeout == default_pg_nccl_timeout
    return None if is_nccls_own else timeout


def background_groups() -> list[Any]:
    """The groups in which Onward's other threads talk."""
    return [group for name, (_, group) in _side_groups.items() if name != "control"]


class World:
    """The ranks of a process group. With a single process every exchange is free."""

    def __init__(self, group: Any = None, *, alone: bool = False) -> None:
        alone = alone or not is_joined()
        self.group = group
        self.rank: int = 0 if alone else dist.get_rank(group)
        self.size: int = 1 if alone else dist.get_world_size(group)

    @classmethod
    def on_host(cls, channel: str = "control", *, patient: bool = False) -> "World":
        """All ranks, over a gloo group of that name. Talk there never waits for a GPU, and a
        thread that has a channel to itself can't get between another's collectives. A
        `patient` one has no timeout to speak of; a rank's death still ends its wait."""
        if cls().size == 1:
            return cls()
        parent, group = _side_groups.get(channel, (None, None))
        if parent is not dist.group.WORLD:
            group = dist.new_group(backend="gloo", timeout=timeout_for_new_groups())
            _side_groups[channel] = (dist.group.WORLD, group)
        if patient:
            group.set_timeout(timedelta(days=20))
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

    def gather_results(self, work: Any) -> list[Any]:
        """Run `work()` on every rank and gather the results; if it fails anywhere, all raise."""
        if self.size == 1:
            return [work()]
        failure = None
        try:
            mine = work()
        except Exception as error:
            failure = error
            mine = _Failure(error)
        results = self.gather(mine)
        if failure is not None:
            raise failure
        for result in results:
            if isinstance(result, _Failure):
                raise result.kind(result.message)
        return results

    def on_first(self, work: Any) -> Any:
        """Run `work()` on rank 0 alone, and give all ranks its result or its error."""
        return self.gather_results(work if self.rank == 0 else lambda: None)[0]


class _Failure:
    """An error in a form that is sure to reach the other ranks."""

    def __init__(self, error: Exception) -> None:
        ours = isinstance(error, OnwardError) and type(error).__module__.startswith("onward.")
        self.kind = type(error) if ours else RuntimeError
        self.message = str(error) if ours else f"Another rank failed: {error!r}"


def broadcast_from_first(tensors: Iterable[torch.Tensor]) -> None:
    """Overwrite each tensor that isn't sharded with rank 0's."""
    if whole := [tensor.detach() for tensor in tensors if not is_sharded(tensor)]:
        private.broadcast(whole)
