"""Adding up a step's batches in an order that only their numbers decide."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from onward.distributed import World
from onward.distributed.mesh import data_group
from onward.distributed.tree import TreeSum
from onward.distributed.world import broadcast_from_first
from onward.metrics.scalars import Means
from onward.step.invariant.flat import FlatLayout, layouts_for
from onward.step.loss import Measured
from onward.step.reduction import Reduction
from onward.step.tally import Share, Tally
from onward.torchutil.modules import Buffers


class Report(NamedTuple):
    """What a rank tells the others of its batches."""

    batches: list[tuple[int, float, dict[str, float]]]
    """The offset, the weight and the figures of each."""
    images: int
    videos: int
    unused: set[int]
    """The numbers of the parameters for which none of them had a gradient."""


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

    def _add_up_figures(self, tally: Tally, unused: set[int]) -> list[Report]:
        tally.read()
        own = [(offset, it.weight, it.figures) for offset, size, it in tally.batches if size]
        reports: list[Report] = self._world.gather(Report(own, tally.images, tally.videos, unused))
        means, total, whole_weight = Means(), 0.0, 0.0
        batches = (batch for report in reports for batch in report.batches)
        for _, weight, figures in sorted(batches, key=lambda batch: batch[0]):
            total += Measured(weight, figures).add_to(means)
            whole_weight += weight
        tally.cover_all_ranks(total, whole_weight)
        tally.images = sum(report.images for report in reports)
        tally.videos = sum(report.videos for report in reports)
        # The log adds up the ranks' means. With all of them on one rank, that rounds nothing.
        tally.means = means if self._world.rank == 0 else Means()
        return reports


class FixedOrderReplicas(FixedOrder):
    """A rank adds up its own subtrees, and exchanges those after its last backward pass."""

    def __init__(self, world: World, buffers: Buffers, *, exclusive: bool) -> None:
        super().__init__(world, buffers, exclusive=exclusive, sharded=False)
        self._group = data_group()
        self._trainable: list[Tensor] = []
        self._known: list[Any] = []
        self._layouts: list[FlatLayout] = []

    def begin(self, parameters: Sequence[Tensor]) -> None:
        super().begin(parameters)
        # A callback may change between steps which of them are trainable, or resize one.
        self._trainable = [*{id(p): p for p in parameters if p.requires_grad}.values()]
        if (known := [(id(p), p.shape, p.dtype) for p in self._trainable]) != self._known:
            self._known, self._layouts = known, layouts_for(self._trainable, self._world.size)
        self._sums = [TreeSum() for _ in self._layouts]
        self._unused = {*range(len(self._trainable))}

    def accumulate(self, share: Share | None) -> None:
        super().accumulate(share)
        self._unused = {number for number in self._unused if self._trainable[number].grad is None}
        for layout, tree in zip(self._layouts, self._sums, strict=True):
            tree.add(layout.take_gradients())

    def finish(self, share: Share | None, tally: Tally) -> None:
        if tally.batches:
            self.accumulate(share)
        reports = self._add_up_figures(tally, self._unused)
        counts = [len(report.batches) for report in reports]
        unused = set.intersection(*(report.unused for report in reports))
        for layout, tree in zip(self._layouts, self._sums, strict=True):
            layout.give_gradients(tree.total_over_ranks(counts, layout.like, self._group), unused)
        self._keep_the_first_buffers()
