"""Whole-gradient operations that treat plain, sparse and sharded tensors alike."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from onward.distributed import is_sharded
from onward.distributed.shards import local
from onward.metrics.scalars import Scalar
from onward.torchutil.private import multiply_each


def _values(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def norm(gradients: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    """The 2-norm of the whole gradient, the same on every rank."""
    plain = [_values(gradient) for gradient in gradients if not is_sharded(gradient)]
    total = torch.nn.utils.get_total_norm(plain) if plain else torch.zeros((), device=device)
    if len(plain) == len(gradients):
        return total
    of_shards: Any = torch.nn.utils.get_total_norm([g for g in gradients if is_sharded(g)])
    whole: torch.Tensor = of_shards.full_tensor()
    return torch.hypot(whole, total.to(whole))


def multiply(gradients: Sequence[torch.Tensor], factor: Scalar) -> None:
    if gradients and (isinstance(factor, torch.Tensor) or factor != 1):
        parts = [local(g) for g in gradients]
        if isinstance(factor, torch.Tensor) and parts[0].dtype == torch.float32:
            factor = factor.float()  # or a GPU runs one kernel for each tensor
        multiply_each(parts, factor)


def gate(loss: torch.Tensor, keep: torch.Tensor) -> None:
    """Let the backward pass of `loss` reach the parameters only if `keep` holds.

    Multiplying the loss by 0 wouldn't do, since 0 × NaN is NaN. Nor would leaving the pass out,
    when `keep` is on a GPU or other ranks count on this one's pass.
    """
    seen, pending = set(), [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        children = [child for child, _ in node.next_functions]
        if to_leaves := {i for i, child in enumerate(children) if hasattr(child, "variable")}:
            node.register_hook(partial(_gated, keep, to_leaves))
        pending += children


def _gated(keep: torch.Tensor, which: set[int], gradients: Any, _: Any) -> tuple[Any, ...]:
    return tuple(
        torch.where(keep, g, 0) if i in which and g is not None and not g.is_sparse else g
        for i, g in enumerate(gradients)
    )
