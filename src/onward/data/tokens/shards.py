"""Token files: reading them, and noticing when they change."""

import mmap
import os
import sys
import weakref
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import numpy as np
import xxhash
from numpy.typing import NDArray

from onward.data.tokens.formats import ENDINGS, Layout, check_width, integer_dtype, read_layout
from onward.data.tokens.paths import Paths, find_files, short_names
from onward.errors import InputError, warn

_SMALL_FILE = 2**20
_SAMPLES, _SAMPLE_TOKENS = 5, 256
_INT64 = np.dtype(np.int64)
_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0)

_MAPS_ON_WINDOWS, _MOST_MAPS = 128, 8192
_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class Shards:
    """The token files that `paths` names, in reading order."""

    def __init__(self, paths: Paths, dtype: Any = None) -> None:
        dtype = None if dtype is None else integer_dtype(dtype)
        self.files = [Shard(path, dtype) for path in find_files(paths, ENDINGS)]
        names = {shard.path.name for shard in self.files}
        if {"train.bin", "val.bin"} <= names and not isinstance(paths, list | tuple):
            warn(f"{paths} includes val.bin beside train.bin. Name the files to read, in a list.")

    def fingerprints(self) -> dict[str, str]:
        """A digest of each file as it is now, under a name that survives moving the folder."""
        names = short_names([shard.path for shard in self.files])
        return {name: shard.digest_now() for name, shard in zip(names, self.files, strict=True)}


class Shard:
    """One token file. It gives the tokens that it had when it was first opened, or an error."""

    def __init__(self, path: Path, dtype: np.dtype[Any] | None = None) -> None:
        self.path, self._given_dtype = path, dtype
        try:
            with path.open("rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                if sys.platform == "linux":  # Or each sample would fetch many times its size.
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
                self._layout = read_layout(path, file, status.st_size, dtype)
                sample = _sample(file, self._layout)
        except OSError as error:
            raise self._unreadable(error) from None
        if not self._layout.tokens:
            raise InputError(f"{path} is empty, but for its header.")
        check_width(path, self._layout, sample)
        self.tokens = self._layout.tokens
        self.digest = _digest(self._layout, sample)
        self._stamp, self._written = _stamp(status), status.st_mtime_ns
        self._map: tuple[NDArray[Any], int, int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_map": None}

    def digest_now(self) -> str:
        try:
            is_same = _stamp(self.path.stat()) == self._stamp
        except OSError as error:
            raise self._unreadable(error) from None
        return self.digest if is_same else Shard(self.path, self._given_dtype).digest

    def read(self, start: int, stop: int) -> NDArray[np.int64]:
        if (tokens := self._unchanged_map()) is not None:
            return tokens[start:stop].astype(_INT64)
        return self.read_as_stored(start, stop, keep_open=_has_room_to_map()).astype(_INT64)

    def read_into(self, batch: NDArray[np.int64], starts: dict[int, int]) -> None:
        """Fill some rows of `batch`. `starts` has the first token of each, by its row."""
        tokens, length = self._unchanged_map(), batch.shape[1]
        for row, start in starts.items():
            stop = start + length
            batch[row] = self.read(start, stop) if tokens is None else tokens[start:stop]

    def _unchanged_map(self) -> NDArray[Any] | None:
        if (mapped := self._map) is not None:
            tokens, descriptor, changed_at = mapped
            # Writing, cutting, removing and replacing all move the ctime. Reading the map of a
            # file that was cut would kill the process with SIGBUS.
            if os.fstat(descriptor).st_ctime_ns == changed_at:
                return tokens
            self._map = None
        return None

    def read_as_stored(self, start: int, stop: int, *, keep_open: bool = False) -> NDArray[Any]:
        offset, _, dtype, _ = self._layout
        try:
            descriptor = os.open(self.path, _READING)  # A file object would double the time.
            try:
                os.lseek(descriptor, offset + start * dtype.itemsize, os.SEEK_SET)
                data = os.read(descriptor, (stop - start) * dtype.itemsize)
                # Only after the read, so that a change in the middle of it is seen too.
                status = os.fstat(descriptor)
                is_same = _stamp(status) == self._stamp
                if is_same and keep_open:
                    self._map = (*_map(descriptor, self._layout), status.st_ctime_ns)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise self._unreadable(error) from None
        if not is_same:
            self._accept_if_unchanged(status)
            return self.read_as_stored(start, stop, keep_open=keep_open)
        return np.frombuffer(data, dtype, stop - start)

    def _accept_if_unchanged(self, status: os.stat_result) -> None:
        """A new link, mode or owner changes no token. Nor may a write, but only a small file's
        digest can show that."""
        offset, tokens, dtype, _ = self._layout
        if status.st_size < offset + tokens * dtype.itemsize:
            self._fail("was cut short")
        was_written = status.st_mtime_ns != self._written
        if (was_written and not _is_small(self._layout)) or self.digest_now() != self.digest:
            self._fail("was changed or replaced")
        self._stamp = _stamp(status)

    def _fail(self, fate: str) -> NoReturn:
        raise InputError(
            f"{self.path} {fate} after it was opened. Put the original back, and start again."
        )

    def _unreadable(self, error: OSError) -> InputError:
        return InputError(f"Could not read {error.filename or self.path}: {error.strerror}.")


def _has_room_to_map() -> bool:
    """A map takes two file descriptors, and all maps may have a quarter of the process's. The other
    shards are opened for each read, which under a shuffle is cheaper than mapping them in turns."""
    allowed = os.sysconf("SC_OPEN_MAX") // 8 if hasattr(os, "sysconf") else _MAPS_ON_WINDOWS
    return len(_maps) < min(allowed, _MOST_MAPS)


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    """While this stays the same, so does the content."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _map(descriptor: int, layout: Layout) -> tuple[NDArray[Any], int]:
    """The file's tokens, and a descriptor that stays open for as long as they are in use."""
    mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    if sys.platform != "win32":  # Reading ahead of a shuffled window fetches far more than is used.
        mapping.madvise(mmap.MADV_RANDOM)
    kept = os.dup(descriptor)
    weakref.finalize(mapping, os.close, kept)
    _maps.add(mapping)
    return np.frombuffer(mapping, layout.dtype, layout.tokens, layout.offset), kept


def _is_small(layout: Layout) -> bool:
    return layout.tokens * layout.dtype.itemsize <= _SMALL_FILE


def _sample(file: BinaryIO, layout: Layout) -> bytes:
    """All tokens of a small file, or else evenly spread stretches from its start to its end."""
    width = layout.dtype.itemsize
    if _is_small(layout):
        file.seek(layout.offset)
        return file.read(layout.tokens * width)
    stretches = []
    for number in range(_SAMPLES):
        start = (layout.tokens - _SAMPLE_TOKENS) * number // (_SAMPLES - 1)
        if number < _SAMPLES - 1:
            start -= start % 2  # `check_width` looks at pairs.
        file.seek(layout.offset + start * width)
        stretches.append(file.read(_SAMPLE_TOKENS * width))
    return b"".join(stretches)


def _digest(layout: Layout, sample: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(f"{layout.tokens} {layout.dtype.str} ".encode() + sample)
