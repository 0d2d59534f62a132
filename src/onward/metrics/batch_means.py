"""The means over the batches of a validation, which the ranks share between them."""

from collections import defaultdict
from itertools import chain

from onward.distributed import World
from onward.metrics.scalars import Means


class BatchMeans:
    """Each rank adds up its own batches, and then the ranks' sums are added."""

    def __init__(self) -> None:
        self._means = Means()

    def of_batch(self, offset: int) -> Means:
        """Where to add the figures of the batch at that offset."""
        return self._means

    def take(self, world: World) -> dict[str, float]:
        return self._means.take(world)


class OrderedMeans(BatchMeans):
    """The batches are kept apart until the end, and added in the dataset's order."""

    def __init__(self) -> None:
        self._by_offset: defaultdict[int, Means] = defaultdict(Means)

    def of_batch(self, offset: int) -> Means:
        return self._by_offset[offset]

    def take(self, world: World) -> dict[str, float]:
        own = [(offset, means.sums) for offset, means in self._by_offset.items()]
        # A dummy has the offset of a real batch, and no weight.
        batches = sorted(chain.from_iterable(world.gather(own)), key=lambda batch: batch[0])
        return Means.of(sums for _, sums in batches).take(World(alone=True))
