"""Adding up a step's batches in an order that only their numbers decide."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from onward.distributed import World
from onward.distributed.mesh import data_group
from onward.distributed.tree import Exchange, TreeSum
from onward.distributed.world import broadcast_from_first
from onward.metrics.scalars import Means
from onward.step.invariant.flat import FlatGradients
from onward.step.loss import Measured
from onward.step.reduction import Reduction
from onward.step.tally import Share, Tally
from onward.torchutil.modules import Buffers


class _Batches(NamedTuple):
    """What the batches of some ranks have measured."""

    batches: list[tuple[int, float, dict[str, float]]]
    """The offset, the weight and the figures of each."""
    images: int
    videos: int
    unused: set[int]
    """The numbers of the parameters for which none of them had a gradient."""

    def joined(self, other: "_Batches") -> "_Batches":
        counts = self.images + other.images, self.videos + other.videos
        return _Batches(self.batches + other.batches, *counts, self.unused & other.unused)


class FixedOrder(Reduction):
    """Each batch's gradient is a term of one tree, in one process too. Each batch starts from the
    same buffers, and those that the first has left are kept."""

    sees_every_batch = False

    def __init__(self, world: World, buffers: Buffers, *, exclusive: bool, sharded: bool) -> None:
        super().__init__(exclusive=exclusive, sharded=sharded)
        self._world, self._buffers = world, buffers

    def begin(self, parameters: Sequence[Tensor]) -> None:
        super().begin(parameters)
        self._buffers_before = self._buffers.copies()
        self._buffers_after: list[Tensor | None] | None = None

    def accumulate(self, share: Share | None) -> None:
        super().accumulate(share)
        if self._buffers_after is None:
            self._buffers_after = self._buffers.copies()
        self._buffers.put_back(self._buffers_before)

    def _keep_the_first_buffers(self) -> None:
        """After each evaluation, since another, or another loss, may follow in the same step."""
        if self._buffers_after is not None:
            self._buffers.put_back(self._buffers_after)
        if self._world.size > 1:
            broadcast_from_first(self._buffers)

    def _add_up_figures(self, tally: Tally, unused: set[int]) -> tuple[int, set[int]]:
        """Returns the step's number of batches, and the parameters that all leave `unused`."""
        tally.read()
        batches = [(offset, it.weight, it.figures) for offset, size, it in tally.batches if size]
        own = _Batches(batches, tally.images, tally.videos, unused)
        # The log adds up the ranks' means. With all of them on rank 0, that rounds nothing.
        tally.means = Means()

        def add_up(whole: _Batches) -> tuple[Any, ...]:
            total, whole_weight = 0.0, 0.0
            for _, weight, figures in sorted(whole.batches, key=lambda batch: batch[0]):
                total += Measured(weight, figures).add_to(tally.means)
                whole_weight += weight
            return total, whole_weight, whole.images, whole.videos, len(whole.batches), whole.unused

        sums = self._world.combine(lambda: own, _Batches.joined, add_up)
        total, weight, tally.images, tally.videos, count, unused = sums
        tally.cover_all_ranks(total, weight)
        return count, unused


class FixedOrderReplicas(FixedOrder):
    """A rank adds up its own subtrees, and exchanges those after its last backward pass."""

    def __init__(self, world: World, buffers: Buffers, *, exclusive: bool) -> None:
        super().__init__(world, buffers, exclusive=exclusive, sharded=False)
        self._group = data_group()
        self._known: list[Any] | None = None

    def begin(self, parameters: Sequence[Tensor]) -> None:
        super().begin(parameters)
        # A callback may change between steps which of them are trainable, or resize one.
        self._trainable = [*{id(p): p for p in parameters if p.requires_grad}.values()]
        if (known := [(id(p), p.shape, p.dtype) for p in self._trainable]) != self._known:
            self._known, self._gradients = known, FlatGradients(self._trainable)
            self._exchange = Exchange(self._gradients.like, self._group)
        self._sum, self._unused = TreeSum(), {*range(len(self._trainable))}

    def accumulate(self, share: Share | None) -> None:
        super().accumulate(share)
        self._unused = {number for number in self._unused if self._trainable[number].grad is None}
        self._sum.add(self._gradients.take())

    def finish(self, share: Share | None, tally: Tally) -> None:
        if tally.batches:
            self.accumulate(share)
        batches, unused = self._add_up_figures(tally, self._unused)
        self._gradients.give(self._exchange.total(self._sum, batches), unused)
        self._keep_the_first_buffers()
