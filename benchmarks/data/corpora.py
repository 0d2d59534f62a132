"""The token files that all contenders read."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onward.data.tokens.documents import save_ends

VOCABULARY = 50_257
END_TOKEN = VOCABULARY - 1


class Source(NamedTuple):
    folder: Path
    weight: int

    @property
    def shards(self):
        return sorted(self.folder.iterdir())


def write_sources(parent, *, sources, shards, tokens, sparse=False, ending=".bin"):
    """`shards` and `tokens` are totals, which the sources share equally. Their weights differ."""
    root, random = Path(tempfile.mkdtemp(dir=parent)), np.random.default_rng(0)
    written = [Source(root / f"source{n:04}", weight=1 + n % 5) for n in range(sources)]
    length = tokens // shards
    for source in written:
        source.folder.mkdir()
        for number in range(shards // sources):
            # Even a sparse file begins with real tokens, or Onward would skip its dtype check.
            start = random.integers(VOCABULARY, size=256 if sparse else length, dtype=np.uint16)
            _write_shard(source.folder / f"{number:05}{ending}", start, length)
    return written


def _write_shard(path, start, length):
    with path.open("wb") as file:
        if path.suffix == ".npy":
            header = {"descr": start.dtype.str, "fortran_order": False, "shape": (length,)}
            np.lib.format.write_array_header_1_0(file, header)
        size = file.tell() + length * start.itemsize
        file.write(start)
        file.truncate(size)


def write_documents(parent, count):
    """A folder as `onward tokenize` leaves it. The lengths are log-normal, with a mean of 150."""
    folder, random = Path(tempfile.mkdtemp(dir=parent)), np.random.default_rng(0)
    ends = np.cumsum(np.ceil(random.lognormal(4.5, 1.0, count)).astype(np.int64))
    tokens = np.ones(ends[-1], np.uint16)
    tokens[ends - 1] = END_TOKEN
    np.save(folder / "documents.npy", tokens)
    save_ends(folder / "documents.npy", END_TOKEN)
    return folder
