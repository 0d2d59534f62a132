"""Token files: reading them, and noticing when they change."""

import mmap
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import numpy as np
import xxhash
from numpy.typing import NDArray

from onward.data.paths import Paths, find_files, short_names
from onward.data.token_formats import ENDINGS, Layout, check_width, integer_dtype, read_layout
from onward.errors import InputError

_SMALL_FILE = 2**20
_SAMPLES, _SAMPLE_TOKENS = 8, 256
_INT64 = np.dtype(np.int64)

# A map takes two file descriptors, and a process often has only 1,024. The other shards are opened
# for each read, which under a shuffle is cheaper than mapping and unmapping them in turns.
_MOST_MAPS = 128
_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class Shards:
    """The token files that `paths` names, in reading order."""

    def __init__(self, paths: Paths, dtype: Any = None) -> None:
        dtype = None if dtype is None else integer_dtype(dtype)
        self.files = [Shard(path, dtype) for path in find_files(paths, ENDINGS)]

    def fingerprints(self) -> dict[str, str]:
        """A digest of each file as it is now, under a name that survives moving the folder."""
        names = short_names([shard.path for shard in self.files])
        return {name: shard.digest_now() for name, shard in zip(names, self.files, strict=True)}


class Shard:
    """One token file. It gives the tokens that it had when it was first opened, or an error."""

    def __init__(self, path: Path, dtype: np.dtype[Any] | None = None) -> None:
        self.path, self._given_dtype = path, dtype
        with self._open() as file:
            status = os.fstat(file.fileno())
            if not status.st_size:
                raise InputError(f"{path} is empty.")
            if sys.platform == "linux":  # Or each sample would fetch many times its size.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            self._layout = read_layout(path, file, status.st_size, dtype)
            sample = _sample(file, self._layout)
        if not self._layout.tokens:
            raise InputError(f"{path} is empty.")
        check_width(path, self._layout, sample)
        self.tokens = self._layout.tokens
        self.digest = _digest(self._layout, sample)
        self._stamp, self._written = _stamp(status), status.st_mtime_ns
        self._map: tuple[NDArray[Any], int, int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_map": None}

    def digest_now(self) -> str:
        with self._open() as file:
            is_same = _stamp(os.fstat(file.fileno())) == self._stamp
        return self.digest if is_same else Shard(self.path, self._given_dtype).digest

    def read(self, start: int, stop: int) -> NDArray[np.int64]:
        if self._map is not None:
            tokens, descriptor, changed_at = self._map
            # Writing, cutting, removing and replacing all move the ctime. Reading the map of a
            # file that was cut would kill the process with SIGBUS.
            if os.fstat(descriptor).st_ctime_ns == changed_at:
                return tokens[start:stop].astype(_INT64)
            self._map = None
        return self.read_as_stored(start, stop, keep_open=len(_maps) < _MOST_MAPS).astype(_INT64)

    def read_as_stored(self, start: int, stop: int, *, keep_open: bool = False) -> NDArray[Any]:
        offset, _, dtype, _ = self._layout
        with self._open() as file:
            file.seek(offset + start * dtype.itemsize)
            data = file.read((stop - start) * dtype.itemsize)
            # Only after the read, so that a change in the middle of it is seen too.
            status = os.fstat(file.fileno())
            if _stamp(status) != self._stamp:
                self._accept_if_unchanged(status)
                return self.read_as_stored(start, stop, keep_open=keep_open)
            if keep_open:
                self._map = (*_map(file, self._layout), status.st_ctime_ns)
        return np.frombuffer(data, dtype)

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

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb", buffering=0) as file:
                yield file
        except OSError as error:
            raise InputError(f"Could not read {self.path}: {error.strerror}.") from None


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    """While this stays the same, so does the content."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _map(file: BinaryIO, layout: Layout) -> tuple[NDArray[Any], int]:
    """The file's tokens, and a descriptor that stays open for as long as they are in use."""
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if sys.platform != "win32":  # Reading ahead of a shuffled window fetches far more than is used.
        mapping.madvise(mmap.MADV_RANDOM)
    descriptor = os.dup(file.fileno())
    weakref.finalize(mapping, os.close, descriptor)
    _maps.add(mapping)
    return np.frombuffer(mapping, layout.dtype, layout.tokens, layout.offset), descriptor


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
