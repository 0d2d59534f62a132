"""Counting values into bins, in parts that add up exactly.

A bin's width is a power of two, and its edges are multiples of that. So the bins of one part
always lie inside those of a wider range. A large tensor is counted piece by piece, and the ranks
count their shards without waiting for each other, with the result of counting all at once.
"""

import math
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onward.callbacks.arrays import Array, as_array, as_numbers
from onward.distributed.mesh import slices
from onward.distributed.shards import is_sharded, local
from onward.errors import InputError
from onward.runfolder.histogram import Histogram

MAX_BINS = 64
_PIECE = 2**20
_FINEST = -1074  # The smallest float is 2 to this power.


@dataclass(frozen=True)
class Bins:
    """`counts[i]` is the number of values in [i, i + 1) × 2**exponent."""

    counts: Counter[int] = field(default_factory=Counter)
    exponent: int = _FINEST
    low: float = math.inf
    high: float = -math.inf
    nonfinite: int = 0

    @property
    def size(self) -> int:
        return self.counts.total() + self.nonfinite

    def histogram(self) -> Histogram:
        if not self.counts:
            return Histogram([], [], None, None, self.nonfinite)
        first, last, largest = min(self.counts), max(self.counts), sys.float_info.max
        edges = [
            max(-largest, min(i * 2.0**self.exponent, largest)) for i in range(first, last + 2)
        ]
        counts = [self.counts[i] for i in range(first, last + 1)]
        if self.low == self.high:
            edges = [self.low, self.high]
        return Histogram(edges, counts, self.low, self.high, self.nonfinite)


@dataclass(frozen=True)
class ShardBins:
    """One rank's part of the histogram of a tensor with `whole_size` values."""

    name: str
    bins: Bins
    whole_size: int


def count_values(values: Any, what: str) -> Bins:
    if isinstance(values, list | tuple) and any(getattr(item, "ndim", 0) for item in values):
        return add_up(count_values(item, what) for item in values)  # Their shapes may differ.
    flat = as_numbers(values, what).reshape(-1)
    return add_up(_count(as_array(flat[at : at + _PIECE])) for at in range(0, len(flat), _PIECE))


def count_shard(name: str, tensor: Any, what: str) -> ShardBins:
    """Of ranks that hold the same shard, the first counts it."""
    assert is_sharded(tensor)
    if any(placement.is_partial() for placement in tensor.placements):
        raise InputError(
            f"{what} is a partial sum. Call .full_tensor() on every rank, and pass that."
        )
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False)
    is_a_copy = any(placement.is_replicate() and place for placement, place in places)
    # With a data_mesh, each slice of the ranks may hold all of the tensor, on a mesh of its own.
    is_a_copy |= slices() is not None and 0 not in tensor.device_mesh.mesh
    bins = Bins() if is_a_copy else count_values(local(tensor), what)
    return ShardBins(name, bins, tensor.numel())


def add_up(parts: Iterable[Bins]) -> Bins:
    parts = [*parts]
    low = min((part.low for part in parts), default=math.inf)
    high = max((part.high for part in parts), default=-math.inf)
    exponent, counts = _exponent(low, high), Counter[int]()
    for part in parts:
        for index, count in part.counts.items():
            counts[index >> (exponent - part.exponent)] += count
    return Bins(counts, exponent, low, high, sum(part.nonfinite for part in parts))


def _count(values: Array) -> Bins:
    with np.errstate(over="ignore", under="ignore"):
        wide = values.astype(np.float64)
        finite = wide[np.isfinite(wide)]
        if not finite.size:
            return Bins(nonfinite=values.size)
        low, high = float(finite.min()), float(finite.max())
        exponent = _exponent(low, high)
        indices = np.floor(np.ldexp(finite, -exponent)).astype(np.int64)
    indices[(indices == 0) & (finite < 0)] = -1  # The scaling may have rounded them to zero.
    first = int(indices.min())
    counts = Counter(dict(enumerate(np.bincount(indices - first).tolist(), first)))
    return Bins(counts, exponent, low, high, values.size - finite.size)


def _exponent(low: float, high: float) -> int:
    """That of the narrowest bins of which MAX_BINS cover the range, and whose edges are floats."""
    if low > high:
        return _FINEST
    exponent = math.frexp(math.ulp(max(abs(low), abs(high))))[1] - 1
    while high // 2.0**exponent - low // 2.0**exponent >= MAX_BINS:
        exponent += 1
    return exponent
