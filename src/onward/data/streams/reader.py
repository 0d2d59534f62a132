"""Reading a stream's examples, and noting from where they can be read again.

A stream is read ahead of the run, so its state must be copied before anyone knows whether a
checkpoint will want it. That is done only now and then. A position holds the last such copy, and a
resume reads the steps since then again.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from onward import liveness
from onward.data.settings import Watch
from onward.data.spec import Data
from onward.data.streams.place import Position, StreamState
from onward.data.streams.shuffle_buffer import ShuffleBuffer
from onward.torchutil import rng

_STEPS_BETWEEN_COPIES = 32


@dataclass(frozen=True)
class _Copy:
    """A copy of the stream's state, and where the stream stood when it was taken."""

    index: int
    """The index of the next step in the epoch."""
    read: int
    """How many examples of the epoch had been read."""
    exhausted: bool
    state: Any


class StreamReader:
    def __init__(
        self, data: Data, *, training: bool, note_failure: Callable[[Exception, int, int], None]
    ) -> None:
        """`note_failure` gets an error of the stream's, the epoch, and the place in that."""
        self._stream, self._buffer_size = data.dataset, data.shuffle_buffer
        self._training, self._note_failure = training, note_failure
        self.state = StreamState(self._stream, training=training)
        self.buffer: ShuffleBuffer | None = None
        self._iterator: Iterator[Any] | None = None
        self._epoch = self._read = 0
        self._has_read = False
        self._copies: deque[_Copy] = deque()
        self._watch: Watch | None = None

    def open(self, epoch: int, seed: int, given: int = 0) -> None:
        """Begin a pass, or with a state loaded, go on after the examples that it has `given`."""
        if self._training and hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(epoch)
        key, size = rng.derive(seed, rng.Purpose.SHUFFLE_BUFFER, epoch), self._buffer_size
        self.go_on(
            iter(self._stream), epoch, given, ShuffleBuffer(size, key, given) if size else None
        )

    def go_on(
        self, iterator: Iterator[Any], epoch: int, given: int, buffer: ShuffleBuffer | None
    ) -> None:
        self._iterator, self._epoch, self.buffer = iterator, epoch, buffer
        self._read = given if buffer is None else buffer.read

    def close(self) -> None:
        """Let go of the iterator, and so of any files and processes that only it holds."""
        self._iterator = self._watch = None

    def take(self, wanted: int) -> list[Any]:
        """The next examples. There are fewer only at the end of the pass."""
        return self._next(wanted) if self.buffer is None else self.buffer.take(wanted, self._next)

    def _next(self, wanted: int) -> list[Any]:
        items: list[Any] = []
        if self._iterator is None:
            return items
        try:
            for item in islice(self._iterator, wanted):
                items.append(item)
                liveness.beat()  # Filling a shuffle buffer, or a replay, may take long.
        except Exception as error:
            self._note_failure(error, self._epoch, self._read + len(items))
            raise
        self._read += len(items)
        if self._watch is not None:
            self._watch.reset()
        if not self._has_read:
            self._has_read = True
            self.state.look_for_shuffle_buffer(self._iterator)
        if len(items) < wanted:
            self._iterator = None
            self.state.end_pass()
        return items

    def position(self, epoch: int, index: int, *, saving: bool = False) -> Position:
        """Call this after each step is read. If it is known to be `saving`, a resume from there
        reads nothing twice but what the shuffle buffer needs."""
        exhausted, copies = self._iterator is None, self._copies
        if not self.state.complete:
            saved = self.state.save(between_epochs=epoch > 0 and index == 0)
            return {**saved, "exhausted": exhausted}
        if index == 0:
            copies.clear()
        if not copies or self._copy_is_due(index, saving):
            state = self.state.save(between_epochs=False)["state"]
            copies.append(_Copy(index, self._read if index else 0, exhausted, state))
            self._watch_from_here()
        needed = self._read if self.buffer is None else self.buffer.oldest()
        while len(copies) > 1 and copies[1].read <= needed:
            copies.popleft()
        last = copies[0]
        return {"state": last.state, "state_index": last.index, "exhausted": last.exhausted}

    def _copy_is_due(self, index: int, saving: bool) -> bool:
        if self.buffer is None:
            # Reading again wouldn't repeat what a callback has done to the stream.
            was_set = self._watch is not None and self._watch.saw_a_change()
            # From the first step on, since a stream may have no state before.
            return saving or was_set or index % _STEPS_BETWEEN_COPIES == 1
        return self._iterator is not None and self._read >= self._copies[-1].read + self.buffer.size

    def load(self, position: Position) -> int | None:
        """The index of the step that the stream then stands at, with `open` still to be called.
        None if it can't be restored, and so stands at the start of that epoch."""
        index: int = position["state_index" if "state_index" in position else "index"]
        self._copies.clear()
        if not self.state.load({**position, "index": index}):
            return None
        if index and position["exhausted"]:
            self.state.end_pass()
        return index

    def note_loaded(self, position: Position, index: int) -> None:
        """Later positions go on from the same copy."""
        self._copies.append(_Copy(index, self._read, position["exhausted"], position["state"]))
        self._watch_from_here()

    def _watch_from_here(self) -> None:
        if not self._buffer_size:  # With a buffer, only that decides when a copy is due.
            self._watch = Watch(self._stream)
