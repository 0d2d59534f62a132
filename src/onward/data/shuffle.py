"""A shuffle that is a function of position: any part of it is computed without the rest."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

BLOCK = 2**15
_ROUNDS = 6
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(x: Any) -> Any:
    """SplitMix64's output function, a bijection that scatters 64-bit integers."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _keys(key: int, count: int) -> Any:
    return _mix(np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN + np.uint64(key))


def permuted(length: int, key: int, start: int, stop: int) -> Indices:
    """Positions `start` to `stop` of the permutation of range(length) that `key` selects."""
    if length <= BLOCK:
        # On few bits a Feistel network is slow and visibly uneven; sorting by hash is neither.
        return np.argsort(_keys(key, length))[start:stop].astype(np.int64, copy=False)
    bits, round_keys = (length - 1).bit_length(), _keys(key, _ROUNDS)
    values = _feistel(np.arange(start, stop, dtype=np.uint64), bits, round_keys)
    # The network permutes a power of two. Walking on from a value that is too large keeps it a
    # permutation, and takes under two rounds on average.
    outside = np.flatnonzero(values >= length)
    while outside.size:
        values[outside] = _feistel(values[outside], bits, round_keys)
        outside = outside[values[outside] >= length]
    return values.astype(np.int64)


def _feistel(values: Any, bits: int, round_keys: Any) -> NDArray[np.uint64]:
    high_bits, low_bits = bits // 2, bits - bits // 2
    high, low = values >> np.uint64(low_bits), values & np.uint64(2**low_bits - 1)
    for key in round_keys:
        high, low = low, (high ^ _mix(low ^ key)) & np.uint64(2**high_bits - 1)
        high_bits, low_bits = low_bits, high_bits
    joined: NDArray[np.uint64] = (high << np.uint64(low_bits)) | low
    return joined
