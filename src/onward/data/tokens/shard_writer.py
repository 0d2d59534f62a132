"""Writing a stream of documents as a numbered set of `.npy` shards."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from onward.data.tokens.documents import ENDS_SUFFIX, save_ends

OWN_FILE = re.compile(rf"\d+-of-\d+(\.npy|{re.escape(ENDS_SUFFIX)})")

# A last shard of a few tokens would be too short for a window, so it joins the one before it.
_LEAST_TOKENS = 2**20

Pieces = Iterator[NDArray[Any]]


def write_shards(
    folder: Path, pieces: Pieces, dtype: np.dtype[Any], end_token: int, shard_tokens: int
) -> list[int]:
    """Returns each shard's tokens. A shard ends with the first document that fills it.
    `pieces` have the `dtype`, and none is empty."""
    counts: list[int] = []
    least = min(_LEAST_TOKENS, shard_tokens)
    ahead = _take(pieces, least)
    while ahead:
        with (folder / f"{len(counts)}.part").open("wb") as file:
            _write_header(file, dtype, 0)
            count = 0
            for piece in chain(ahead, pieces):
                count += _write(file, piece)
                if count >= shard_tokens and piece[-1] == end_token:
                    break
            ahead = _take(pieces, least)
            if sum(map(len, ahead)) < least:
                count += sum(_write(file, piece) for piece in ahead)
                ahead = []
            _write_header(file, dtype, count)  # NumPy leaves room for any length.
        counts.append(count)
    digits = max(5, len(str(len(counts))))
    for number in range(len(counts)):
        name = f"{number:0{digits}}-of-{len(counts):0{digits}}.npy"
        save_ends((folder / f"{number}.part").rename(folder / name), end_token)
    return counts


def _take(pieces: Pieces, tokens: int) -> list[NDArray[Any]]:
    """The next pieces, until they have that many tokens or there are no more."""
    taken = []
    while tokens > 0 and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        tokens -= len(piece)
    return taken


def _write(file: BinaryIO, piece: NDArray[Any]) -> int:
    file.write(piece.data)
    return len(piece)


def _write_header(file: BinaryIO, dtype: np.dtype[Any], tokens: int) -> None:
    file.seek(0)
    npy.write_array_header_1_0(
        file, {"descr": dtype.str, "fortran_order": False, "shape": (tokens,)}
    )
