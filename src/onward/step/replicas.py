"""The reduction over ranks that each have the whole model, or shards that FSDP2 reduces itself."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from onward.distributed import World, is_sharded
from onward.distributed.mesh import data_group
from onward.distributed.shards import local
from onward.distributed.spread import is_within_a_model
from onward.distributed.world import broadcast_from_first
from onward.metrics.scalars import Scalar
from onward.step.gate import gate_in_graph
from onward.step.loss import Loss
from onward.step.part_gradients import average_parts, complete_partial_sums
from onward.step.reduction import Reduction
from onward.step.sharers import SharersAgree
from onward.step.tally import Share, Tally
from onward.step.tensor_parallel import TensorParallelLoss
from onward.torchutil.modules import Buffers
from onward.torchutil.private import backward, broadcast

_HOST = torch.device("cpu")


class Replicas(Reduction):
    """DDP averages the gradients of whole parameters, during the last backward pass."""

    sees_every_batch = False

    def __init__(self, world: World, loss: Loss, *, exclusive: bool, sharded: bool) -> None:
        super().__init__(exclusive=exclusive, sharded=sharded)
        self.ranks, self._host_group, self._loss = world.size, world.group, loss
        self._group = data_group()
        self._ids: list[int] = []
        self._ddp: Any = None

    def begin(self, parameters: Sequence[Tensor]) -> None:
        super().begin(parameters)
        # A callback may change between steps which of them are trainable.
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        if (ids := [*map(id, trainable)]) == self._ids:
            return
        self._ids, self._ddp = ids, None
        if replicated := [parameter for parameter in trainable if not is_sharded(parameter)]:
            # Looking for unused parameters also stops DDP from rebuilding its buckets after the
            # first step, which would change the order of sums between a run and its resume.
            self._ddp = nn.parallel.DistributedDataParallel(
                _Holder(replicated),
                process_group=self._group,
                init_sync=False,
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
            )

    def finish(self, share: Share | None, tally: Tally) -> None:
        add_sums, inputs = self._start_sums(tally), self._inputs
        loss, seed, weight = share or (None, None, None)
        if loss is not None and weight is not None:
            gate_in_graph(loss, weight)
        if self._ddp is not None:
            self._ddp.module.use_spare()
            loss = self._ddp(loss)
            inputs = inputs and [*inputs, self._ddp.module.anchor]
        if loss is not None:
            backward(loss, inputs, seed)
        total, weight, *counts = add_sums()
        tally.cover_all_ranks(total, weight)
        tally.images, tally.videos = map(int, counts)

    def end_step(self, buffers: Buffers) -> None:
        """Rank 0's buffers are the ones that are saved, so all go on from those, as in DDP."""
        broadcast_from_first(buffers)

    def _start_sums(self, tally: Tally) -> Callable[[], list[Scalar]]:
        loss, counts = self._loss, [tally.images, tally.videos]
        if not loss.defers:
            tally.read()
            on_host = _start_sum([tally.total, tally.weight, *counts], _HOST, self._host_group)
            return lambda: on_host().tolist()
        # The record needs its counts at once, so they mustn't pass through a GPU.
        amounts = _start_sum([tally.total_on_device(), tally.weight], loss.device, self._group)
        counted = _start_sum(counts, _HOST, self._host_group)
        return lambda: loss.scalars.collect(amounts().unbind()) + counted().tolist()


class OverMesh(Reduction):
    """For a model that several ranks share, by tensor parallelism.

    Whole parameters and FSDP2's shards are reduced as ever, by `inner`. The other DTensors' parts
    are averaged over the replicas after the last backward pass.
    """

    def __init__(self, inner: Reduction, world: World, loss: TensorParallelLoss) -> None:
        super().__init__(exclusive=False, sharded=True)
        self.ranks, self.sees_every_batch = inner.ranks, inner.sees_every_batch
        self.needs_every_pass = inner.needs_every_pass
        self._inner, self._world, self._group = inner, world, data_group()
        self._agreement = SharersAgree(loss)
        self._parts: list[Tensor] = []

    def begin(self, parameters: Sequence[Tensor]) -> None:
        self._inner.begin(parameters)
        self._parameters = parameters
        self._parts = [p for p in parameters if p.requires_grad and is_within_a_model(p)]
        self._agreement.begin()

    def accumulate(self, share: Share | None) -> None:
        self._inner.accumulate(share)

    def finish(self, share: Share | None, tally: Tally) -> None:
        self._inner.finish(share, tally)
        complete_partial_sums(self._parts)
        if self._world.size > 1:
            average_parts(self._parts, self._world, self._group)
        self._agreement.check_pass(tally, self._parameters)

    def end_step(self, buffers: Buffers) -> None:
        """Each rank goes on from the buffers of the first replica's rank with the same part."""
        own = [local(each) for each in buffers if not is_sharded(each) or is_within_a_model(each)]
        if own and self._world.size > 1:
            broadcast(own, self._group)
        self._agreement.check_buffers(buffers)


def reduction_for(
    parameters: Sequence[Tensor], world: World, loss: Loss, *, exclusive: bool
) -> Reduction:
    sharded = any(map(is_sharded, parameters))
    if world.size == 1:
        reduction = Reduction(exclusive=exclusive, sharded=sharded)
    else:
        reduction = Replicas(world, loss, exclusive=exclusive, sharded=sharded)
    if isinstance(loss.function, TensorParallelLoss):
        return OverMesh(reduction, world, loss.function)
    return reduction


class _Holder(nn.Module):
    """Shows DDP one optimizer's parameters. Its forward pass only hands on a finished loss, so
    the user's module is never wrapped, and a loss may call it in any way, as often as it likes."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        super().__init__()
        last = parameters[-1]
        # The anchor comes last, because DDP expects gradients in reverse order.
        own = nn.Parameter(last.new_zeros(0)), nn.Parameter(last.new_zeros(()))
        self.held = nn.ParameterList([*parameters, *own])

    @property
    def anchor(self) -> Any:
        """DDP starts reducing when a first gradient arrives. This one's always does, even on a
        rank with no examples."""
        return self.held[-1]

    def use_spare(self) -> None:
        """When a last pass uses every parameter, DDP prints advice to turn off its search for
        unused ones, which users can't follow. So the last pass leaves out an empty parameter. That
        gets its gradient here, or DDP would wait for the GPU to learn if another rank had one."""
        spare = self.held[-2]
        spare.backward(spare.detach())

    def forward(self, loss: Tensor | None) -> Tensor:
        anchor: Tensor = self.anchor
        anchor.grad = None
        return anchor.real * 0 if loss is None else loss + anchor.real * 0


def _start_sum(
    values: Sequence[Scalar], device: torch.device, group: Any = None
) -> Callable[[], Tensor]:
    """Begin adding up `values` over the ranks. Calling the result gives the sums."""
    if device.type == "cpu":
        packed = torch.tensor([*map(float, values)], dtype=torch.float64, device=device)
    else:  # Filling needs no copy from the host, which would wait for the device.
        zero = torch.zeros((), dtype=torch.float64, device=device)
        packed = torch.stack([zero + value for value in values])
    pending = dist.all_reduce(packed, group=group, async_op=True)

    def finish() -> Tensor:
        pending.wait()
        return packed

    return finish
