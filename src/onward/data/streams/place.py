"""What is known of a stream's place: in its own state, and from earlier fits in this process."""

import copy
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from onward.data.kinds import has_state
from onward.data.spec import Data
from onward.data.streams import hugging_face
from onward.data.streams.shuffle_buffer import ShuffleBuffer
from onward.errors import warn

Position = dict[str, Any]

# A feed is read a few steps ahead of the run, and the next fit goes on from the run's step.
_STEPS_KEPT = 6


class StreamState:
    """A stream's `state_dict`, used as far as it can be trusted."""

    def __init__(self, stream: Any, *, training: bool) -> None:
        self._stream = stream
        self.exists = training and has_state(stream)
        self.complete = self.exists
        """Whether it restores any place. Otherwise it serves for the start of an epoch only."""
        self._of_epoch: Any = None
        self._loaded = self._relied_on = False
        self.look_for_shuffle_buffer()
        if self.exists and hasattr(stream, "restart_on_stop_iteration"):
            # When torchdata's Loader restarts itself, it goes on reporting its old state.
            stream.restart_on_stop_iteration = False

    def look_for_shuffle_buffer(self, iterator: Any = None) -> None:
        """Call this again with the `iterator`, since a stream may build its source only then."""
        if not self.complete:
            return
        sources = hugging_face.streams_inside(self._stream, iterator)
        self.complete = not any(map(hugging_face.has_shuffle_buffer, sources))
        if self._relied_on and not self.complete:
            warn(
                "The stream's saved state leaves out a Hugging Face shuffle buffer, so this epoch "
                "loses the examples that were in it. Later resumes replay the stream instead."
            )

    def save(self, *, between_epochs: bool) -> Position:
        if self.complete:
            return {"state": copy.deepcopy(self._stream.state_dict())}
        if not self.exists:
            return {"state": None}
        if between_epochs:
            self._of_epoch = copy.deepcopy(self._stream.state_dict())
        return {"state": None, "epoch_state": self._of_epoch}

    def load(self, position: Position) -> bool:
        """Whether the stream now stands there. If not, it stands at the start of that epoch."""
        exact = self._relied_on = self.complete and position["state"] is not None
        self._of_epoch = position.get("epoch_state")
        state = position["state"] if exact else self._of_epoch
        if self.exists and state is not None:
            # A copy, since a stream may go on counting in what it is given.
            self._stream.load_state_dict(copy.deepcopy(state))
            self._loaded = True
            if not exact or position["index"] == 0:
                hugging_face.forget_loaded_states(self._stream, only_at_end=exact)
        return exact

    def end_pass(self) -> None:
        if self._loaded:
            hugging_face.forget_loaded_states(self._stream)
            self._loaded = False


class ReadHistory:
    """How far fits in this process have read a stream. Without a run folder, nothing else knows."""

    def __init__(self) -> None:
        self.first: tuple[int, Position] | None = None
        """The step at which the stream was first read, and its position before that."""
        self.recent: deque[tuple[int, Position]] = deque(maxlen=_STEPS_KEPT)
        self.reads: deque[tuple[tuple[int, int], list[Any]]] = deque(maxlen=_STEPS_KEPT + 1)
        """The last steps' examples by epoch and index, for an iterator, which can't go back."""
        self.buffer: ShuffleBuffer | None = None
        """What has been read from an iterator, and hasn't had its turn."""
        self.is_cut_off = False
        """Whether a read of an iterator was given up, which ends a generator for good."""

    def make_room(self, steps_ahead: int) -> None:
        """Keep more steps, for a feed whose workers read that much further ahead."""
        if (self.recent.maxlen or 0) < (steps := _STEPS_KEPT + steps_ahead):
            self.recent, self.reads = deque(self.recent, steps), deque(self.reads, steps + 1)

    def clear(self) -> None:
        self.first = None
        self.recent.clear()
        self.reads.clear()


_histories: dict[int, ReadHistory] = {}


def history_of(data: Data) -> ReadHistory:
    """It lasts as long as the stream, or, where that can't be watched, as long as its Data."""
    owner = data.dataset if type(data.dataset).__weakrefoffset__ else data
    if id(owner) not in _histories:
        _histories[id(owner)] = ReadHistory()
        weakref.finalize(owner, _histories.pop, id(owner))
    return _histories[id(owner)]


@contextmanager
def putting_back(data: Data) -> Iterator[None]:
    """Whatever the block reads of a stream that has a state, it ends where it stood."""
    if not (data.is_stream and StreamState(data.dataset, training=True).exists):
        yield
        return
    state, history = copy.deepcopy(data.dataset.state_dict()), history_of(data)
    known = {name: copy.copy(value) for name, value in vars(history).items()}
    try:
        yield
    finally:
        data.dataset.load_state_dict(state)
        vars(history).update(known)
