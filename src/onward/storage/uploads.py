"""From one rank's files to objects, sending only what the store doesn't have yet."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from onward.location import Url
from onward.stand_ins import note_in
from onward.storage.bucket import Bucket
from onward.storage.index import (
    PIECE_BYTES,
    UNKNOWN_RANK,
    Entry,
    Index,
    Piece,
    Writer,
    decode_entry,
    is_saved_state,
)
from onward.storage.parallel import Room, in_parallel

_SMALL_BYTES = 2**16
_CLOCK_TICK_SECONDS = 2
"""A file may be written twice within this, and keep its time."""


class File(NamedTuple):
    path: Path
    most_bytes: int = 2**63


class _Stamp(NamedTuple):
    """It outlasts a rename, and is shared by hard links."""

    inode: int
    size: int
    modified: int


def _stamp(status: os.stat_result, most_bytes: int = 2**63) -> _Stamp:
    return _Stamp(status.st_ino, min(status.st_size, most_bytes), status.st_mtime_ns)


@dataclass
class Uploaded:
    files: Index
    elsewhere: list[str] = field(default_factory=list)
    """The files that another rank has."""


class Uploads:
    def __init__(self, bucket: Bucket, url: Url, writer: Writer, rank: int) -> None:
        self._bucket, self._url, self._writer, self._rank = bucket, url, writer, rank
        self._numbers, self._room = count(), Room()
        # Only what the last upload had, since the objects of anything else may have been deleted.
        self._known: dict[tuple[str, _Stamp], Entry] = {}
        self._last: Index = {}
        self._borrowed: dict[str, _Stamp] = {}
        """Files that every rank was given. They count as rank 0's until another changes its own."""

    def note_download(self, name: str, path: Path, entry: Entry) -> None:
        """The store has this file already."""
        if is_saved_state(name):
            self._known[_place(name), _stamp(path.stat())] = entry
        else:
            self._last[name] = entry
        if entry.rank == UNKNOWN_RANK and self._rank and not is_saved_state(name):
            self._borrowed[name] = _stamp(path.stat())

    def upload(self, files: Mapping[str, File]) -> Uploaded:
        uploaded, known, changed = Uploaded({}), dict[tuple[str, _Stamp], Entry](), []
        for name, file in files.items():
            with suppress(FileNotFoundError):
                key = _place(name), _stamp(file.path.stat(), file.most_bytes)
                if self._borrowed.get(name) == key[1]:
                    continue
                if key in self._known:
                    uploaded.files[name] = known[key] = self._known[key]
                elif (note := note_in(file.path) if is_saved_state(name) else None) is None:
                    changed.append(name)
                elif note:
                    uploaded.files[name] = known[key] = decode_entry(note)
                else:
                    uploaded.elsewhere.append(name)

        def send(name: str) -> None:
            with suppress(FileNotFoundError), files[name].path.open("rb") as opened:
                stamp = _stamp(os.fstat(opened.fileno()), files[name].most_bytes)
                settled = time.time() - stamp.modified / 1e9 > _CLOCK_TICK_SECONDS
                uploaded.files[name] = entry = self._send(name, opened.fileno(), stamp.size)
                if settled or is_saved_state(name):
                    known[_place(name), stamp] = entry

        in_parallel(send, changed)
        self._known, self._last = known, uploaded.files
        return uploaded

    def _send(self, name: str, descriptor: int, size: int) -> Entry:
        # A checkpoint that is saved again may replace one whose objects are damaged.
        before = None if is_saved_state(name) else self._last.get(name)
        kept = [] if before is None else self._unchanged_start(before, descriptor, size)
        start = sum(piece.size for piece in kept)
        if before is not None and start == size == before.size:
            return before
        # Rank 0 has every rank's files, so it may just be storing a copied one anew.
        rank = before.rank if before is not None and self._rank == 0 else self._rank
        spans = [(at, min(PIECE_BYTES, size - at)) for at in range(start, size, PIECE_BYTES)]
        sent = in_parallel(partial(self._send_piece, name, descriptor), spans)
        return Entry((*kept, *sent), rank)

    def _unchanged_start(self, before: Entry, descriptor: int, size: int) -> list[Piece]:
        """The pieces to keep of a file that has grown, as a log does. One that is no larger than
        what follows is sent again with that, so that their number stays small."""
        kept, at = [], 0
        for piece in before.pieces:
            worth_keeping = piece.size >= min(
                PIECE_BYTES, max(_SMALL_BYTES, size - at - piece.size)
            )
            if not (piece.checksum and at + piece.size <= size):
                break
            if not (worth_keeping or size == before.size):
                break
            with self._room.for_bytes(piece.size):
                if xxh3_64_hexdigest(os.pread(descriptor, piece.size, at)) != piece.checksum:
                    break
            kept.append(piece)
            at += piece.size
        return kept

    def _send_piece(self, name: str, descriptor: int, span: tuple[int, int]) -> Piece:
        key = self._writer.key_for(name, f"{self._rank}-{next(self._numbers)}")
        with self._room.for_bytes(span[1]):
            content = os.pread(descriptor, span[1], span[0])
            self._bucket.put((self._url / key).key, content)
            return Piece(key, len(content), xxh3_64_hexdigest(content))


def _place(name: str) -> str:
    """With a stamp it identifies a content. A new file may get a deleted one's inode, size and,
    on a coarse clock, its time. A damaged checkpoint is renamed, and needn't be sent again."""
    return name.replace("/damaged-", "/", 1) if is_saved_state(name) else name
