"""Loading the steps of data that has indices. Subclasses say which indices each step has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import count
from typing import Any

from onward.data.batching import Batching, LoadRequest, Microbatch, StepData, Steps
from onward.data.loading.fetch import IndexFetcher
from onward.data.loading.gather import Gatherer
from onward.data.shuffle import Indices
from onward.data.spec import Data
from onward.torchutil import rng

Passes = list[tuple[int, int, bool]]
Gather = Callable[[Indices], Any]


class IndexedFeed(ABC):
    """Says which examples each step has. StreamFeed has the same methods, for a stream."""

    can_go_back = True
    steps_per_epoch: int | None = None

    def __init__(
        self, data: Data, dataset: Any, batching: Batching, gather: Gather | None = None
    ) -> None:
        """`dataset` is what the indices are for. `gather` is a quicker way to its batches, as host
        tensors, that runs no code of the user's."""
        self._data, self._batching = data, batching
        self.fetcher = IndexFetcher(dataset, data, batching)
        self._gather, self.gives_host_tensors = gather, gather is not None
        if (gatherer := Gatherer.of(data)) is not None:
            self._gather, self.gives_host_tensors = gatherer.gather, gatherer.on_host
        self.workers = batching.workers if self._gather is None else 0
        self._evenly = cache(self._divide_evenly)

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """What decides the examples of each step, beside the seed and the step size."""

    @abstractmethod
    def has_the_examples_of(self, parent: Mapping[str, Any], step: int) -> bool:
        """Whether a fork at `step` has its parent's data, judged by the identity `parent`."""

    @abstractmethod
    def origin_of_fork(self, parent: Mapping[str, Any], step: int, position: Any) -> Any:
        """The `Batching.origin` of a fork at `step` and `position`. `parent` is an identity."""

    @abstractmethod
    def _select(self, step: int) -> tuple[int, int, int, bool]:
        """A step's epoch, where in that it starts, its examples, and whether it ends the epoch."""

    @abstractmethod
    def _indices(self, epoch: int, start: int, stop: int) -> Indices: ...

    def steps_for(self, epochs: int) -> int | None:
        """How many steps a run of that many epochs has, if that can be known."""
        return None

    def figures(self, step: int) -> dict[str, float]:
        """What the log shows of the data after that many steps."""
        return {}

    def first_position(self, step: int = 0) -> Any:
        """Where a fit without a checkpoint begins. None if the step's number says it all."""
        return None

    def check_position(self, position: Any) -> None:
        """Refuse a saved position from which this job can't go on."""
        return

    def places(self, step: int, position: Any, examples: int) -> Sequence[int] | None:
        """What to call the examples of a step that begins at `position`."""
        return [*map(int, self.indices(step))]

    def indices(self, step: int) -> Indices:
        epoch, start, examples, _ = self._select(step)
        return self._indices(epoch, start, start + examples)

    def steps(self, first: int, last: int | None, position: Any = None) -> Steps:
        """Without a `last`, training's steps never end. Other steps end with their epoch."""
        for step in count(first) if last is None else range(first, last):
            epoch, start, examples, ends_epoch = self._select(step)
            batches, passes = self._divide(step, examples)
            load = partial(self._load, step, epoch, start, passes)
            requests = partial(self._requests, step, epoch, start, passes)
            yield StepData(examples, batches, epoch, start, ends_epoch, load, requests)
            if ends_epoch and not self._batching.training:
                return

    def _divide(self, step: int, examples: int) -> tuple[int, Passes]:
        """A step's number of batches, and this rank's passes."""
        return self._evenly(self._batching.batch_counts.size(step), examples)

    def _divide_evenly(self, full_step: int, examples: int) -> tuple[int, Passes]:
        batching = replace(self._batching, batches=full_step)
        batches = batching.cut(examples)
        return len(batches), batching.passes(batches)

    def _requests(self, step: int, epoch: int, start: int, passes: Passes) -> list[LoadRequest]:
        batching, requests = self._batching, []
        for offset, size, real in passes:
            seed = rng.derive(batching.seed, batching.purpose, *batching.place(step, start, offset))
            place = start + offset
            indices = self._indices(epoch, place, place + size)
            requests.append(LoadRequest(offset, size if real else 0, seed, indices, epoch, place))
        return requests

    def _load(self, step: int, epoch: int, start: int, passes: Passes) -> list[Microbatch]:
        if self._gather is None:
            return self.fetcher.load(self._requests(step, epoch, start, passes))
        microbatches = []
        for offset, size, real in passes:
            batch = self._gather(self._indices(epoch, start + offset, start + offset + size))
            microbatches.append(Microbatch(batch, offset, size if real else 0))
        return microbatches

    def dummy(self, size: int) -> Any:
        """A batch for a pass that counts for nothing: this rank's first examples, if it has any."""
        start = self._batching.world.rank * self._batching.batch_size
        start = start if len(self._indices(0, start, start + size)) == size else 0
        return self._load(0, 0, 0, [(start, size, False)])[0].batch
