"""The files of a run folder, other than its checkpoints."""

import json
import math
import os
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from onward.checkpoint.naming import STEP_NAME, step_name
from onward.checkpoint.store import Store
from onward.errors import CheckpointError, InputError
from onward.files import flush_to_disk, remove, replace_file, writing

_TAIL_BYTES = 2**16


@dataclass
class Attempt:
    """One start of the job. Unlike the log, this is never rewound."""

    first_step: int
    step: int
    """The last step that it is known to have completed; after a kill, up to 2 s behind."""
    max_steps: int | None
    ranks: int
    device: str
    outcome: str = "running"
    """Or "finished", "stopped early", "interrupted" or "failed". A kill leaves "running"."""
    detail: str = ""
    started: float = field(default_factory=time.time)
    updated: float = field(default_factory=time.time)
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    checkpoints: list[int] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    """Time spent on "steps", waiting for "data", on "validation" and on "saving"."""
    initial_weights: str | None = None
    log_reached: int = 0
    """The last step in the log when this attempt began, before the rewind."""
    steps_confirmed: int = 0
    """How many steps it redid with the bits that they had before."""
    diverged_at: int | None = None
    """The first step that it didn't repeat, although equal bits were promised."""
    unchecked: str = ""
    """Why equal bits weren't promised, if they weren't."""


@dataclass(frozen=True)
class AttemptFile:
    path: Path
    attempt: Attempt

    def write(self) -> None:
        self.attempt.updated = time.time()
        replace_file(self.path, [json.dumps(asdict(self.attempt)).encode()], flush=False)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.log = path / "metrics.jsonl"
        self.results = path / "results"
        self.store = Store(path)
        self._attempts = path / "attempts"
        self._lock = path / ".lock"

    def exists(self) -> bool:
        """Whether Onward has run here."""
        return self._attempts.is_dir() or bool(self.store.checkpoints())

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder. The system drops the lock when the process dies, however it dies."""
        if not (self.exists() or self._lock.exists()):
            for path in (self.config, self.log, self.results):
                if path.is_file() or (path.is_dir() and any(path.iterdir())):
                    raise InputError(
                        f"{path} exists, but {self.path} is no run folder of Onward's, and a run "
                        "would overwrite it. Choose another run_dir."
                    )
        lock = FileLock(self._lock, thread_local=False)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=1)  # is_live() holds it for an instant
            except Timeout:
                last = self.attempts()[-1:]
                holder = f" (process {last[0].pid} on {last[0].host})" if last else ""
                raise CheckpointError(
                    f"Another job{holder} is running in {self.path}. "
                    "Stop it, or choose another run_dir."
                ) from None
        try:
            yield
        finally:
            lock.release()

    def is_live(self) -> bool:
        if not self._lock.exists():
            return False
        try:
            with FileLock(self._lock, timeout=0.1):  # another caller may hold it for an instant
                return False
        except Timeout:
            return True
        except OSError:  # Without the right to try the lock, go by the last sign of life.
            return any(time.time() - last.updated < 60 for last in self.attempts()[-1:])

    def attempts(self) -> list[Attempt]:
        known = {entry.name for entry in fields(Attempt)}
        found = []
        for path in sorted(self._attempts.glob("[0-9]*.json")):
            try:
                saved = json.loads(path.read_bytes())
                found.append(Attempt(**{key: saved[key] for key in known & saved.keys()}))
            except (ValueError, TypeError, AttributeError, RecursionError):
                continue  # They aren't flushed, so a power cut may tear one. No result needs it.
        return found

    def add_attempt(self, attempt: Attempt) -> AttemptFile:
        numbers = [int(p.stem) for p in self._attempts.glob("*.json") if p.stem.isdecimal()]
        file = AttemptFile(self._attempts / f"{max(numbers, default=0) + 1:06d}.json", attempt)
        file.write()
        return file

    def write_config(self, config: Mapping[str, Any]) -> None:
        import yaml

        text = yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True)
        replace_file(self.config, [text.encode()])

    def append(self, step: int, values: Mapping[str, float]) -> None:
        # JSON has no NaN or infinity.
        finite = {key: value if math.isfinite(value) else None for key, value in values.items()}
        with writing(self.log), self.log.open("ab") as file:
            file.write(json.dumps({"step": step, **finite}).encode() + b"\n")

    def lines(self) -> Iterator[dict[str, Any]]:
        """The log's whole lines, oldest first."""
        if self.log.exists():
            with self.log.open("rb") as file:
                yield from filter(None, map(_parse, file))

    def lines_backwards(self) -> Iterator[tuple[dict[str, Any], int]]:
        """The log's whole lines, newest first, each with the offset of its end."""
        if not self.log.exists():
            return
        with self.log.open("rb") as file:
            end = start = file.seek(0, os.SEEK_END)
            lines: list[bytes] = []
            while end:
                if len(lines) < 2 and start:  # The first may be the tail of a longer one.
                    start = max(0, start - max(_TAIL_BYTES, end - start))
                    file.seek(start)
                    lines = file.read(end - start).splitlines(keepends=True)
                    continue
                if not lines:  # A resume has cut the file meanwhile.
                    return
                line = lines.pop()
                if record := _parse(line):
                    yield record, end
                end -= len(line)

    def cut_log(self, step: int) -> None:
        """Drop the lines from `step` on, and a torn last line."""
        ends = (end for record, end in self.lines_backwards() if record["step"] < step)
        with writing(self.log), self.log.open("ab") as file:
            file.truncate(next(ends, 0))

    def rewind(self, step: int) -> None:
        """Go back to a checkpoint. Its own step's line goes too: the checkpoint carries it."""
        self.cut_log(step)
        for path in sorted(self.results.rglob("*"), reverse=True):
            if (match := STEP_NAME.search(path.name)) and int(match[1]) > step:
                remove(path)

    def result_path(self, name: str, step: int) -> Path:
        """Where a step's result goes: "samples.txt" becomes results/samples/step-N.txt."""
        given = Path(name)
        if given.is_absolute() or ".." in given.parts or not given.stem:
            raise InputError(
                f'A result\'s name is a path inside results/, such as "samples.txt", not {name!r}.'
            )
        return self.results / given.with_suffix("") / (step_name(step) + given.suffix)

    def flush(self) -> None:
        """A checkpoint must not outlive the log that leads up to it."""
        flush_to_disk(self.log)
        flush_to_disk(self.path)


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    whole = line.endswith(b"\n") and isinstance(record, dict) and type(record.get("step")) is int
    return record if whole else None
