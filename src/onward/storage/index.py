"""A stored run's table of contents: its files, and the objects that each is made of."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

PIECE_BYTES = 2**24
MAX_INDEX_BYTES = 2**30
UNKNOWN_RANK = -1


class Piece(NamedTuple):
    key: str
    """Below the run's URL. No key is ever written with two contents."""
    size: int
    checksum: str
    """Its XXH3-64. Empty for an object that another tool has put there."""


class Entry(NamedTuple):
    pieces: tuple[Piece, ...]
    rank: int = UNKNOWN_RANK
    """The rank that wrote the file."""

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    def encode(self) -> bytes:
        return json.dumps(self).encode()


Index = dict[str, Entry]
"""By each file's path in the run folder."""


def encode_index(index: Index) -> bytes:
    return json.dumps(index, separators=(",", ":")).encode()


def decode_index(content: bytes) -> Index:
    return {_checked(name): _entry(*entry) for name, entry in json.loads(content).items()}


def decode_entry(content: bytes) -> Entry:
    return _entry(*json.loads(content))


def _entry(pieces: Any, rank: Any) -> Entry:
    checked = (Piece(_checked(key), int(size), str(checksum)) for key, size, checksum in pieces)
    return Entry(tuple(checked), int(rank))


def _checked(name: str) -> str:
    """An index can't point outside its run, in the store or on the disk."""
    if {"", ".", ".."} & {*name.split("/")} or "\0" in name:
        raise ValueError(f"{name[:100]!r} is no path inside a run")
    return name


def keys_in(indexes: Iterable[Mapping[str, Entry]]) -> set[str]:
    return {piece.key for index in indexes for entry in index.values() for piece in entry.pieces}


def is_saved_state(name: str) -> bool:
    """Whether it is one of the files that checkpoints consist of, which never change."""
    return name.startswith(("checkpoints/", "frozen/"))


class Writer(NamedTuple):
    """Who wrote an object, as its key tells."""

    run: str
    """A random name, so that a run never takes the objects of one below it for its own."""
    job: int
    """Counts the times that the run's lease was taken."""

    def key_for(self, name: str, unique: str) -> str:
        """It reads much like the file's name, for people who look at the bucket."""
        *folders, file = re.sub(r"[^\w./-]", "_", name, flags=re.ASCII).split("/")
        folder = "/".join(folders) if len(name) < 300 else folders[0][:100] if folders else ""
        return f"{folder}/job{self.job}-{self.run}-{unique}.{file[-100:]}".lstrip("/")


def writer_of(key: str) -> Writer | None:
    match = re.match(r"job([0-9]{1,18})-([0-9a-f]{8})-", key.rpartition("/")[2])
    return match and Writer(match[2], int(match[1]))
