"""One job at a time in a run folder, and one folder for the whole of a job."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from onward.errors import CheckpointError, WriteError
from onward.files import UNSUPPORTED, writing

# Callbacks know only the folder's path, and must not write to it either once it is another's.
_HELD: dict[Path, os.stat_result] = {}
_NO_FLOCK = UNSUPPORTED | {errno.ENOLCK}


class Lock:
    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / ".lock"
        self._held: os.stat_result | None = None

    @contextmanager
    def holding(self, holder: Callable[[], str]) -> Iterator[None]:
        """The system drops the lock when the process dies, however it dies. Where flock isn't
        implemented, filelock takes the file's existence for the lock."""
        folder, lock = self.path.parent, FileLock(self.path, thread_local=False)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=1)  # is_taken() holds it for an instant
            except Timeout:
                raise CheckpointError(self._refusal(holder())) from None
            except OSError as error:
                if error.errno not in _NO_FLOCK:
                    raise
                raise CheckpointError(
                    f"The file system of {folder} refuses flock ({error.strerror}), which keeps "
                    "two jobs out of one run. Mount it with locks, or choose another run_dir."
                ) from None
        try:
            self._held = _HELD[self.path] = self.path.stat()
            yield
        finally:
            self._held = None
            _HELD.pop(self.path, None)
            lock.release()

    def _refusal(self, holder: str) -> str:
        folder = self.path.parent
        if self.is_taken() is None:
            return (
                f"The file system of {folder} has no flock, so Onward can't tell whether the last "
                f"job{holder} is still running. If it isn't, delete {self.path} and start again."
            )
        return f"Another job{holder} is running in {folder}. Stop it, or choose another run_dir."

    def is_taken(self) -> bool | None:
        """None if there is no telling: without flock, or without the right to try."""
        if not self.path.exists():
            return False
        try:
            # Another caller may hold it for an instant.
            with FileLock(self.path, timeout=0.1, fallback_to_soft=False):
                return False
        except Timeout:
            return True
        except OSError:
            return None

    def check(self) -> None:
        """If this process holds the lock, make sure that the path still leads to it. The file is
        open meanwhile, so no other can get its inode number."""
        if (held := self._held or _HELD.get(self.path)) is None:
            return
        with writing(self.path.parent):
            try:
                if os.path.samestat(self.path.stat(), held):
                    return
            except (FileNotFoundError, NotADirectoryError):
                pass
        raise WriteError(
            f"{self.path.parent} or its {self.path.name} was moved, replaced or deleted while the "
            "job ran. To go on, start the job again with run_dir set to where the run is now."
        )
