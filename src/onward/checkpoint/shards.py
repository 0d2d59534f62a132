"""Where a rank's part of a sharded tensor lies, and how to rebuild any part from saved ones."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from onward.torchutil.private import shard_corner


def is_first_replica(sharded: Any) -> bool:
    """Whether this rank is the one to save its part, which others may hold too."""
    places = zip(sharded.placements, sharded.device_mesh.get_coordinate(), strict=True)
    return all(index == 0 for placement, index in places if placement.is_replicate())


def fill(
    target: torch.Tensor, corner: Sequence[int], parts: Iterable[tuple[Sequence[int], torch.Tensor]]
) -> None:
    """Copy into `target`, which lies at `corner`, whatever each saved part has of it."""
    missing = target.numel()
    for origin, part in parts:
        into, source = target, part
        for dim, (here, there) in enumerate(zip(corner, origin, strict=True)):
            start = max(here, there)
            length = min(here + target.shape[dim], there + part.shape[dim]) - start
            if length <= 0:
                break
            into = into.narrow(dim, start - here, length)
            source = source.narrow(dim, start - there, length)
        else:
            into.copy_(source)
            missing -= into.numel()
    if missing:
        raise ValueError("the shards of a tensor don't cover it exactly")


def sharded_like(
    like: Any, dtype: torch.dtype, parts: Iterable[tuple[Sequence[int], torch.Tensor]]
) -> torch.Tensor:
    """A tensor that is sharded as `like` is, with this rank's part read from `parts`."""
    result: Any = torch.empty_like(like.detach(), dtype=dtype)
    fill(result.to_local(), shard_corner(like), parts)
    return result  # type: ignore[no-any-return]
