"""Which documents share a row: best-fit decreasing, in time about linear in the documents."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Plan(NamedTuple):
    """Row `r` holds the pieces `bounds[r]` to `bounds[r + 1]`. A piece is a whole document, or as
    much of one from its start as fits into a row."""

    bounds: NDArray[np.int64]
    documents: NDArray[np.int64]
    starts: NDArray[np.int64]


def plan_rows(lengths: NDArray[np.int64], length: int) -> Plan:
    counts = -(-lengths // length)
    documents = np.repeat(np.arange(len(lengths)), counts)
    starts = (np.arange(len(documents)) - (np.cumsum(counts) - counts)[documents]) * length
    sizes = np.minimum(lengths[documents] - starts, length)

    longest_first = np.argsort(-sizes, kind="stable")
    rows = np.fromiter(_place(sizes[longest_first].tolist(), length), np.int64, len(sizes))
    # Rows are opened from long to short. Ordered by where their first piece is in the data instead,
    # any stretch of them has the lengths that the data has there.
    openers = longest_first[np.flatnonzero(np.diff(np.maximum.accumulate(rows), prepend=-1))]
    order = longest_first[np.argsort(openers[rows], kind="stable")]
    bounds = np.concatenate([[0], np.cumsum(np.bincount(rows)[np.argsort(openers)])])
    return Plan(bounds, documents[order], starts[order])


def _place(sizes: list[int], length: int) -> Iterator[int]:
    """The row of each piece: the fullest one that has room for it, or else a new one."""
    rows_by_gap: defaultdict[int, list[int]] = defaultdict(list)
    gaps: list[int] = []  # Sorted, and each only once, so there are fewer than `length`.
    opened = 0
    for size in sizes:
        place = bisect_left(gaps, size)
        if place == len(gaps):
            row, gap = opened, length
            opened += 1
        else:
            gap = gaps[place]
            row = rows_by_gap[gap].pop()
            if not rows_by_gap[gap]:
                del gaps[place]
        if left := gap - size:
            if not rows_by_gap[left]:
                insort(gaps, left)
            rows_by_gap[left].append(row)
        yield row
