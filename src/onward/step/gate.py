"""Keeping a microbatch of weight 0 out of the gradient, where the host doesn't know the weight.

A factor of 0 wouldn't do, since such a loss is often NaN, and so is 0 × NaN. Nor would leaving the
backward pass out: that means waiting for the GPU, and other ranks may count on the pass.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onward.distributed.shards import is_sharded, like, local
from onward.step.gradients import gradients_of
from onward.torchutil.graph import nodes_behind
from onward.torchutil.private import add_each, sparse_parts, zero_each_unless

_FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Above this size a second copy of the gradient costs more than an operation for each parameter.
_MOST_BYTES_SET_ASIDE = 2**30


class Gate:
    """Clears a whole gradient after its backward pass, in a fixed number of operations."""

    def __init__(self) -> None:
        self._keep: Tensor | None = None
        self._zeros: dict[torch.dtype, Tensor] = {}
        self._views: dict[tuple[Any, ...], Tensor | None] = {}

    @contextmanager
    def around_backward(
        self, loss: Tensor, weight: Tensor, parameters: Sequence[Tensor]
    ) -> Iterator[None]:
        """What earlier microbatches have added waits aside meanwhile."""
        earlier = {id(p): (p, p.grad) for p in parameters if p.grad is not None}.values()
        if sum(p.numel() * p.element_size() for p, _ in earlier) > _MOST_BYTES_SET_ASIDE:
            gate_in_graph(loss, weight)
            yield
            return
        for parameter, _ in earlier:
            parameter.grad = None
        yield
        self._clear(parameters, weight)
        sums, additions = [], []
        for parameter, before in earlier:
            fresh, parameter.grad = parameter.grad, before
            if fresh is not None and before.is_sparse:
                parameter.grad = fresh + before  # A dense one can't be added to it in place.
            elif fresh is not None:
                sums.append(before)
                additions.append(fresh)
        if sums:
            add_each(sums, additions)

    def _clear(self, parameters: Sequence[Tensor], weight: Tensor) -> None:
        if self._keep is None:
            self._keep = torch.zeros((), dtype=torch.float32, device=weight.device)
        keep = torch.gt(weight, 0, out=self._keep)
        by_dtype: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
        for parameter in parameters:
            if (gradient := parameter.grad) is None:
                continue
            if gradient.is_sparse or (zeros := self._zeros_like(gradient, parameters)) is None:
                parameter.grad = _cleared(gradient, keep > 0)
            else:
                group = by_dtype.setdefault(gradient.dtype, ([], []))
                group[0].append(gradient)
                group[1].append(zeros)
        for group in by_dtype.values():
            zero_each_unless(keep, *group)

    def _zeros_like(self, gradient: Tensor, parameters: Sequence[Tensor]) -> Tensor | None:
        """All are views of one block, as large as the largest gradient. None for a gradient that
        the fused kernel doesn't take."""
        dtype, shape, strides = gradient.dtype, gradient.shape, gradient.stride()
        key = type(gradient), gradient.device, dtype, shape, strides
        if key not in self._views:
            self._views[key] = None
            if self._suits_the_kernel(gradient):
                if dtype not in self._zeros or len(self._zeros[dtype]) < gradient.numel():
                    alike = (g for g in gradients_of(parameters) if g.dtype == dtype)
                    sizes = (g.numel() for g in alike if not g.is_sparse)
                    self._zeros[dtype] = gradient.new_zeros(max(sizes))
                self._views[key] = self._zeros[dtype].as_strided(shape, strides)
        return self._views[key]

    def _suits_the_kernel(self, gradient: Tensor) -> bool:
        assert self._keep is not None
        plain = type(gradient) is Tensor and gradient.dtype in _FUSED_DTYPES
        if not (plain and gradient.numel() and gradient.device == self._keep.device):
            return False
        # A like tensor keeps the strides only if they leave no gaps.
        return torch.empty_like(gradient, device="meta").stride() == gradient.stride()


def gate_in_graph(loss: Tensor, weight: Tensor) -> None:
    """Clear each parameter's gradient on its way there, at the price of an operation for each.

    DDP and FSDP2 send a gradient to the other ranks during the backward pass, so for them there is
    no afterwards. And FSDP2's parameters of the moment can be found only in the graph.
    """
    keep = weight > 0
    for node in nodes_behind(loss):
        children = [child for child, _ in node.next_functions]
        if to_leaves := {i for i, child in enumerate(children) if hasattr(child, "variable")}:
            node.register_hook(partial(_gated, keep, to_leaves))


def _gated(keep: Tensor, which: set[int], gradients: Any, _: Any) -> tuple[Any, ...]:
    return tuple(
        _cleared(g, keep) if i in which and g is not None else g for i, g in enumerate(gradients)
    )


def _cleared(gradient: Tensor, keep: Tensor) -> Tensor:
    if is_sharded(gradient):  # DTensor's own where() would add up a partial sum first.
        return like(gradient, _cleared(local(gradient), keep))
    if not gradient.is_sparse:
        return torch.where(keep if keep.is_cpu else keep.to(gradient.device), gradient, 0)
    indices, values, _ = sparse_parts(gradient)
    parts = indices, _cleared(values, keep), gradient.shape
    return torch.sparse_coo_tensor(*parts, check_invariants=False)
