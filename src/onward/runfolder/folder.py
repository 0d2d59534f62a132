"""Where a run folder's parts are. Each has a module of its own beside this one."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onward.checkpoint.store import Store
from onward.errors import CheckpointError, InputError
from onward.files import flush_to_disk, replace_file
from onward.runfolder.attempts import Attempt, AttemptFile, add_attempt, attempt_paths, read_attempt
from onward.runfolder.config import dump_config
from onward.runfolder.lock import Lock
from onward.runfolder.log import Log
from onward.runfolder.results import result_path
from onward.runfolder.stacks import stalled_starts

_SIGN_OF_LIFE_SECONDS = 60


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.log = path / "metrics.jsonl"
        self.log_file = Log(self.log)
        self.store = Store(path)
        self.lock = Lock(path)
        self._attempts = path / "attempts"

    @property
    def results(self) -> Path:
        """Checks the lock first, since writing a result would make a moved run's folder again."""
        self.lock.check()
        return self.path / "results"

    def exists(self) -> bool:
        """Whether Onward has run here."""
        return self._attempts.is_dir() or bool(self.store.checkpoints())

    @contextmanager
    def locked(self) -> Iterator[None]:
        def holder() -> str:
            last = self.attempts()[-1:]
            return f" (process {last[0].pid} on {last[0].host})" if last else ""

        self._refuse_if_not_ours()
        with self.lock.holding(holder):
            yield

    def _refuse_if_not_ours(self) -> None:
        results = self.path / "results"
        for path in (self.store.folder, self.store.frozen, results, self._attempts):
            if path.is_symlink() and not path.exists():
                raise CheckpointError(
                    f"{path} is a link to {path.readlink()}, which isn't there, so a part of the "
                    "run may be out of sight. Mount or create that, or remove the link."
                )
        if not (self.exists() or self.lock.path.exists()):
            for path in (self.config, self.log, results):
                if path.is_file() or (path.is_dir() and any(path.iterdir())):
                    raise InputError(
                        f"{path} exists, but {self.path} is no run folder of Onward's, and a run "
                        "would overwrite it. Choose another run_dir."
                    )

    def is_live(self) -> bool:
        if (taken := self.lock.is_taken()) is not None:
            return taken
        return any(
            last.outcome == "running" and time.time() - last.updated < _SIGN_OF_LIFE_SECONDS
            for last in self.attempts()[-1:]
        )

    def attempt_paths(self) -> list[Path]:
        return attempt_paths(self._attempts)

    def last_start(self) -> int:
        """The number of the last start. One that stalls early leaves only its stacks."""
        attempts = (int(path.stem) for path in self.attempt_paths())
        return max([0, *attempts, *stalled_starts(self.path)])

    def attempts(self) -> list[Attempt]:
        return [*filter(None, map(read_attempt, self.attempt_paths()))]

    def add_attempt(self, attempt: Attempt) -> AttemptFile:
        return add_attempt(self._attempts, self.last_start() + 1, attempt, self.lock)

    def write_config(self, config: Mapping[str, Any]) -> None:
        replace_file(self.config, [dump_config(config)])

    def lines(self) -> Iterator[dict[str, Any]]:
        """The log's whole lines, oldest first."""
        return self.log_file.records()

    def result_path(self, name: str, step: int) -> Path:
        return result_path(self.results, name, step)

    def flush(self) -> None:
        """A checkpoint must not outlive the log that leads up to it."""
        self.lock.check()
        if self.log.exists():  # If it was deleted, the state is all the more worth saving.
            flush_to_disk(self.log)
        flush_to_disk(self.path)

    def prune(self, keep: int, kept: frozenset[int]) -> None:
        self.lock.check()
        self.store.prune(keep, kept)
