"""The ranks of a job and the few things that they say to each other."""

import pickle
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from functools import partial, reduce
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.constants import default_pg_nccl_timeout

from onward.distributed.messages import Messages
from onward.distributed.shards import is_sharded
from onward.errors import OnwardError
from onward.torchutil import private

_SLOT_BYTES = 4096
# gloo's collectives go round a ring. One that is this short takes no longer than `Messages`, and
# much less where the ranks outnumber the cores.
_SHORT_RING = 8
_side_groups: dict[str, tuple[Any, Any]] = {}
_chosen_timeouts: dict[Any, timedelta] = {}


def is_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def forget_side_groups() -> None:
    _side_groups.clear()
    _chosen_timeouts.clear()


def forget_channel(channel: str) -> None:
    """Have the channel's next use make a new group. Every rank must call this."""
    _, group = _side_groups.pop(channel, (None, None))
    _chosen_timeouts.pop(group, None)


def set_timeout(timeout: timedelta) -> None:
    """Set the timeout of the default group, and of Onward's present and later groups."""
    default: Any = dist.group.WORLD
    for group in [default, *(side for parent, side in _side_groups.values() if parent is default)]:
        _set_timeout_of(group, timeout)


def _set_timeout_of(group: Any, timeout: timedelta) -> None:
    group.set_timeout(timeout)
    _chosen_timeouts[group] = timeout


def timeout_for_new_groups() -> timedelta | None:
    """The default group's timeout, which torch doesn't pass on. None stands for torch's own."""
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
    """The ranks of a job, and ways for them to exchange Python values.

    Get one with `World.on_host()`. Its `rank` is this process's number, and its `size` is the
    number of ranks. Every rank must make the same calls in the same order. In a single process
    they work too, and cost nothing.

    Args:
        group: a process group of torch's; by default that of all ranks.
        alone: treat this process as the only rank.
    """

    def __init__(self, group: Any = None, *, alone: bool = False) -> None:
        alone = alone or not is_joined()
        self.group = group
        self.rank: int = 0 if alone else dist.get_rank(group)
        self.size: int = 1 if alone else dist.get_world_size(group)

    @classmethod
    def on_host(cls, channel: str = "control", *, patient: bool = False) -> "World":
        """All ranks, over a gloo group, so that an exchange never waits for a GPU.

        Each `channel` is a group of its own. Give another thread its own channel, or it could get
        between this one's collectives. A `patient` channel has a timeout of 20 days, but a rank's
        death still ends its wait.
        """
        if cls().size == 1:
            return cls()
        parent, group = _side_groups.get(channel, (None, None))
        if parent is not dist.group.WORLD:
            group = dist.new_group(backend="gloo", timeout=timeout_for_new_groups())
            _side_groups[channel] = (dist.group.WORLD, group)
        if patient:
            _set_timeout_of(group, timedelta(days=20))
        return cls(group)

    def any(self, flag: bool) -> bool:
        """Whether `flag` is true on any rank. This needs a gloo group, as from `on_host`."""
        return flag if self.size == 1 else bool(self.maxima([flag])[0])

    def maxima(self, numbers: Sequence[int]) -> list[int]:
        """The largest of each number over the ranks. This needs a gloo group too."""
        if self.size == 1:
            return [*numbers]
        if self.size > _SHORT_RING:
            return self._messages().maxima(numbers)
        votes = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        dist.all_reduce(votes, dist.ReduceOp.MAX, self.group)
        return votes.tolist()

    def gather(self, value: Any) -> list[Any]:
        """Give each rank every rank's `value`, in rank order. The values must pickle.

        Each rank hears from all the others, so `combine` is better for what is frequent.
        """
        if self.size == 1:
            return [value]
        if self.size > _SHORT_RING and dist.get_backend(self.group) != "nccl":
            return self._messages().everyones(value)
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

    def on_first(self, work: Callable[[], Any]) -> Any:
        """Run `work()` on rank 0 alone, and give all ranks its result or its error."""
        return self.combine(work if self.rank == 0 else lambda: None, _first)

    def on_all(self, work: Callable[[], object]) -> None:
        """Run `work()` on every rank; if it fails anywhere, all raise."""

        def without_result() -> None:
            work()

        self.combine(without_result, _first)

    def gather_on_first(self, work: Callable[[], Any]) -> list[Any]:
        """Run `work()` on every rank. Rank 0 gets all results in rank order, and the others get an
        empty list. If it fails anywhere, all raise."""
        results: list[Any] = []
        self.combine(lambda: [work()], list.__add__, results.extend)
        return results

    def combine(
        self,
        work: Callable[[], Any],
        merge: Callable[[Any, Any], Any],
        finish: Callable[[Any], Any] = lambda merged: merged,
    ) -> Any:
        """Run `work()` on every rank, `merge` the results in pairs, and give all ranks what
        `finish` makes of that on rank 0. If any of these fails anywhere, all raise.

        The pairs keep the ranks' order and depend only on their number, so sums repeat. No rank
        hears from more than log₂(size) others.
        """
        if self.size == 1:
            return finish(work())
        errors: list[Exception] = []

        def unless_failed(function: Callable[..., Any], *values: Any) -> Any:
            if failures := [value for value in values if isinstance(value, _Failure)]:
                return failures[0]
            result, error = _attempt(partial(function, *values))
            errors.extend([error] if error is not None else [])
            return result

        mine, merging = unless_failed(work), partial(unless_failed, merge)
        if dist.get_backend(self.group) == "nccl":
            merged = reduce(merging, self.gather(mine))
            result = self.gather(None if self.rank else unless_failed(finish, merged))[0]
        else:
            merged = (messages := self._messages()).to_first(mine, merging)
            result = messages.from_first(None if self.rank else unless_failed(finish, merged))
        _raise_if_failed(result, errors[0] if errors else None)
        return result

    def _messages(self) -> Messages:
        group = dist.group.WORLD if self.group is None else self.group
        return Messages(group, _chosen_timeouts.get(group) or private.timeout_of(group))


class _Failure:
    """An error in a form that is sure to reach the other ranks."""

    def __init__(self, error: Exception) -> None:
        ours = isinstance(error, OnwardError) and type(error).__module__.startswith("onward.")
        self.kind = type(error) if ours else RuntimeError
        self.message = str(error) if ours else f"Another rank failed: {error!r}"


def _attempt(work: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return work(), None
    except Exception as error:
        return _Failure(error), error


def _raise_if_failed(result: Any, own_error: Exception | None) -> None:
    if own_error is not None:
        raise own_error
    if isinstance(result, _Failure):
        raise result.kind(result.message)


def _first(first: Any, _: Any) -> Any:
    return first


def broadcast_from_first(tensors: Iterable[torch.Tensor]) -> None:
    """Overwrite each tensor that isn't sharded with rank 0's."""
    if whole := [tensor.detach() for tensor in tensors if not is_sharded(tensor)]:
        private.broadcast(whole)
