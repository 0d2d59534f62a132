"""Whole-gradient operations that treat plain, sparse and sharded tensors alike."""

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist

from onward.distributed import invariance, is_sharded
from onward.distributed.shards import gathered, local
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
    if invariance.is_required():  # Sums over shards would round by their number.
        norms = [torch.linalg.vector_norm(gathered(gradient)) for gradient in gradients]
        return torch.nn.utils.get_total_norm(norms)
    by_layout: dict[Any, list[Any]] = {}
    for gradient in gradients:
        if is_sharded(sharded := cast(Any, gradient)):
            cut = tuple(not kind.is_replicate() for kind in sharded.placements)
            by_layout.setdefault((sharded.device_mesh, cut), []).append(sharded)
    for (mesh, cut), alike in by_layout.items():
        whole = _norm_of_shards(alike, mesh, cut)
        total = torch.hypot(whole, total.to(whole))
    return total


def _norm_of_shards(gradients: list[Any], mesh: Any, cut: tuple[bool, ...]) -> torch.Tensor:
    """They are all `cut` along the same dimensions of their `mesh`."""
    if sum(cut) == 1 and local(gradients[0]).device.type == mesh.device_type:
        # Runs with FSDP2 depend on how this rounds.
        whole: torch.Tensor = cast(Any, torch.nn.utils.get_total_norm(gradients)).full_tensor()
        return whole
    own = torch.nn.utils.get_total_norm([*map(local, gradients)])
    square = own.to(mesh.device_type, torch.float64).square()  # The parts may be offloaded.
    for dim in (dim for dim, is_cut in enumerate(cut) if is_cut and mesh.size(dim) > 1):
        dist.all_reduce(square, group=mesh.get_group(dim))
    return square.sqrt().to(own.dtype)


def multiply(gradients: Sequence[torch.Tensor], factor: Scalar) -> None:
    if gradients and (isinstance(factor, torch.Tensor) or factor != 1):
        parts = [local(g) if is_sharded(g) else g for g in gradients]
        on_device = isinstance(factor, torch.Tensor) and not factor.is_cpu
        if on_device and is_sharded(gradients[0]) and any(part.is_cpu for part in parts):
            factor = factor.item()  # FSDP2 has offloaded these, and so has waited already.
        if isinstance(factor, torch.Tensor) and parts[0].dtype == torch.float32:
            factor = factor.float()  # or a GPU runs one kernel for each tensor
        with torch.no_grad():
            multiply_each(parts, factor)
