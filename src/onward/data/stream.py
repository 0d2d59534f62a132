"""The steps of an iterable dataset.

A stream is read one step ahead, since only that shows whether a step is its epoch's last.
"""

from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import partial
from itertools import count, cycle, islice
from typing import Any

from torch.utils.data import default_collate

from onward.data import failures, stretches
from onward.data.batching import Batching, Microbatch, StepData
from onward.data.spec import Data
from onward.data.stream_place import History, Position, StreamState, history_of
from onward.errors import CheckpointError, InputError, warn
from onward.torchutil import rng
from onward.torchutil.tree import digest, is_opaque


class StreamFeed:
    steps_per_epoch = None
    extra_steps = 0
    gives_host_tensors = False

    def __init__(self, data: Data, batching: Batching) -> None:
        self._data, self._stream, self._batching = data, data.dataset, batching
        self._world = batching.world
        self._per_rank = data.per_rank if self._world.size > 1 else False
        self._state = StreamState(self._stream, training=batching.training)
        self._history = history_of(data) if batching.training else History()
        self._one_shot = (
            batching.training and isinstance(self._stream, Iterator) and not self._state.complete
        )
        self.can_go_back = self._state.exists and not isinstance(self._stream, Iterator)
        """Whether examples that are read and not used can be had again."""
        self._iterator: Iterator[Any] | None = None
        self._restored = self._has_read = False
        self._read_before: dict[tuple[int, int], list[Any]] = {}
        self._upcoming: Iterator[StepData] | None = None
        self._spare: list[Any] = []
        if batching.training and batching.workers:
            warn(
                "A stream is read in the main process, whatever num_workers is: with workers its "
                "order would depend on their number, and it couldn't resume exactly."
            )
        if self._one_shot:
            warn(
                "This stream is an iterator, so it lasts one epoch. A resume is exact only if the "
                "same command builds it again from its beginning."
            )

    def identity(self) -> dict[str, Any]:
        return {"order": "stream", "drop_last": self._data.drop_last}

    def origin_of_fork(self, parent: Mapping[str, Any], step: int, position: Any) -> Any:
        """For going on at `step` of a run that had the identity `parent`, at its `position`."""
        goes_on = position and self.has_the_examples_of(parent, step)
        return stretches.after_fork(parent, position, self._batching) if goes_on else None

    def has_the_examples_of(self, parent: Mapping[str, Any], step: int) -> bool:
        """A stream that begins with the fork's first step is another one."""
        return bool(parent["order"] == "stream" and self._data.first_step != step)

    def _read_before_step(self, epoch: int, index: int) -> int:
        """How many examples of the epoch this rank has read by then."""
        parts = stretches.up_to(self._batching, epoch, index)
        return sum(steps * self._wanted(batching) for steps, batching in parts)

    def places(self, step: int, position: Position | None, examples: int) -> Sequence[int] | None:
        """A stream's examples go by their places in the epoch, if all ranks read the same."""
        if self._per_rank:
            return None
        first = self._read_before_step(position["epoch"], position["index"]) if position else 0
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
        if history.reads or (history.recent and self._state.exists and not rewinds):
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

    def _position(self, epoch: int, index: int) -> Position:
        return {
            "epoch": epoch,
            "index": index,
            **self._state.save(between_epochs=epoch > 0 and index == 0),
            "exhausted": self._iterator is None,
            "ranks": self._world.size if self._per_rank else None,
        }

    def steps(
        self, first: int, last: int | None, position: Any = None
    ) -> Generator[StepData, None, None]:
        upcoming, self._upcoming = self._upcoming, None
        if position or upcoming is None:
            upcoming = self._steps_from(first, position)
        yield from islice(upcoming, None if last is None else max(last - first, 0))

    def _steps_from(self, first: int, position: Position | None) -> Iterator[StepData]:
        epoch, index = self._seek(position) if position else (0, 0)
        items: list[Any] = []
        examples = passes = 0
        for step in count(first):
            if not examples:
                items, examples, passes = self._read_together(epoch, index)
            if not examples:
                raise InputError(
                    f"The stream gave no step's worth of examples in epoch {epoch}. It must not be "
                    "empty, and its __iter__ must start again from the beginning for each epoch."
                )
            load = partial(self._collate, step, items, passes, epoch, index)
            step_data = StepData(examples, epoch, False, load, self._position(epoch, index + 1))
            index += 1
            items, examples, passes = self._read_together(epoch, index)
            if not examples:
                epoch, index = epoch + 1, 0
                step_data.ends_epoch, step_data.position = True, self._position(epoch, 0)
            self._history.recent.append((step + 1, step_data.position))
            yield step_data
            if step_data.ends_epoch and not self._batching.training:
                return

    def check_position(self, position: Position | None) -> None:
        if position is None:  # A fork begins this stream.
            return
        ranks = position["ranks"]
        if ranks not in (None, self._world.size) or (self._per_rank and ranks is None):
            raise CheckpointError(
                f"Each rank reads a stream of its own, so this run resumes on {ranks or 1} ranks, "
                f"not on {self._world.size}. Or fork it, with fork_from and "
                "Data(stream, first_step=...), to begin the streams anew."
            )

    def _seek(self, position: Position) -> tuple[int, int]:
        epoch, index = position["epoch"], position["index"]
        if epoch or index:  # Before the first step, the ranks haven't compared their streams.
            self._per_rank = position["ranks"] is not None
        reads = dict(self._history.reads)
        if (epoch, index) in reads:
            self._read_before, self._iterator = reads, self._stream
        elif self._state.load(position):
            self._restored = True
            if index and not position["exhausted"]:
                self._open(epoch)
                self._restored = False
            elif index:
                self._state.end_pass()
        else:
            warn(
                f"The stream can't restore its place, so it is replayed: {index} steps of epoch "
                f"{epoch}. That is exact if it yields the same examples each time. "
                "With state_dict and load_state_dict (and no shuffle buffer) it needs no replay."
            )
            self._restored = position.get("epoch_state") is not None
            for earlier in range(index):
                self._read(epoch, earlier)
        return epoch, index

    def _open(self, epoch: int) -> None:
        # Alike on all ranks, so that equal streams look equal.
        _seed(stretches.batching_at(self._batching, epoch, 0), epoch, 0, 0)
        if self._batching.training and hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(epoch)
        self._iterator = iter(self._stream)

    def _take(self, wanted: int, epoch: int, place: int) -> list[Any]:
        """The next examples, of which the first is the epoch's number `place`."""
        items: list[Any] = []
        if self._iterator is None:
            return items
        try:
            items.extend(islice(self._iterator, wanted))
        except Exception as error:
            failures.note_example(error, str(place + len(items)), self._source(epoch))
            raise
        if not self._has_read:
            self._has_read = True
            self._state.look_for_shuffle_buffer(self._iterator)
        if len(items) < wanted:
            self._iterator = None
            self._state.end_pass()
        return items

    def _source(self, epoch: int) -> str:
        own = f" of rank {self._world.rank}" if self._per_rank else ""
        return f"{self._batching.source} (the stream{own} in epoch {epoch}, counted from 0)"

    def _wanted(self, batching: Batching) -> int:
        """How many examples this rank reads for a step."""
        if not self._per_rank:
            return batching.step_size
        return sum(size for _, size in batching.spans(batching.step_size, self._world.rank))

    def _read(self, epoch: int, index: int) -> list[Any]:
        """The examples that this rank reads for a step."""
        if self._read_before and (epoch, index) in self._read_before:
            return self._read_before.pop((epoch, index))
        batching, world = stretches.batching_at(self._batching, epoch, index), self._world
        items = []
        if index == 0:
            self._open(epoch)
            items = self._take(1, epoch, 0)
            if not items and self._restored:
                self._open(epoch)  # It was restored to the end of the epoch before.
                items = self._take(1, epoch, 0)
            self._restored = False
            if self._per_rank is None:
                self._per_rank = self._ranks_differ(items)
        _seed(batching, epoch, index + 1, world.rank if self._per_rank else 0)
        if self._per_rank and (
            self._data.drop_last or not batching.spans(batching.step_size, world.size - 1)
        ):
            raise InputError(
                "When each rank has a stream of its own, drop_last must be off and "
                f"batch_size at least the number of ranks, {world.size}."
            )
        wanted, before = self._wanted(batching), self._read_before_step(epoch, index)
        items += self._take(wanted - len(items), epoch, before + len(items))
        if self._data.drop_last:
            unit = wanted if batching.training else batching.batch_size
            del items[len(items) - len(items) % unit :]
        if self._one_shot:
            self._history.reads.append(((epoch, index), items))
        return items

    def _ranks_differ(self, first: list[Any]) -> bool:
        differ = len(set(self._world.gather(digest(first)))) > 1
        if not differ and is_opaque(first):
            raise InputError(
                "The ranks can't compare this stream's examples. Pass Data(stream, per_rank=True) "
                "if each rank has its own part of the data, and False if all have the whole."
            )
        return differ

    def _read_together(self, epoch: int, index: int) -> tuple[list[Any], int, int]:
        """This rank's examples, the step's number of examples, and the most passes of any rank."""
        items = self._read(epoch, index)
        shares = self._share(items)
        counts = self._world.gather(
            (len(items), sum(len(share) for _, share in shares), len(shares))
        )
        read, taken, passes = zip(*counts, strict=True)
        if not self._per_rank and len(set(read)) > 1:
            warn(
                "The ranks' streams begin alike but differ in length, so some examples are left "
                "out. If each rank has a stream of its own, pass Data(stream, per_rank=True)."
            )
        return items, sum(taken), max(passes)

    def _share(self, items: list[Any]) -> list[tuple[int, list[Any]]]:
        batching, rank = self._batching, self._world.rank
        if not self._per_rank:
            return [(at, items[at : at + size]) for at, size in batching.spans(len(items), rank)]
        rest = iter(items)
        shares = [
            (at, [*islice(rest, size)]) for at, size in batching.spans(batching.step_size, rank)
        ]
        return [(offset, share) for offset, share in shares if share]

    def _collate(
        self, step: int, items: list[Any], passes: int, epoch: int, index: int
    ) -> list[Microbatch]:
        batching, collate = self._batching, self._data.collate_fn or default_collate
        shares = [(offset, share, len(share)) for offset, share in self._share(items)]
        if batching.lockstep:
            self._spare = items[: batching.batch_size] or self._spare
            if not self._spare:
                raise InputError("With a sharded model, every rank's stream needs an example.")
            shares += [(0, self._spare, 0)] * (passes - len(shares))
        elif not (batching.training or self._spare):
            self._spare = shares[0][1] if shares else items
        microbatches: list[Microbatch] = []
        for offset, share, size in shares:
            rng.seed_all(rng.derive(batching.seed, batching.purpose, *batching.place(step, offset)))
            try:
                microbatches.append(Microbatch(collate(share), offset, size))
            except Exception as error:
                within = sum(done.size for done in microbatches) if self._per_rank else offset
                first = self._read_before_step(epoch, index) + within
                names = [str(first + at) for at in range(len(share))]
                failures.note_batch(error, collate, share, names, self._source(epoch))
                raise
        return microbatches

    def dummy(self, size: int) -> Any:
        """A batch for a pass that counts for nothing: this rank's first examples, if it has any."""
        if not self._spare:
            raise InputError("When the loss communicates, every rank's stream needs an example.")
        return (self._data.collate_fn or default_collate)([*islice(cycle(self._spare), size)])


def _seed(batching: Batching, epoch: int, index: int, rank: int) -> None:
    rng.seed_all(rng.derive(batching.seed, batching.purpose, epoch, index, 1 + rank))
