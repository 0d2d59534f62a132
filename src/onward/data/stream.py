"""The steps of an iterable dataset.

A stream is read one step ahead, since only that shows whether a step is its epoch's last.
"""

import copy
from collections.abc import Generator, Iterator
from functools import partial
from itertools import count, islice
from typing import Any

from torch.utils.data import default_collate

from onward.data.batching import Batching, Microbatch, StepData
from onward.data.spec import Data
from onward.errors import CheckpointError, InputError, warn
from onward.torchutil import rng
from onward.torchutil.tree import digest, is_opaque


class StreamFeed:
    steps_per_epoch = None
    gives_host_tensors = False

    def __init__(self, data: Data, batching: Batching) -> None:
        self._data, self._stream, self._batching = data, data.dataset, batching
        self._world = batching.world
        self._per_rank = data.per_rank if self._world.size > 1 else False
        self._stateful = batching.training and _saves_its_place(self._stream)
        self._iterator: Iterator[Any] | None = None
        self._restored = False
        self._spare: list[Any] = []
        if self._stateful and hasattr(self._stream, "restart_on_stop_iteration"):
            # When torchdata's Loader restarts itself, it goes on reporting its old state.
            self._stream.restart_on_stop_iteration = False
        if batching.training and batching.workers:
            warn(
                "A stream is read in the main process, whatever num_workers is: with workers its "
                "order would depend on their number, and it couldn't resume exactly."
            )
        if batching.training and isinstance(self._stream, Iterator) and not self._stateful:
            warn(
                "This stream is an iterator, so it lasts one epoch. A resume is exact only if the "
                "same command builds it again from its beginning."
            )

    def identity(self) -> dict[str, Any]:
        return {"order": "stream", "drop_last": self._data.drop_last}

    def indices(self, step: int) -> None:
        return None

    def first_position(self) -> dict[str, Any]:
        return self._position(0, 0)

    def _position(self, epoch: int, index: int) -> dict[str, Any]:
        return {
            "epoch": epoch,
            "index": index,
            "state": copy.deepcopy(self._stream.state_dict()) if self._stateful else None,
            "exhausted": self._iterator is None,
            "ranks": self._world.size if self._per_rank else None,
        }

    def steps(
        self, first: int, last: int | None, position: Any = None
    ) -> Generator[StepData, None, None]:
        epoch, index = self._seek(position) if position else (0, 0)
        items: list[Any] = []
        examples = passes = 0
        for step in count(first) if last is None else range(first, last):
            if not examples:
                items, examples, passes = self._read_together(epoch, index)
            if not examples:
                raise InputError(
                    f"The stream gave no step's worth of examples in epoch {epoch}. It must not be "
                    "empty, and its __iter__ must start again from the beginning for each epoch."
                )
            load = partial(self._collate, step, items, passes)
            step_data = StepData(examples, epoch, False, load, self._position(epoch, index + 1))
            index += 1
            items, examples, passes = self._read_together(epoch, index)
            if not examples:
                epoch, index = epoch + 1, 0
                step_data.ends_epoch, step_data.position = True, self._position(epoch, 0)
            yield step_data
            if step_data.ends_epoch and not self._batching.training:
                return

    def check_position(self, position: dict[str, Any]) -> None:
        ranks = position["ranks"]
        if ranks not in (None, self._world.size) or (self._per_rank and ranks is None):
            raise CheckpointError(
                f"Each rank reads a stream of its own, so this run resumes on {ranks or 1} ranks, "
                f"not on {self._world.size}. Or start a new run from it with init_from."
            )

    def _seek(self, position: dict[str, Any]) -> tuple[int, int]:
        epoch, index = position["epoch"], position["index"]
        self._per_rank = position["ranks"] is not None
        if self._stateful and position["state"] is not None:
            self._stream.load_state_dict(position["state"])
            self._restored = True
            if index and not position["exhausted"]:
                self._open(epoch)
                self._restored = False
        else:
            warn(
                f"The stream can't restore its place, so it is replayed: {index} steps of epoch "
                f"{epoch}. That is exact if it yields the same examples each time. "
                "With state_dict and load_state_dict (and no shuffle buffer) it needs no replay."
            )
            for earlier in range(index):
                self._read(epoch, earlier)
        return epoch, index

    def _open(self, epoch: int) -> None:
        self._seed(epoch, 0, 0)  # Alike on all ranks, so that equal streams look equal.
        if self._batching.training and hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(epoch)
        self._iterator = iter(self._stream)

    def _seed(self, epoch: int, index: int, rank: int) -> None:
        batching = self._batching
        rng.seed_all(rng.derive(batching.seed, batching.purpose, epoch, index, 1 + rank))

    def _take(self, wanted: int) -> list[Any]:
        items = [] if self._iterator is None else list(islice(self._iterator, wanted))
        if len(items) < wanted:
            self._iterator = None
        return items

    def _read(self, epoch: int, index: int) -> list[Any]:
        """The examples that this rank reads for a step."""
        batching, world = self._batching, self._world
        items = []
        if index == 0:
            self._open(epoch)
            items = self._take(1)
            if not items and self._restored:  # It was restored to the end of the epoch before.
                self._open(epoch)
                items = self._take(1)
            self._restored = False
            if self._per_rank is None:
                self._per_rank = self._ranks_differ(items)
        self._seed(epoch, index + 1, world.rank if self._per_rank else 0)
        wanted = batching.step_size
        if self._per_rank:
            if self._data.drop_last or not batching.spans(wanted, world.size - 1):
                raise InputError(
                    "When each rank has a stream of its own, drop_last must be off and "
                    f"batch_size at least the number of ranks, {world.size}."
                )
            wanted = sum(size for _, size in batching.spans(wanted, world.rank))
        items += self._take(wanted - len(items))
        if self._data.drop_last:
            unit = wanted if batching.training else batching.batch_size
            del items[len(items) - len(items) % unit :]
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

    def _collate(self, step: int, items: list[Any], passes: int) -> list[Microbatch]:
        batching = self._batching
        shares = [(offset, share, len(share)) for offset, share in self._share(items)]
        if batching.lockstep:
            self._spare = items[: batching.batch_size] or self._spare
            if not self._spare:
                raise InputError("With a sharded model, every rank's stream needs an example.")
            shares += [(0, self._spare, 0)] * (passes - len(shares))
        microbatches = []
        for offset, share, size in shares:
            rng.seed_all(rng.derive(batching.seed, batching.purpose, *batching.place(step, offset)))
            microbatches.append(
                Microbatch((self._data.collate_fn or default_collate)(share), offset, size)
            )
        return microbatches


def _saves_its_place(stream: Any) -> bool:
    if not (hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")):
        return False
    # Hugging Face's shuffle buffer is left out of the state, so such a stream would lose examples.
    stages: list[Any] = [getattr(stream, "_ex_iterable", None)]
    while stages:
        stage = stages.pop()
        if "BufferShuffled" in type(stage).__name__:
            return False
        stages += getattr(stage, "ex_iterables", [])
        stages += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []
    return True
