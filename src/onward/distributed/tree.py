"""A sum of numbered terms whose bits don't depend on which rank has which.

Terms 0 and 1 are added, and 2 and 3, then those two sums, and so on: one binary tree over the
numbers. A rank gets whole subtrees of it, one for each bit in its count of terms, and adds those up
alone. Each rank then finishes the tree for one slice of the elements. Collectives only move bytes.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch.distributed as dist
from torch import Tensor


@lru_cache(maxsize=64)
def terms_of(rank: int, ranks: int, terms: int) -> tuple[int, ...]:
    """The numbers of a rank's terms, in the order in which it must add them. Rank 0 has term 0.

    The largest subtrees come first, so each begins at a multiple of its size. One stretch of
    numbers for each rank would cut through subtrees, and leave it twice as many sums to hold.
    """
    each, spare = divmod(terms, ranks)
    counts, start, own = [each + (other < spare) for other in range(ranks)], 0, list[int]()
    for size in _sizes(counts):
        for holder in _holders(counts, size):
            own += range(start, start + size) if holder == rank else ()
            start += size
    return tuple(own)


def flat_collective(kind: str) -> Any:
    """torch 2.13 has renamed these two, and warns of the old names."""
    former = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}
    return getattr(dist, f"{kind}_single", None) or getattr(dist, former[kind])


def _sizes(counts: Sequence[int]) -> list[int]:
    sizes = (1 << bit for bit in reversed(range(max(counts).bit_length())))
    return [size for size in sizes if _holders(counts, size)]


def _holders(counts: Sequence[int], size: int) -> list[int]:
    """The ranks that have a subtree of that size."""
    return [rank for rank, count in enumerate(counts) if count & size]


class TreeSum:
    """Holds one tensor for each bit in the number of terms so far."""

    def __init__(self) -> None:
        self._subtrees: list[tuple[int, Tensor]] = []

    def add(self, term: Tensor, size: int = 1) -> None:
        """`term` is the sum of the next `size` terms. It may be overwritten."""
        while self._subtrees and self._subtrees[-1][0] == size:
            term, size = self._subtrees.pop()[1].add_(term), 2 * size
        self._subtrees.append((size, term))

    def total(self) -> Tensor:
        total = self._subtrees.pop()[1]
        while self._subtrees:
            total = self._subtrees.pop()[1].add_(total)
        return total

    def total_over_ranks(self, counts: Sequence[int], like: Tensor, group: Any) -> Tensor:
        """Each rank has added its `terms_of`, and `counts` says how many those were. They were flat
        tensors as long as `like`, of which each rank can have an equal slice."""
        if (ranks := len(counts)) == 1:
            return self.total()
        width, slices = len(like) // ranks, TreeSum()
        for size in _sizes(counts):
            holders, has_one = _holders(counts, size), bool(counts[dist.get_rank(group)] & size)
            sent = self._subtrees.pop(0)[1] if has_one else like.new_empty(0)
            received = like.new_empty(len(holders), width)
            from_each = [width if count & size else 0 for count in counts]
            to_each = [width if has_one else 0] * ranks
            dist.all_to_all_single(received.view(-1), sent, from_each, to_each, group=group)
            for part in received:
                slices.add(part, size)
        whole = sent if has_one else like.new_empty(len(like))
        flat_collective("all_gather")(whole, slices.total(), group)
        return whole
