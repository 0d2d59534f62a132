"""Tokens: windows of token files."""

import operator
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from onward.checks import whole_number
from onward.data.tokens.paths import Paths
from onward.data.tokens.shards import Shard, Shards
from onward.errors import InputError


class Tokens(Dataset[torch.Tensor]):
    """A dataset of windows of `length` tokens in token files, as int64 tensors.

    The files are memory-mapped. No window spans two of them, so the last tokens of a file are left
    out if they don't fill one.

    Args:
        paths: a `.bin` or `.npy` file, a folder of them, a glob, or a list of those.
        length: the tokens in a window.
        dtype: the type of the tokens in raw files; uint16 by default. A file that records its
            dtype must agree with it.
        stride: the distance between the starts of two windows; `length` by default.
    """

    def __init__(
        self, paths: Paths, length: int, *, dtype: Any = None, stride: int | None = None
    ) -> None:
        self.length = whole_number(length, "length")
        self.stride = self.length if stride is None else whole_number(stride, "stride")
        self.shards = Shards(paths, dtype)
        for shard in self.shards.files:
            if shard.tokens < self.length:
                raise InputError(
                    f"{shard.path} has {shard.tokens:,} tokens, too few for a window of "
                    f"{self.length:,}. Leave it out, or lower the length."
                )
        windows = ((shard.tokens - self.length) // self.stride + 1 for shard in self.shards.files)
        *self._firsts, self._count = accumulate(windows, initial=0)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> torch.Tensor:
        index = operator.index(index)  # A narrow NumPy integer would overflow below.
        if not 0 <= index < self._count:
            if not -self._count <= index < 0:
                raise IndexError(f"There is no window {index:,} among {self._count:,}.")
            index += self._count
        shard, start = self._locate(index)
        return torch.from_numpy(shard.read(start, start + self.length))

    def _locate(self, index: int) -> tuple[Shard, int]:
        number = bisect_right(self._firsts, index) - 1
        return self.shards.files[number], (index - self._firsts[number]) * self.stride


def can_stack(datasets: Sequence[Any]) -> bool:
    """Whether `stacked` can read them. A subclass may have its own idea of a window."""
    return all(type(one) is Tokens and one.length == datasets[0].length for one in datasets)


def stacked(windows: Sequence[tuple[Tokens, int]]) -> torch.Tensor:
    """Each dataset's window at that index, as the rows of one tensor. It is quicker than reading
    them one by one, since it makes one array and checks each shard once."""
    starts: defaultdict[Shard, dict[int, int]] = defaultdict(dict)
    for row, (dataset, index) in enumerate(windows):
        shard, start = dataset._locate(index)
        starts[shard][row] = start
    batch = np.empty((len(windows), windows[0][0].length), np.int64)
    for shard, its_starts in starts.items():
        shard.read_into(batch, its_starts)
    return torch.from_numpy(batch)
