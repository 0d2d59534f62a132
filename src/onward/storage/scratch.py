"""Folders in the cache for the files of stored runs."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from xxhash import xxh3_64_hexdigest

from onward.files import cache_folder, writing
from onward.location import Url


@contextmanager
def scratch_for_job(url: Url) -> Iterator[Path]:
    """It stays after the block, until the next start of the same run. No two jobs get the same
    one, since the first may only be paused."""
    with _scratch(xxh3_64_hexdigest(str(url).encode())) as folder:
        yield folder


@contextmanager
def temporary_scratch() -> Iterator[Path]:
    """Not in the system's folder for that, which may be small, or be memory."""
    with _scratch("copies") as folder:
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _scratch(name: str) -> Iterator[Path]:
    """An empty folder. Those beside it that nobody uses any more are removed."""
    home = cache_folder() / "stored" / name
    with writing(home):
        home.mkdir(parents=True, exist_ok=True)
        with FileLock(home / ".lock"):
            for old in home.glob("job-*"):
                with suppress(OSError), FileLock(old / ".lock", timeout=0):
                    shutil.rmtree(old, ignore_errors=True)
            folder = Path(tempfile.mkdtemp(prefix="job-", dir=home)).resolve()
            (in_use := FileLock(folder / ".lock", thread_local=False)).acquire()
    try:
        yield folder
    finally:
        in_use.release()
