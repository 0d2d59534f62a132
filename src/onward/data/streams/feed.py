"""The steps of an iterable dataset.

A stream is read one step ahead, since only that shows whether a step is its epoch's last.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import count, cycle, islice
from typing import Any, NamedTuple

from onward.data.batching import Batching, LoadRequest, Microbatch, StepData, Steps
from onward.data.loading import failures
from onward.data.loading.fetch import StreamFetcher
from onward.data.loading.workers import BATCHES_AHEAD
from onward.data.spec import Data
from onward.data.streams import stretches
from onward.data.streams.place import Position, ReadHistory, history_of
from onward.data.streams.reader import StreamReader
from onward.data.streams.shares import StreamShares
from onward.data.streams.stretches import Stretches
from onward.errors import CheckpointError, InputError, warn
from onward.torchutil import rng


class _Read(NamedTuple):
    """A step, as one rank has read it."""

    items: list[Any]
    examples: int
    """How many the step has on all ranks together."""
    passes: int
    """The most passes that any rank makes."""


class StreamFeed:
    """It has IndexedFeed's methods. A position is an epoch, a step's index in that, and a state."""

    steps_per_epoch = None
    gives_host_tensors = False

    def __init__(self, data: Data, batching: Batching) -> None:
        self._data, self._stream, self._batching = data, data.dataset, batching
        self.fetcher = StreamFetcher(data, batching)
        self._shares = StreamShares(data, batching.world)
        self.workers = 0 if data.transform is None else batching.workers
        self._reader = StreamReader(
            data, training=batching.training, note_failure=self._note_failure
        )
        self._history = history_of(data) if batching.training else ReadHistory()
        self._history.make_room(BATCHES_AHEAD * self.workers)
        state, is_iterator = self._reader.state, isinstance(self._stream, Iterator)
        self._one_shot = batching.training and is_iterator and not state.complete
        if self._one_shot and self._history.is_cut_off:
            raise InputError(
                "An earlier fit was interrupted in the middle of reading this iterator, which "
                "may have ended it or lost examples. Build the stream again."
            )
        self.can_go_back = state.exists and not is_iterator
        """Whether examples that are read and not used can be had again."""
        self._restored = False
        self._read_before: dict[tuple[int, int], list[Any]] = {}
        self._upcoming: Iterator[StepData] | None = None
        self._spare: list[Any] = []
        if batching.training and batching.workers and not self.workers:
            warn(
                "A stream is read in the main process, whatever num_workers is: with workers its "
                "order would depend on their number, and it couldn't resume exactly. To give them "
                "the work on each example, pass it as Data(stream, transform=...)."
            )
        if self._one_shot:
            warn(
                "This stream is an iterator, so it lasts one epoch. A resume is exact only if the "
                "same command builds it again from its beginning."
            )

    def identity(self) -> dict[str, Any]:
        size = self._data.shuffle_buffer
        shuffled = {"shuffle_buffer": size} if size else {}
        return {"order": "stream", "drop_last": self._data.drop_last, **shuffled}

    def steps_for(self, epochs: int) -> None:
        return None

    def figures(self, step: int) -> dict[str, float]:
        return {}

    def origin_of_fork(self, parent: Mapping[str, Any], step: int, position: Any) -> Any:
        """The `Batching.origin` of a fork at `step` and `position`. `parent` is an identity."""
        if not (position and self.has_the_examples_of(parent, step)):
            return None
        if position["index"] and parent.get("shuffle_buffer") != self._data.shuffle_buffer:
            raise CheckpointError(
                f"The parent's shuffle_buffer was {parent.get('shuffle_buffer')}, and within an "
                "epoch a fork can't change that without losing or repeating examples. Keep it, or "
                f"begin the stream anew with Data(stream, first_step={step})."
            )
        return stretches.after_fork(parent, step, position)

    def has_the_examples_of(self, parent: Mapping[str, Any], step: int) -> bool:
        """A stream that begins with the fork's first step is another one."""
        return bool(parent["order"] == "stream" and self._data.first_step != step)

    def _given_before(self, epoch: Stretches, index: int) -> int:
        """How many examples of the epoch this rank has had by then."""
        return sum(steps * self._shares.wanted(batching) for steps, batching in epoch.up_to(index))

    def places(self, step: int, position: Position | None, examples: int) -> Sequence[int] | None:
        """A stream's examples go by their places in the epoch, if all ranks read the same."""
        if self._shares.per_rank:
            return None
        number, index = (position["epoch"], position["index"]) if position else (0, 0)
        first = self._given_before(Stretches(self._batching, number, step - index), index)
        return range(first, first + examples)

    def indices(self, step: int) -> None:
        return None

    def first_position(self, step: int = 0) -> Position:
        """Where a fit without a checkpoint begins. `steps` then goes on from there."""
        history, origin = self._history, self._data.first_step
        if step <= origin:
            history.clear()
        if (position := dict(history.recent).get(step)) is not None:
            self._upcoming = self._steps_from(step, position)
            return position
        rewinds = history.first is not None and history.first[0] <= step
        if history.reads or (history.recent and self._reader.state.exists and not rewinds):
            raise InputError(
                f"This fit begins at step {step}, but an earlier one has read the stream to "
                "another place, from which it can't get there. Build the stream again."
            )
        if history.first is not None and rewinds:
            origin, position = history.first
            self._upcoming = self._steps_from(origin, position)
        else:
            origin, position = min(origin, step), self._position(0, 0)
            history.first, self._upcoming = (origin, position), self._steps_from(origin, None)
        if step > origin:
            warn(
                f"This fit begins at step {step}, so the stream's first {step - origin} steps are "
                "read and passed over. If its first example is meant for this step, pass "
                f"Data(stream, first_step={step})."
            )
        for passed in islice(self._upcoming, step - origin):
            position = passed.position
        return position

    def _position(self, epoch: int, index: int, *, saving: bool = False) -> Position:
        place = self._reader.position(epoch, index, saving=saving)
        return {"epoch": epoch, "index": index, **place, "ranks": self._shares.ranks}

    def check_position(self, position: Position | None) -> None:
        if position is not None:  # Otherwise a fork begins this stream.
            self._shares.check_ranks(position["ranks"])

    def steps(self, first: int, last: int | None, position: Any = None) -> Steps:
        upcoming, self._upcoming = self._upcoming, None
        if position or upcoming is None:
            upcoming = self._steps_from(first, position)
        try:
            yield from islice(upcoming, None if last is None else max(last - first, 0))
        finally:
            self._reader.close()

    def _steps_from(self, first: int, position: Position | None) -> Iterator[StepData]:
        number, index = (position["epoch"], position["index"]) if position else (0, 0)
        epoch, read = Stretches(self._batching, number, first - index), _Read([], 0, 0)
        if position:
            self._seek(epoch, position)
        for step in count(first):
            if not read.examples:
                read = self._read_together(epoch, index)
            if not read.examples:
                raise InputError(
                    f"The stream gave no step's worth of examples in epoch {number}. It must not "
                    "be empty, and its __iter__ must start again from the beginning for each epoch."
                )
            data = self._step_data(step, epoch, index, read)
            index += 1
            data.position = self._position(
                number, index, saving=self._batching.saves_after(step + 1)
            )
            read = self._read_together(epoch, index)
            if not read.examples:
                number, index = number + 1, 0
                epoch = Stretches(self._batching, number, step + 1)
                data.ends_epoch, data.position = True, self._position(number, 0)
            self._history.recent.append((step + 1, data.position))
            yield data
            if data.ends_epoch and not self._batching.training:
                return

    def _seek(self, epoch: Stretches, position: Position) -> None:
        number, index, reader = position["epoch"], position["index"], self._reader
        if number or index:  # Before the first step, the ranks haven't compared their streams.
            self._shares.per_rank = position["ranks"] is not None
        reads = dict(self._history.reads)
        if (number, index) in reads:
            given = self._given_before(epoch, max(reads)[1] + 1)
            reader.go_on(self._stream, number, given, self._history.buffer)
            self._read_before = reads
            return
        if (restored := reader.load(position)) is None:
            warn(
                f"The stream can't restore its place, so it is replayed: {index} steps of epoch "
                f"{number}. That is exact if it yields the same examples each time. With "
                "state_dict and load_state_dict it needs no replay, as long as it leaves its "
                "shuffling to Data(stream, shuffle_buffer=...)."
            )
            self._restored = position.get("epoch_state") is not None
        else:
            self._restored = restored == 0
            if restored and not position["exhausted"]:
                self._open(epoch, self._given_before(epoch, restored))
            reader.note_loaded(position, restored)
        for earlier in range(restored or 0, index):
            self._read(epoch, earlier)
            reader.position(number, earlier + 1)

    def _open(self, epoch: Stretches, given: int = 0) -> None:
        _seed(epoch.at(0), epoch.epoch, 0, 0)  # Alike on all ranks, so equal streams look equal.
        self._reader.open(epoch.epoch, epoch.at(0).seed, given)
        if self._one_shot:
            self._history.buffer = self._reader.buffer

    def _read(self, epoch: Stretches, index: int) -> list[Any]:
        """The examples that this rank reads for a step."""
        if self._read_before and (epoch.epoch, index) in self._read_before:
            return self._read_before.pop((epoch.epoch, index))
        batching, items = epoch.at(index), []
        if index == 0:
            self._open(epoch)
            items = self._reader.take(1)
            if not items and self._restored:
                self._open(epoch)  # It was restored to the end of the epoch before.
                items = self._reader.take(1)
            self._restored = False
            self._shares.compare(items)
        wanted = self._shares.wanted(batching)
        # Outside training a step has a batch for each rank, so there each batch has its own seed.
        parts = 1 if batching.training or self._shares.per_rank else batching.batches
        for part in range(1, parts + 1):
            _seed(batching, epoch.epoch, index * parts + part, self._shares.rank or 0)
            items += self._reader.take(wanted * part // parts - len(items))
            if len(items) < wanted * part // parts:
                break
        if self._data.drop_last:
            unit = wanted if batching.training else batching.batch_size
            del items[len(items) - len(items) % unit :]
        if self._one_shot:
            self._history.reads.append(((epoch.epoch, index), items))
        return items

    def _note_failure(self, error: Exception, epoch: int, place: int) -> None:
        failures.note_example(error, str(place), self.fetcher.source(epoch, self._shares.rank))

    def _read_together(self, epoch: Stretches, index: int) -> _Read:
        try:
            items = self._read(epoch, index)
            return _Read(items, *self._shares.count(items, epoch.at(index)))
        except BaseException as error:
            self._history.is_cut_off = not isinstance(error, Exception)
            raise

    def _step_data(self, step: int, epoch: Stretches, index: int, read: _Read) -> StepData:
        batching = epoch.at(index)
        start = sum(steps * earlier.step_size for steps, earlier in epoch.up_to(index))
        requests = partial(self._requests, step, epoch, index, start, read)
        batches, load = len(batching.cut(read.examples)), partial(self._load, requests)
        return StepData(read.examples, batches, epoch.epoch, start, False, load, requests)

    def _load(self, requests: partial[list[LoadRequest | None]]) -> list[Microbatch]:
        return self.fetcher.load(requests())

    def _requests(
        self, step: int, epoch: Stretches, index: int, start: int, read: _Read
    ) -> list[LoadRequest | None]:
        batching, items, rank = epoch.at(index), read.items, self._shares.rank
        shares = [(at, share, len(share)) for at, share in self._shares.of(items, batching)]
        if batching.lockstep:
            self._spare = items[: batching.batch_size] or self._spare
            if not self._spare:
                raise InputError("With a sharded model, every rank's stream needs an example.")
            shares += [(0, self._spare, 0)] * (read.passes - len(shares))
        elif not (batching.training or self._spare):
            self._spare = shares[0][1] if shares else items
        requests: list[LoadRequest | None] = []
        own_place = self._given_before(epoch, index)
        for offset, share, size in shares:
            seed = rng.derive(batching.seed, batching.purpose, *batching.place(step, start, offset))
            place = start + offset if rank is None else own_place
            requests.append(LoadRequest(offset, size, seed, share, epoch.epoch, place, rank))
            own_place += size
        # Workers read ahead by a number of requests, and the ranks must read in step.
        return requests + [None] * (read.passes - len(requests))

    def dummy(self, size: int) -> Any:
        """A batch for a pass that counts for nothing: this rank's first examples, if it has any."""
        if not self._spare:
            raise InputError("When the loss communicates, every rank's stream needs an example.")
        examples = [*islice(cycle(self._spare), size)]
        return self.fetcher.fetch(LoadRequest(0, 0, self._batching.seed, examples, 0, 0))


def _seed(batching: Batching, epoch: int, index: int, rank: int) -> None:
    rng.seed_all(rng.derive(batching.seed, batching.purpose, epoch, index, 1 + rank))
