"""The steps of an indexed dataset. They are a function of the step's number: nothing is saved."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

from onward import rng
from onward.data.fetch import Fetcher, Gatherer, Ticket
from onward.data.order import Order
from onward.data.shuffle import Indices
from onward.data.spec import Data
from onward.data.work import Batching, Piece, Work
from onward.data.workers import worker_batches
from onward.errors import InputError


class IndexedFeed:
    def __init__(self, data: Data, batching: Batching) -> None:
        self._data, self._batching = data, batching
        self._shuffle = batching.training if data.shuffle is None else data.shuffle
        self._order = Order(data, batching.seed, shuffle=self._shuffle)
        self._gatherer = Gatherer.of(data)
        self.gives_host_tensors = self._gatherer is not None and self._gatherer.on_host
        self._passes = cache(batching.passes)
        self._step_size = batching.step_size
        self._length = self._order.length
        if data.drop_last:
            unit = self._step_size if batching.training else batching.batch_size
            if self._length < unit:
                raise InputError(
                    f"drop_last leaves nothing of {self._length} examples, because a step takes "
                    f"{unit}. Lower batch_size or grad_agg_freq, or keep the last step."
                )
            self._length -= self._length % unit
        self.steps_per_epoch: int = -(-self._length // self._step_size)

    def identity(self) -> dict[str, Any]:
        """What decides the examples of each step, beside the seed and the step size."""
        own_order = self._data.order is not None
        return {
            "the dataset's length": len(self._data.dataset),
            "the number of examples in an epoch": self._length,
            "the order": "given" if own_order else "shuffled" if self._shuffle else "not shuffled",
        }

    def first_position(self) -> None:
        return None

    def check_position(self, position: None) -> None:
        pass

    def _locate(self, step: int) -> tuple[int, int, int]:
        """A step's epoch, where in the epoch it starts, and how many examples it has."""
        epoch, within = divmod(step, self.steps_per_epoch)
        start = within * self._step_size
        return epoch, start, min(self._step_size, self._length - start)

    def indices(self, step: int) -> Indices:
        epoch, start, examples = self._locate(step)
        return self._order.indices(epoch, start, start + examples)

    def _ticket(self, step: int, offset: int, indices: Indices) -> Ticket:
        batching = self._batching
        return rng.derive(batching.seed, batching.purpose, *batching.place(step, offset)), indices

    def _tickets(self, steps: range) -> Iterator[Ticket]:
        for step in steps:
            indices = self.indices(step)
            for offset, size, _ in self._passes(len(indices)):
                yield self._ticket(step, offset, indices[offset : offset + size])

    def steps(
        self, first: int, last: int | None, position: Any = None
    ) -> Generator[Work, None, None]:
        steps = range(first, self.steps_per_epoch if last is None else last)
        with ExitStack() as stack:
            load = self._loader(steps, stack)
            for step in steps:
                epoch, start, examples = self._locate(step)
                ends_epoch = start + examples == self._length
                yield Work(examples, epoch, ends_epoch, partial(load, step, epoch, start, examples))

    def _loader(self, steps: range, stack: ExitStack) -> Callable[..., list[Piece]]:
        batching, fetcher = self._batching, Fetcher(self._data)
        gatherer, ready = self._gatherer, None
        if gatherer is None and batching.workers:
            tickets, pin = partial(self._tickets, steps), batching.device.type == "cuda"
            pool = worker_batches(fetcher, tickets, batching.workers, pin=pin)
            ready = stack.enter_context(pool)

        def load(step: int, epoch: int, start: int, examples: int) -> list[Piece]:
            pieces = []
            for offset, size, real in self._passes(examples):
                if ready is not None:
                    batch = next(ready)
                else:
                    indices = self._order.indices(epoch, start + offset, start + offset + size)
                    if gatherer is not None:
                        batch = gatherer.gather(indices)
                    else:
                        batch = fetcher[self._ticket(step, offset, indices)]
                pieces.append(Piece(batch, offset, size if real else 0))
            return pieces

        return load
