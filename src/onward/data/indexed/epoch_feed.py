"""The steps of an indexed dataset. They are a function of the step's number: nothing is saved."""

from collections.abc import Mapping
from typing import Any

from onward.data.batching import Batching
from onward.data.indexed.contents import files_of
from onward.data.indexed.epochs import Epochs, Origin, check_a_step_fits, place_of_parent
from onward.data.indexed.feed import IndexedFeed
from onward.data.indexed.order import Order
from onward.data.indexed.samplers import check_ranks_agree
from onward.data.shuffle import Indices
from onward.data.spec import Data


class EpochFeed(IndexedFeed):
    def __init__(self, data: Data, batching: Batching) -> None:
        super().__init__(data, data.dataset, batching)
        self._shuffle = batching.training if data.shuffle is None else data.shuffle
        self._order = Order(
            data, batching.seed, shuffle=self._shuffle, as_given=batching.orders_as_given
        )
        self._length = self._order.length
        given = None if data.order is None else self._order.indices(0, 0, self._length)
        check_ranks_agree(data.dataset, given, batching.world, refuse=not batching.orders_as_given)
        self._drops_steps = data.drop_last and batching.training
        if data.drop_last:
            self._drop_last()
        self._epochs = Epochs(
            self._order.length if self._drops_steps else self._length,
            batching.step_sizes,
            drop_last=self._drops_steps,
            origin=batching.origin and Origin(*batching.origin),
        )
        self.steps_per_epoch = self._epochs.steps_each

    def _drop_last(self) -> None:
        batching = self._batching
        unit = batching.step_sizes.largest if batching.training else batching.batch_size
        check_a_step_fits(self._length, unit, "examples")
        if not batching.schedule:  # Otherwise it differs from epoch to epoch.
            self._length -= self._length % unit

    def _select(self, step: int) -> tuple[int, int, int, bool]:
        return self._epochs.locate(step)

    def _indices(self, epoch: int, start: int, stop: int) -> Indices:
        return self._order.indices(epoch, start, stop)

    def steps_for(self, epochs: int) -> int:
        return self._epochs.steps_for(epochs)

    def identity(self) -> dict[str, Any]:
        own_order = self._data.order is not None
        only_some_have = {
            "orders_as_given": self._batching.orders_as_given,
            "drop_last": self._drops_steps and bool(self._batching.schedule),
            "files": files_of(self._data.dataset),
        }
        return {
            "dataset_length": len(self._data.dataset),
            "epoch_length": self._length,
            "order": "given" if own_order else "shuffled" if self._shuffle else "sequential",
        } | {key: value for key, value in only_some_have.items() if value}

    def origin_of_fork(self, parent: Mapping[str, Any], step: int, position: Any) -> Any:
        """After the examples that the parent has used, or with other data, at the start of the
        epoch that it was in."""
        epoch, start = place_of_parent(parent, step, position)
        start = start if self.has_the_examples_of(parent, step) else 0
        origin = self._epochs.origin_at(step, epoch, start)
        regular = self._epochs.locate(step)[:2] == (origin.epoch, origin.start)
        return None if regular and origin.end == self._length else [*origin]

    def has_the_examples_of(self, parent: Mapping[str, Any], step: int) -> bool:
        mine = self.identity()
        if any(parent.get(key) != mine.get(key) for key in ("order", "dataset_length", "files")):
            return False
        # An order of the user's may have another length, beyond what drop_last leaves out.
        dropped = self._order.length - parent["epoch_length"]
        return mine["order"] != "given" or dropped in range(
            parent["step_size"] if self._data.drop_last else 1
        )
