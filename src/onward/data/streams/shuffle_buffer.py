"""Shuffling a stream through a buffer whose content follows from the stream's position.

Each example gets a turn: its position plus a random delay of up to two buffers. The buffer always
gives out the earliest turn, so it holds the latest turns of all that were read, and nothing in it
came more than three buffers ago (the first buffer's worth count as coming together). The usual
buffer, which gives out a random slot, can keep an example for any time, and so a resume would have
to read the stream again from its start.
"""

import heapq
from collections.abc import Callable
from typing import Any

from onward.torchutil import rng

_LONGEST_DELAY = 2  # in buffers


class ShuffleBuffer:
    def __init__(self, size: int, key: int, given: int = 0) -> None:
        """A buffer that resumes after it has `given` that many examples holds None for those that
        it held then. They leave during the steps that a resume reads again and drops."""
        self.size, self._key = size, key
        self.read = given and given + size
        self._oldest = max(self.read - (_LONGEST_DELAY + 2) * size, 0)
        self._turns = sorted(map(self._turn, range(self._oldest, self.read)))[-size:]
        self._held: dict[int, Any] = {position: None for _, position in self._turns}

    def _turn(self, position: int) -> tuple[float, int]:
        fraction = rng.derive(self._key, rng.Purpose.SHUFFLE_BUFFER, position) / 2**64
        # The first ones arrive together, so a stream that fits is shuffled evenly.
        return max(position, self.size) + fraction * _LONGEST_DELAY * self.size, position

    def take(self, wanted: int, read: Callable[[int], list[Any]]) -> list[Any]:
        """`read(count)` gives the stream's next examples, and fewer only at its end."""
        turns, held, given = self._turns, self._held, []
        for example in read(wanted + self.size - len(held)):
            held[self.read] = example
            heapq.heappush(turns, self._turn(self.read))
            self.read += 1
            if len(held) > self.size:
                given.append(held.pop(heapq.heappop(turns)[1]))
        while held and len(given) < wanted:
            given.append(held.pop(heapq.heappop(turns)[1]))
        return given

    def oldest(self) -> int:
        """The position from which the stream must be read again to fill it as it is."""
        while self._oldest < self.read and self._oldest not in self._held:
            self._oldest += 1
        return self._oldest
