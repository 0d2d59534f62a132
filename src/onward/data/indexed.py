"""The steps of an indexed dataset. They are a function of the step's number: nothing is saved."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

from onward.data.batching import Batching, Microbatch, StepData
from onward.data.epochs import Epochs, Origin
from onward.data.fetch import Fetcher, Gatherer, LoadRequest
from onward.data.order import Order
from onward.data.samplers import check_ranks_agree
from onward.data.shuffle import Indices
from onward.data.spec import Data
from onward.data.workers import worker_batches
from onward.errors import InputError
from onward.torchutil import rng


class IndexedFeed:
    can_go_back = True

    def __init__(self, data: Data, batching: Batching) -> None:
        self._data, self._batching = data, batching
        self._shuffle = batching.training if data.shuffle is None else data.shuffle
        self._order = Order(
            data, batching.seed, shuffle=self._shuffle, as_given=batching.orders_as_given
        )
        self._gatherer = Gatherer.of(data)
        self.gives_host_tensors = self._gatherer is not None and self._gatherer.on_host
        self._passes = cache(batching.passes)
        self._step_size = batching.step_size
        self._length = self._order.length
        given = None if data.order is None else self._order.indices(0, 0, self._length)
        check_ranks_agree(data.dataset, given, batching.world, refuse=not batching.orders_as_given)
        if data.drop_last:
            unit = self._step_size if batching.training else batching.batch_size
            if self._length < unit:
                raise InputError(
                    f"drop_last leaves nothing of {self._length} examples, because a step takes "
                    f"{unit}. Lower batch_size or grad_agg_freq, or keep the last step."
                )
            self._length -= self._length % unit
        origin = batching.origin and Origin(*batching.origin)
        self._epochs = Epochs(self._length, self._step_size, origin)
        self.steps_per_epoch: int = self._epochs.steps_each
        self.extra_steps = self._epochs.extra_steps

    def identity(self) -> dict[str, Any]:
        """What decides the examples of each step, beside the seed and the step size."""
        own_order = self._data.order is not None
        return {
            "dataset_length": len(self._data.dataset),
            "epoch_length": self._length,
            "order": "given" if own_order else "shuffled" if self._shuffle else "sequential",
        } | ({"orders_as_given": True} if self._batching.orders_as_given else {})

    def first_position(self, step: int = 0) -> None:
        return None

    def check_position(self, position: None) -> None:
        pass

    def origin_of_fork(self, parent: Mapping[str, Any], step: int, position: Any) -> Any:
        """For going on at `step` of a run that had the identity `parent`: after the examples that
        it has used, or with other data, at the start of the epoch that it was in."""
        if parent["order"] == "stream":
            epoch, start = position["epoch"] if position else 0, 0
        else:
            origin = parent.get("origin") and Origin(*parent["origin"])
            epochs = Epochs(parent["epoch_length"], parent["step_size"], origin)
            epoch, start, _, _ = epochs.locate(step)
            start = start if self.has_the_examples_of(parent, step) else 0
        end = self._order.length
        if self._data.drop_last:
            end -= (end - start) % self._step_size
        if start >= end:
            epoch, start, end = epoch + 1, 0, self._length
        regular = self._epochs.locate(step)[:2] == (epoch, start) and end == self._length
        return None if regular else [step, epoch, start, end]

    def has_the_examples_of(self, parent: Mapping[str, Any], step: int) -> bool:
        """As far as its identity shows."""
        mine = self.identity()
        if any(parent.get(key) != mine[key] for key in ("order", "dataset_length")):
            return False
        # An order of the user's may have another length, beyond what drop_last leaves out.
        dropped = self._order.length - parent["epoch_length"]
        return mine["order"] != "given" or dropped in range(
            parent["step_size"] if self._data.drop_last else 1
        )

    def places(self, step: int, position: Any, examples: int) -> Sequence[int] | None:
        """What to call the examples of a step that begins at `position`."""
        return [*map(int, self.indices(step))]

    def indices(self, step: int) -> Indices:
        epoch, start, examples, _ = self._epochs.locate(step)
        return self._order.indices(epoch, start, start + examples)

    def _request(self, step: int, offset: int, indices: Indices) -> LoadRequest:
        batching = self._batching
        return rng.derive(batching.seed, batching.purpose, *batching.place(step, offset)), indices

    def _requests(self, steps: range) -> Iterator[LoadRequest]:
        for step in steps:
            indices = self.indices(step)
            for offset, size, _ in self._passes(len(indices)):
                yield self._request(step, offset, indices[offset : offset + size])

    def steps(
        self, first: int, last: int | None, position: Any = None
    ) -> Generator[StepData, None, None]:
        steps = range(first, self.steps_per_epoch if last is None else last)
        with ExitStack() as stack:
            load = self._loader(steps, stack)
            for step in steps:
                epoch, start, examples, ends_epoch = self._epochs.locate(step)
                yield StepData(
                    examples, epoch, ends_epoch, partial(load, step, epoch, start, examples)
                )

    def dummy(self, size: int) -> Any:
        """A batch for a pass that counts for nothing: this rank's first examples, if it has any."""
        start = self._batching.world.rank * self._batching.batch_size
        start = start if start + size <= self._length else 0
        indices = self._order.indices(0, start, start + size)
        if self._gatherer is not None:
            return self._gatherer.gather(indices)
        return Fetcher(self._data, self._batching.source)[self._request(0, start, indices)]

    def _loader(self, steps: range, stack: ExitStack) -> Callable[..., list[Microbatch]]:
        batching = self._batching
        fetcher = Fetcher(self._data, batching.source)
        gatherer, ready = self._gatherer, None
        if gatherer is None and batching.workers:
            requests, pin = partial(self._requests, steps), batching.device.type == "cuda"
            pool = worker_batches(fetcher, requests, batching.workers, pin=pin)
            ready = stack.enter_context(pool)

        def load(step: int, epoch: int, start: int, examples: int) -> list[Microbatch]:
            microbatches = []
            for offset, size, real in self._passes(examples):
                if ready is not None:
                    batch = next(ready)
                else:
                    indices = self._order.indices(epoch, start + offset, start + offset + size)
                    if gatherer is not None:
                        batch = gatherer.gather(indices)
                    else:
                        batch = fetcher[self._request(step, offset, indices)]
                microbatches.append(Microbatch(batch, offset, size if real else 0))
            return microbatches

        return load
