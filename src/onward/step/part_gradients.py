"""The gradients of tensor-parallel parameters, which neither DDP nor FSDP2 looks after."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from onward.distributed import World
from onward.distributed.shards import like, local
from onward.torchutil.private import copy_each
from onward.torchutil.private_meshes import arrived

_BUCKET_BYTES = 2**25


def complete_partial_sums(parameters: Sequence[Any]) -> None:
    """Lay each gradient out as its parameter is. With SequenceParallel, for one, a rank has only
    the term of its own tokens."""
    for parameter in parameters:
        if (gradient := parameter.grad) is not None and gradient.placements != parameter.placements:
            complete = gradient.redistribute(placements=parameter.placements)
            parameter.grad = like(parameter, arrived(local(complete)))


def average_parts(parameters: Sequence[Any], world: World, group: Any) -> None:
    """Over the replicas. As with DDP, a parameter that none of them has used keeps no gradient."""
    if not parameters:
        return
    uses = torch.tensor([p.grad is not None for p in parameters], dtype=torch.int32, device="cpu")
    dist.all_reduce(uses, group=world.group)
    used = [parameter for parameter, count in zip(parameters, uses.tolist(), strict=True) if count]
    for parameter in used:
        if parameter.grad is None:
            parameter.grad = like(parameter, torch.zeros_like(local(parameter)))
    for bucket in _buckets([local(parameter.grad) for parameter in used]):
        # Divided first, so that the sum can't overflow where the mean wouldn't.
        flat = torch.cat([part.reshape(-1) for part in bucket]).div_(world.size)
        dist.all_reduce(flat, group=group)
        means = flat.split([part.numel() for part in bucket])
        copy_each(bucket, [mean.view(p.shape) for mean, p in zip(means, bucket, strict=True)])


def _buckets(parts: list[Tensor]) -> Iterator[list[Tensor]]:
    """They depend on the model alone, so a resume adds up in the same order."""
    for dtype in dict.fromkeys(part.dtype for part in parts):
        bucket, size = list[Tensor](), 0
        for part in (part for part in parts if part.dtype == dtype and part.numel()):
            if bucket and size + part.nbytes > _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(part)
            size += part.nbytes
        if bucket:
            yield bucket
