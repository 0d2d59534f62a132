"""Documents: the stretches of token files between end tokens."""

import operator
import zipfile
from bisect import bisect_right
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from onward.checks import whole_number
from onward.data.tokens.paths import Paths
from onward.data.tokens.shards import Shard, Shards
from onward.errors import InputError, some

ENDS_SUFFIX = ".ends.npz"
_SCAN_TOKENS = 2**22


class Documents(Dataset[torch.Tensor]):
    """A dataset of the documents in token files, to pass to `Packed`.

    Each is an int64 tensor that includes its end token. The end of a file ends a document too.

    Args:
        paths: a `.bin` or `.npy` file, a folder of them, a glob, or a list of those.
        end_token: the id that ends a document. Files from `write_tokens` record theirs, and where
            it occurs. Other files are read through once to find it.
        dtype: the type of the tokens in raw files; uint16 by default.
    """

    def __init__(self, paths: Paths, *, end_token: int | None = None, dtype: Any = None) -> None:
        if end_token is not None:
            end_token = whole_number(end_token, "end_token", 0)
        self.shards = Shards(paths, dtype)
        files = self.shards.files
        found = [_ends_in(shard, end_token) for shard in files]
        if not any(map(len, found)):
            raise InputError(
                f"The end token {end_token} occurs nowhere in {some(f.path for f in files)}. Give "
                "the tokenizer's eos_token_id, or use Tokens for files without documents."
            )
        self._bounds = [_bounds(ends, f.tokens) for ends, f in zip(found, files, strict=True)]
        counts = (len(bounds) - 1 for bounds in self._bounds)
        *self._firsts, self._count = accumulate(counts, initial=0)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.from_numpy(self.read(index))

    def lengths(self) -> NDArray[np.int64]:
        """The number of tokens in each document. This reads none of them."""
        return np.concatenate([np.diff(bounds) for bounds in self._bounds])

    def read(self, index: int, start: int = 0, stop: int | None = None) -> NDArray[np.int64]:
        """The tokens of a document from `start` to `stop`, without reading the rest of it."""
        index = operator.index(index)
        if not -self._count <= index < self._count:
            raise IndexError(f"There is no document {index:,} among {self._count:,}.")
        index %= self._count
        shard = bisect_right(self._firsts, index) - 1
        place = index - self._firsts[shard]
        part = range(*self._bounds[shard][place : place + 2].tolist())[start:stop]
        return self.shards.files[shard].read(part.start, part.start + len(part))


def save_ends(path: Path, end_token: int) -> None:
    """Record beside a token file where its documents end, so that opening it needs no scan."""
    shard = Shard(path)
    ends = _scan(shard, end_token)
    np.savez(path.with_suffix(ENDS_SUFFIX), ends=ends, end_token=end_token, digest=shard.digest)


def _ends_in(shard: Shard, end_token: int | None) -> NDArray[np.int64]:
    """The positions that follow an end token."""
    record = shard.path.with_suffix(ENDS_SUFFIX)
    if record.exists():
        try:
            with record.open("rb") as file, np.load(file, allow_pickle=False) as saved:
                is_current = saved["digest"].item() == shard.digest
                if is_current and end_token in (None, saved["end_token"].item()):
                    return np.asarray(saved["ends"], np.int64)
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(
                f"Could not read {record}: {error}. Remove it, and give end_token."
            ) from None
    if end_token is None:
        raise InputError(
            f"Give end_token, the id that ends a document: {shard.path} has no {record.name} "
            "that was made for it."
        )
    return _scan(shard, end_token)


def _scan(shard: Shard, end_token: int) -> NDArray[np.int64]:
    ends = []
    for start in range(0, shard.tokens, _SCAN_TOKENS):
        tokens = shard.read_as_stored(start, min(start + _SCAN_TOKENS, shard.tokens))
        ends.append(np.flatnonzero(tokens == end_token) + start + 1)
    return np.concatenate(ends)


def _bounds(ends: NDArray[np.int64], tokens: int) -> NDArray[np.int64]:
    return np.concatenate([[0], ends[ends < tokens], [tokens]])
