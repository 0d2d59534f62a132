"""Telling a sharded tensor from a whole one."""

import sys
from typing import Any

import torch


def is_sharded(tensor: Any) -> bool:
    """Whether `tensor` is a DTensor, as the parameters are under FSDP2 or tensor parallelism."""
    # Whoever has a DTensor has imported its module, which takes too long to import for a look.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    """The part of `tensor` that this rank holds, sharing its memory."""
    part: torch.Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()
    return part


def like(sharded: Any, part: torch.Tensor) -> torch.Tensor:
    """A DTensor that is laid out as `sharded` is, and has `part` on this rank."""
    made: torch.Tensor = type(sharded).from_local(
        part, sharded.device_mesh, sharded.placements, shape=sharded.shape, stride=sharded.stride()
    )
    return made


def gathered(tensor: Any) -> torch.Tensor:
    """All of it, on every rank, even if FSDP2 has offloaded its shards."""
    if not is_sharded(tensor):
        return local(tensor)
    whole: torch.Tensor = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    return whole
