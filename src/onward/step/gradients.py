"""Whole-gradient operations that treat plain, sparse and sharded tensors alike."""

from collections.abc import Sequence
from typing import Any

import torch

from onward.distributed import is_sharded
from onward.distributed.shards import local
from onward.metrics.scalars import Scalar
from onward.torchutil.private import multiply_each


def _values(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def gradients_of(parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [found for parameter in parameters if (found := parameter.grad) is not None]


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
        parts = [local(g) if is_sharded(g) else g for g in gradients]
        if isinstance(factor, torch.Tensor) and parts[0].dtype == torch.float32:
            factor = factor.float()  # or a GPU runs one kernel for each tensor
        with torch.no_grad():
            multiply_each(parts, factor)
