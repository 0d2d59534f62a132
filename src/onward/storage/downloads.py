"""From a stored run's objects to files."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from onward import liveness
from onward.errors import CheckpointError, DamagedCheckpointError
from onward.files import writing
from onward.stand_ins import note_in, write_stand_in
from onward.storage.bucket import Bucket, Missing
from onward.storage.index import PIECE_BYTES, Entry, Piece, decode_entry, keys_in
from onward.storage.parallel import Room, in_parallel
from onward.storage.stored_run import Stored, read_run


class Outdated(CheckpointError):
    """A live run has replaced or pruned a file since its index was read."""


class _Span(NamedTuple):
    piece: Piece
    offset: int
    """Where the piece is in its file."""
    start: int
    end: int


class Downloads:
    def __init__(self, bucket: Bucket, stored: Stored) -> None:
        self._bucket, self._url, self._index, self._room = bucket, stored.url, stored.index, Room()

    def lay_out(self, folder: Path, names: Iterable[str]) -> None:
        """Put a stand-in for each of these files into `folder`."""
        for name in names:
            write_stand_in(folder / name, self._index[name].encode())

    def replace(self, stand_in: Path) -> None:
        if note := note_in(stand_in):
            self.fetch(decode_entry(note), stand_in)

    def fetch(self, entry: Entry, path: Path, *, salvage: bool = False) -> list[str]:
        """Damage raises and leaves `path` as it was. To `salvage` is to get zeros in its place, as
        after a power cut, and to be told what was wrong."""
        draft, problems = path.with_name(f".{xxh3_64_hexdigest(os.fsencode(path))}.draft"), []

        def write(descriptor: int, span: _Span) -> None:
            with self._room.for_bytes(span.end - span.start):
                try:
                    content = self._read(span)
                except DamagedCheckpointError as error:
                    if not salvage:
                        raise
                    problems.append(str(error))
                    return
                done = 0
                while done < len(content):
                    at = span.offset + span.start + done
                    done += os.pwrite(descriptor, memoryview(content)[done:], at)

        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with draft.open("wb") as file:
                    in_parallel(partial(write, file.fileno()), _spans(entry, 0, entry.size))
                draft.replace(path)
            except DamagedCheckpointError as error:
                raise DamagedCheckpointError(f"{path} is damaged: {error}.") from None
            finally:
                draft.unlink(missing_ok=True)
        return problems

    def read(self, entry: Entry, start: int, end: int) -> bytes:
        """A part of a file. Only whole pieces have checksums."""
        return b"".join(map(self._read, _spans(entry, start, end)))

    def _read(self, span: _Span) -> bytes:
        piece, url = span.piece, self._url / span.piece.key
        try:
            content = self._bucket.get_range(url.key, span.start, span.end)
        except Missing:
            self._raise_if_outdated(piece)
            raise DamagedCheckpointError(f"its object {url} is missing") from None
        liveness.beat()
        checked = piece.checksum and span.end - span.start == piece.size
        if len(content) != span.end - span.start or (
            checked and xxh3_64_hexdigest(content) != piece.checksum
        ):
            raise DamagedCheckpointError(f"its object {url} has the wrong size or checksum")
        return content

    def _raise_if_outdated(self, piece: Piece) -> None:
        now = None
        with suppress(CheckpointError):
            now = read_run(self._bucket, self._url)
        if now is not None and piece.key not in keys_in([now.index]):
            raise Outdated(
                f"The job in {self._url} has pruned or replaced a file while it was being read. "
                "Try again, or choose a checkpoint that stays, such as the best."
            )


def _spans(entry: Entry, start: int, end: int) -> list[_Span]:
    """Another tool's object may be of any size, so it is read in ranges."""
    offsets = accumulate((piece.size for piece in entry.pieces), initial=0)
    return [
        _Span(piece, offset, at, min(at + PIECE_BYTES, piece.size, end - offset))
        for piece, offset in zip(entry.pieces, offsets, strict=False)
        for at in range(max(0, start - offset), min(piece.size, end - offset), PIECE_BYTES)
    ]
