"""Small exchanges between the ranks of a gloo group, each in about log₂(ranks) rounds.

gloo's own all-reduce and all-gather go round a ring, so that even one flag passes through every
rank in turn. These are made of sends and receives instead.

The pickles here pass between the job's own ranks only, as in all_gather_object.
"""

import pickle
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# A message's length and its start. What doesn't fit follows in a second message.
_HEAD_BYTES = 256
# Apart from a script's own tags, and from each other: ranks that have parted ways must not take
# one kind of message for another.
_MAXIMA, _EVERYONES, _UP, _DOWN = (0x4F4E0000 + 0x100 * kind for kind in range(4))


class Messages:
    """Every rank of the group must make the same calls."""

    def __init__(self, group: Any, timeout: timedelta) -> None:
        """A send or a receive doesn't heed `group.set_timeout`, so it is given the `timeout`."""
        self._group, self._timeout = group, timeout
        self._rank: int = group.rank()
        self._size: int = group.size()

    def maxima(self, numbers: Sequence[int]) -> list[int]:
        """The largest of each number. Each round doubles the ranks that this one has heard of."""
        mine = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        theirs = torch.empty_like(mine)
        for distance in self._distances():
            to, source = self._neighbours(distance)
            tag = _MAXIMA + len(numbers)
            self._wait(self._receiving(theirs, source, tag), self._sending(mine, to, tag))
            torch.maximum(mine, theirs, out=mine)
        return mine.tolist()

    def everyones(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order. Each is received once, by Bruck's algorithm."""
        known = [pickle.dumps(value)]  # this rank's, and those of the ranks after it
        for distance in self._distances():
            to, source = self._neighbours(distance)
            sends = self._send(known[: self._size - distance], to, _EVERYONES)
            known += self._receive(source, _EVERYONES)
            self._wait(*sends)
        return [pickle.loads(known[(rank - self._rank) % self._size]) for rank in range(self._size)]

    def to_first(self, value: Any, merge: Callable[[Any, Any], Any]) -> Any:
        """On rank 0, all values merged: 0 with 1 and 2 with 3, then those two, and so on."""
        for child in self._children():
            value = merge(value, self._receive(child, _UP))
        if self._rank:
            self._wait(*self._send(value, self._parent(), _UP))
        return value

    def from_first(self, value: Any) -> Any:
        """Rank 0's value, which goes down the same tree."""
        payload = self._receive(self._parent(), _DOWN) if self._rank else pickle.dumps(value)
        for child in reversed(self._children()):
            self._wait(*self._send(payload, child, _DOWN))
        return pickle.loads(payload) if self._rank else value

    def _distances(self) -> Iterator[int]:
        return (1 << power for power in range((self._size - 1).bit_length()))

    def _neighbours(self, distance: int) -> tuple[int, int]:
        return (self._rank - distance) % self._size, (self._rank + distance) % self._size

    def _parent(self) -> int:
        return self._rank & (self._rank - 1)

    def _children(self) -> list[int]:
        rank = self._rank
        return [rank + d for d in self._distances() if not rank % (2 * d) and rank + d < self._size]

    def _send(self, value: Any, to: int, tag: int) -> list[Any]:
        payload = pickle.dumps(value)
        message = bytearray(len(payload).to_bytes(8, "little") + payload).ljust(_HEAD_BYTES, b"\0")
        whole = torch.frombuffer(message, dtype=torch.uint8)
        parts = whole[:_HEAD_BYTES], whole[_HEAD_BYTES:]
        return [self._sending(part, to, tag) for part in parts if len(part)]

    def _receive(self, source: int, tag: int) -> Any:
        def next_bytes(count: int) -> bytearray:
            buffer = torch.frombuffer(content := bytearray(count), dtype=torch.uint8)
            self._wait(self._receiving(buffer, source, tag))
            return content

        head = next_bytes(_HEAD_BYTES)
        rest = 8 + int.from_bytes(head[:8], "little") - _HEAD_BYTES
        return pickle.loads(head[8:] + next_bytes(rest) if rest > 0 else head[8:])

    def _sending(self, tensor: torch.Tensor, to: int, tag: int) -> Any:
        return dist.isend(tensor, group=self._group, tag=tag, group_dst=to)

    def _receiving(self, tensor: torch.Tensor, source: int, tag: int) -> Any:
        return dist.irecv(tensor, group=self._group, tag=tag, group_src=source)

    def _wait(self, *pending: Any) -> None:
        for work in pending:
            work.wait(self._timeout)
