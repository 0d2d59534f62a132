"""A sum of numbered terms whose bits don't depend on which rank has which.

Terms 0 and 1 are added, and 2 and 3, then those two sums, and so on: one binary tree over the
numbers. A rank gets whole subtrees of it, one for each bit in its count of terms, and adds those up
alone. Each rank then finishes the tree for one slice of the elements. Messages only move bytes.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from onward.distributed.world import World, timeout_for_new_groups
from onward.torchutil.private import add_each, copy_each

Term = list[Tensor]
"""Flat tensors, whose lengths and dtypes are the same in every term."""


@lru_cache(maxsize=64)
def terms_of(rank: int, ranks: int, terms: int) -> tuple[int, ...]:
    """The numbers of a rank's terms, in the order in which it must add them. Rank 0 has term 0.

    The largest subtrees come first, so each begins at a multiple of its size. One stretch of
    numbers for each rank would cut through subtrees, and leave it twice as many sums to hold.
    """
    start, own = 0, list[int]()
    for size, holders in _subtrees(ranks, terms):
        for holder in holders:
            own += range(start, start + size) if holder == rank else ()
            start += size
    return tuple(own)


@lru_cache(maxsize=64)
def _subtrees(ranks: int, terms: int) -> list[tuple[int, list[int]]]:
    """Each size, with the ranks that have a subtree of that size."""
    counts = [len(range(rank, terms, ranks)) for rank in range(ranks)]
    sizes = [1 << bit for bit in reversed(range(counts[0].bit_length()))]
    holders = ([rank for rank, count in enumerate(counts) if count & size] for size in sizes)
    return [(size, held_by) for size, held_by in zip(sizes, holders, strict=True) if held_by]


class TreeSum:
    """Holds one term for each bit in the number of terms so far. It overwrites them."""

    def __init__(self, home: Term | None = None) -> None:
        """If `home` is among the terms, the total ends up there."""
        self._home = home
        self.subtrees: list[tuple[int, Term]] = []

    def add(self, term: Term, size: int = 1) -> None:
        """`term` is the sum of the next `size` terms."""
        while self.subtrees and self.subtrees[-1][0] == size:
            term, size = self._sum(self.subtrees.pop()[1], term), 2 * size
        self.subtrees.append((size, term))

    def total(self) -> Term:
        total = self.subtrees.pop()[1]
        while self.subtrees:
            total = self._sum(self.subtrees.pop()[1], total)
        return total

    def _sum(self, left: Term, right: Term) -> Term:
        if right is self._home:  # Two numbers have the same sum in either order.
            left, right = right, left
        if left:
            add_each(left, right)
        return left


class Exchange:
    """Finishes the ranks' trees. It sends from the terms' own memory and receives into it, where
    an all-to-all and an all-gather would need all of a term copied into one tensor."""

    def __init__(self, like: Term, group: Any) -> None:
        """`like` has the terms' lengths, dtypes and devices."""
        world = World(group)
        self._like, self._group, self._rank, self._ranks = like, group, world.rank, world.size
        self._slices = _slices([len(tensor) for tensor in like], world.size)
        self._others = [rank for rank in range(world.size) if rank != world.rank]

    def total(self, own: TreeSum, terms: int) -> Term:
        """The sum of all `terms`, once each rank has added its `terms_of` to its `own`."""
        if self._ranks == 1:
            return own.total()
        has_terms = bool(own.subtrees)
        whole = own.subtrees[0][1] if has_terms else _empty_like(self._like)
        home = self._slice(whole, self._rank)
        tree = TreeSum(home)
        for size, holders in _subtrees(self._ranks, terms):
            parts, outgoing = {}, {}
            if self._rank in holders:
                held = own.subtrees.pop(0)[1]
                parts[self._rank] = home if held is whole else self._slice(held, self._rank)
                outgoing = {rank: self._slice(held, rank) for rank in self._others}
            incoming = {rank: _empty_like(home) for rank in holders if rank != self._rank}
            self._swap(outgoing, incoming)
            for rank in holders:
                tree.add(parts.pop(rank) if rank == self._rank else incoming.pop(rank), size)
        if (total := tree.total()) is not home and home:
            copy_each(home, total)
        theirs = {rank: self._slice(whole, rank) for rank in self._others}
        self._swap(dict.fromkeys(self._others, home), theirs)
        return whole

    def _slice(self, term: Term, rank: int) -> Term:
        return [term[index][start:stop] for index, start, stop in self._slices[rank]]

    def _swap(self, outgoing: dict[int, Term], incoming: dict[int, Term]) -> None:
        messages = [
            dist.P2POp(operation, tensor, group=self._group, group_peer=rank)
            for operation, by_rank in ((dist.irecv, incoming), (dist.isend, outgoing))
            for rank, tensors in by_rank.items()
            for tensor in tensors
        ]
        timeout = timeout_for_new_groups()  # A send or a receive doesn't heed the group's own.
        for work in dist.batch_isend_irecv(messages) if messages else ():
            work.wait(*[timeout] if timeout else ())


def _slices(lengths: Sequence[int], ranks: int) -> list[list[tuple[int, int, int]]]:
    """Each rank's equal share of the elements, as stretches of the tensors by their index."""
    slices: list[list[tuple[int, int, int]]] = [[] for _ in range(ranks)]
    share, before = -(-sum(lengths) // ranks), 0
    for index, length in enumerate(lengths):
        start = 0
        while start < length:
            rank = (before + start) // share
            stop = min(length, (rank + 1) * share - before)
            slices[rank].append((index, start, stop))
            start = stop
        before += length
    return slices


def _empty_like(term: Term) -> Term:
    return [torch.empty(len(tensor), dtype=tensor.dtype, device=tensor.device) for tensor in term]
