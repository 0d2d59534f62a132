"""Writing files and folders so that a kill or a power cut leaves the old content or the new."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from onward.errors import OnwardError, WriteError

__all__ = ["cache_folder", "flush_to_disk", "replace_file", "replace_folder", "writing"]

DRAFT, REPLACED, TRASH = ".draft-", ".replaced-", ".trash-"
UNSUPPORTED = frozenset({errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP})
"""How file systems say that they don't offer an operation."""


def cache_folder() -> Path:
    """The folder that the variable `ONWARD_CACHE` names, or else Onward's in the user's cache."""
    from platformdirs import user_cache_path

    return Path(os.environ.get("ONWARD_CACHE") or user_cache_path("onward")).expanduser().absolute()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` inside the block into a `WriteError` that names `path` and the cause."""
    try:
        yield
    except OnwardError:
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
            _fsync(descriptor)
        finally:
            os.close(descriptor)


def _fsync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems have no flush, above all for folders. No write failed.
        if error.errno not in UNSUPPORTED:
            raise


def write_file(path: Path, chunks: Iterable[bytes | memoryview], *, flush: bool = True) -> None:
    with writing(path), path.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)
        if flush:
            file.flush()
            _fsync(file.fileno())


def replace_file(path: Path, chunks: Iterable[bytes | memoryview], *, flush: bool = True) -> None:
    """Make `chunks` the content of the file at `path`, so that no reader ever sees half of it.

    The file is written beside `path` and then renamed. Missing folders are made. With
    `flush=False` it doesn't wait for the disk, so the content may not survive a power cut.
    """
    draft = path.with_name(f".{path.name}.draft")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            write_file(draft, chunks, flush=flush)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def replace_folder(path: Path) -> Iterator[Path]:
    """Give the block an empty folder to fill, which replaces `path` when the block succeeds."""
    draft = draft_of(path)
    remove(draft)
    with writing(path):
        draft.mkdir(parents=True)
        yield draft
    for written in draft.rglob("*"):
        flush_to_disk(written)
    commit(path)


def draft_of(path: Path) -> Path:
    return path.with_name(DRAFT + path.name)


def surviving(path: Path) -> Path:
    """`path`, or its old self if a kill came between the two renames that replace it."""
    if path.exists():
        return path
    replaced = path.with_name(REPLACED + path.name)
    return replaced if replaced.exists() else path


def remove(path: Path) -> None:
    with writing(path):
        if path.is_symlink() or path.is_file():
            path.unlink()
        elif path.exists():
            shutil.rmtree(path)


def commit(path: Path) -> None:
    """Turn the finished draft of `path` into `path`."""
    flush_to_disk(draft_of(path))
    replaced = path.with_name(REPLACED + path.name)
    with writing(path):
        if path.exists():  # A rename can't land on a folder that holds files.
            remove(replaced)
            path.rename(replaced)
        draft_of(path).rename(path)
    flush_to_disk(path.parent)
    remove(replaced)
