"""The fixed order for a model from fully_shard, through FSDP2's hooks for custom collectives.

The ranks take the batches in turn, a round at a time. In place of FSDP2's reduce-scatter, each rank
receives its slice of every batch's gradient, and so gets the tree's terms in their order.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from onward.distributed import World
from onward.distributed.tree import TreeSum
from onward.errors import InputError
from onward.step.invariant.communication import CommunicationGuard
from onward.step.invariant.reduction import FixedOrder
from onward.step.tally import Share, Tally
from onward.torchutil.modules import Buffers
from onward.torchutil.tree import digest


class FixedOrderShards(FixedOrder):
    def __init__(
        self,
        world: World,
        buffers: Buffers,
        modules: Sequence[nn.Module],
        guard: CommunicationGuard,
    ) -> None:
        from torch.distributed.fsdp import FSDPModule

        super().__init__(world, buffers, exclusive=False, sharded=True)
        self._blocks: list[_Block] = []
        for module in (module for module in modules if isinstance(module, FSDPModule)):
            self._blocks.append(block := _Block())
            module.set_custom_all_gather(_AllGather(guard))  # type: ignore[arg-type]
            module.set_custom_reduce_scatter(block)  # type: ignore[arg-type]
            if world.size == 1:  # FSDP2 then has no reduce-scatter.
                module.set_all_reduce_hook(block.take_own)

    def begin(self, parameters: Sequence[Tensor]) -> None:
        super().begin(parameters)
        self._used: list[bool] | None = None
        for block in self._blocks:
            block.sums = []

    def accumulate(self, share: Share | None) -> None:
        self._run_round(share, self._world.size, is_last=False)
        for parameter in self._parameters:
            parameter.grad = None

    def finish(self, share: Share | None, tally: Tally) -> None:
        batches, _ = self._add_up_figures(tally, set())
        earlier = (len(tally.batches) - 1) * self._world.size
        self._run_round(share, batches - earlier, is_last=True)  # Any other ranks have dummies.
        used = int(digest(self._used)[:15], 16)
        if self._world.maxima([used, -used]) != [used, -used]:  # on every rank, if any differs
            raise _other_parameters()
        self._keep_the_first_buffers()

    def _run_round(self, share: Share | None, batches: int, *, is_last: bool) -> None:
        for block in self._blocks:
            block.batches, block.is_last, block.calls = batches, is_last, 0
        try:
            super().accumulate(share)
        finally:
            for block in self._blocks:
                block.batches = None
        used = [parameter.grad is not None for parameter in self._parameters]
        if self._used not in (None, used):
            raise _other_parameters()
        self._used = used


class _Collective:
    """What FSDP2 asks of a custom collective, beside calling it."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_Collective):
    def __init__(self, guard: CommunicationGuard) -> None:
        self._guard = guard

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> Any:
        with self._guard.allowing():
            return _flat_collective("all_gather")(output_tensor, input_tensor, group, async_op)


class _Block(_Collective):
    """The reduce-scatter of one module. FSDP2 gets its result in the step's last round."""

    batches: int | None = None
    """How many this round has. None outside Onward's passes, where FSDP2 works as usual."""
    is_last = False
    calls = 0

    def __init__(self) -> None:
        self.sums: list[tuple[int, TreeSum]] = []
        """With their lengths. A module that the loss calls twice may be reduced twice a round."""

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, **options: Any
    ) -> Any:
        if self.batches is None:
            reduce_scatter = _flat_collective("reduce_scatter")
            return reduce_scatter(output_tensor, input_tensor, op, group, **options)
        if op != dist.ReduceOp.AVG:  # FSDP2 then divides by factors that the ranks' number decides.
            raise InputError(
                "With rank_invariant, FSDP2 must reduce in float32 or bfloat16, and by its default "
                "factor. Set the MixedPrecisionPolicy's reduce_dtype to one of those, and leave "
                "out set_gradient_divide_factor and set_force_sum_reduction_for_comms."
            )
        received = torch.empty_like(input_tensor)
        dist.all_to_all_single(received, input_tensor, group=group)
        return self._add(received.view(group.size(), -1)[: self.batches], output_tensor)

    def take_own(self, gradient: Tensor) -> None:
        if self.batches is not None:
            self._add(gradient[None], gradient)

    def _add(self, terms: Tensor, result: Tensor) -> None:
        if self.calls == len(self.sums):
            self.sums.append((len(result), TreeSum()))
        (length, tree), self.calls = self.sums[self.calls], self.calls + 1
        if length != len(result):
            raise _other_parameters()
        for term in terms:
            tree.add([term.clone()])  # A view would keep all of `terms` in memory.
        if self.is_last:
            result.copy_(tree.total()[0])


def _flat_collective(kind: str) -> Any:
    """torch 2.13 has renamed these two, and warns of the old names."""
    former = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}
    return getattr(dist, f"{kind}_single", None) or getattr(dist, former[kind])


def _other_parameters() -> InputError:
    return InputError(
        "The batches of a step use different parameters, which fully_shard can't reduce over "
        "several ranks. For rank_invariant, give each rank the whole model."
    )
