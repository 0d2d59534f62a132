"""`attempts/`: a file for each start of the job."""

import json
import os
import socket
import time
from dataclasses import dataclass, field, fields
from pathlib import Path

from onward.files import flush_to_disk, replace_file
from onward.runfolder.lock import Lock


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
    set_aside: str = ""
    """If it found the folder in a state that it couldn't explain, where in the run folder it put
    what it would have erased."""
    lines_left: int | None = None
    """If the log didn't lead up to the checkpoint, how many lines it had before that."""
    other_save_cadence: bool = False
    """Whether a callback changed `save_network_freq`, so that the config doesn't tell it."""

    @property
    def ended_the_run(self) -> bool:
        return self.outcome in ("finished", "stopped early")


@dataclass(frozen=True)
class AttemptFile:
    path: Path
    attempt: Attempt
    lock: Lock

    def write(self) -> None:
        self.lock.check()
        self.attempt.updated = time.time()
        replace_file(self.path, [json.dumps(vars(self.attempt)).encode()], flush=False)


def attempt_paths(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(path for path in folder.glob("*.json") if path.stem.isdecimal())


def read_attempt(path: Path) -> Attempt | None:
    """None if a power cut has torn it, as it may: the updates aren't flushed."""
    known = {entry.name for entry in fields(Attempt)}
    try:
        saved = json.loads(path.read_bytes())
        return Attempt(**{key: saved[key] for key in known & saved.keys()})
    except (ValueError, TypeError, AttributeError, RecursionError):
        return None


def add_attempt(folder: Path, number: int, attempt: Attempt, lock: Lock) -> AttemptFile:
    file = AttemptFile(folder / f"{number:06d}.json", attempt, lock)
    file.write()
    # Its name must outlast a power cut, or the next start would find steps that nobody took.
    flush_to_disk(folder)
    flush_to_disk(folder.parent)
    return file
