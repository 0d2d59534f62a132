"""Telling whether a tensor has changed, without keeping a copy of it.

Every byte is read. A sample would miss a small change, and torch's version counter misses
whatever goes through `.data` or NumPy.
"""

from collections.abc import Mapping
from itertools import pairwise, product
from typing import Any

import torch

from onward.distributed import World, is_sharded
from onward.distributed.shards import local
from onward.torchutil.placements import sharding_of
from onward.torchutil.tree import digest

Pieced = tuple[str, list[list[int]]]
"""A fingerprint of a tensor's shards, and for each dimension where they start and end. A tensor
that was whole has no such bounds."""


def fingerprint(tensor: torch.Tensor) -> str:
    return digest([str(tensor.dtype), str([*tensor.shape]), for_reading(tensor)])


def for_reading(live: torch.Tensor) -> torch.Tensor:
    """The same values, on a storage object of their own. torch never again resizes a storage whose
    bytes NumPy has seen, and a quantizer's observer resizes its buffers."""
    if not live.is_cpu:  # It is copied to the host anyway.
        return live
    if live.layout != torch.strided or live.is_quantized:
        return live.detach().clone()
    plain = live.detach().resolve_conj().resolve_neg()
    same_memory: Any = plain.untyped_storage()[:]
    view = torch.empty(0, dtype=plain.dtype, device="cpu")
    return view.set_(same_memory, plain.storage_offset(), plain.shape, plain.stride())


def view_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for dense tensors that are the same memory seen the same way, as tied weights are."""
    place = tensor.device, tensor.data_ptr(), tensor.stride()
    return *place, tensor.is_conj(), tensor.is_neg(), tensor.shape, tensor.dtype


def fingerprint_together(tensors: Mapping[Any, torch.Tensor], world: World) -> dict[Any, Pieced]:
    """Every rank calls this, and reads only its own shards. Rank 0 reads the whole tensors,
    and gets the result."""
    shardings = {key: sharding_of(tensor) for key, tensor in tensors.items() if is_sharded(tensor)}
    sharded = {key: tensors[key] for key, sharding in shardings.items() if sharding.cuts}
    whole = {
        key: (fingerprint(local(tensor)), list[list[int]]())
        for key, tensor in tensors.items()
        if world.rank == 0 and key not in sharded
    }
    mine = {
        key: (tuple(box.corner), fingerprint(local(tensors[key])))
        for key, (cuts, holders, box, meets_rank_0) in shardings.items()
        if cuts and meets_rank_0 and world.rank in holders and all(box.shape)
    }
    of_ranks = world.gather_on_first(lambda: mine)
    for key, tensor in sharded.items():
        if pieces := dict(theirs[key] for theirs in of_ranks if key in theirs):
            starts = zip(*pieces, strict=True)
            bounds = [sorted({*at, size}) for at, size in zip(starts, tensor.shape, strict=True)]
            whole[key] = digest([pieces[corner] for corner in sorted(pieces)]), bounds
    return whole


def matches(tensor: torch.Tensor, pieced: Pieced) -> bool:
    """Whether a whole tensor is the one that was fingerprinted, in shards or not."""
    expected, bounds = pieced
    if not bounds:
        return fingerprint(tensor) == expected
    if [ends[-1] for ends in bounds] != [*tensor.shape]:
        return False
    regions = product(*([slice(*pair) for pair in pairwise(ends)] for ends in bounds))
    return digest([fingerprint(tensor[region]) for region in regions]) == expected
