"""Where a rank's part of a sharded tensor lies, and how to rebuild any part from saved ones."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from onward.errors import InputError
from onward.torchutil.placements import Box, sharding_of


def box_of(sharded: Any) -> Box:
    """This rank's part of a tensor that is to be loaded."""
    try:
        return sharding_of(sharded).box
    except ValueError as error:
        raise InputError(
            f"A DTensor of the shape {[*sharded.shape]} can't be loaded: {error}."
        ) from None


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
    fill(result.to_local(), box_of(like).corner, parts)
    return result  # type: ignore[no-any-return]
