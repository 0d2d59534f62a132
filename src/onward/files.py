"""Writing files so that a kill or a power cut leaves the old content or the new."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from onward.errors import WriteError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` and the cause when the block fails to write."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        failure = WriteError(f"Could not write {path}: {error.strerror or error}.")
        failure.errno = error.errno
        raise failure from error


def flush_to_disk(path: Path) -> None:
    """Make a file's content, or a folder's list of names, survive a power cut."""
    if os.name == "nt":  # Windows can't open a folder, nor flush a file that is open for reading.
        return
    with writing(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_file(path: Path, chunks: Iterable[bytes | memoryview], *, flush: bool = True) -> None:
    with writing(path), path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)
        if flush:
            file.flush()
            os.fsync(file.fileno())


def replace_file(path: Path, chunks: Iterable[bytes | memoryview], *, flush: bool = True) -> None:
    """Write beside `path`, then rename, so that no reader ever sees half a file."""
    draft = path.with_name(f".{path.name}.draft")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            write_file(draft, chunks, flush=flush)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
