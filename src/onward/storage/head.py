"""`onward.json`: the one object of a stored run that changes.

It names the run's index and the job that holds the run. It is only ever replaced on the condition
that nobody else has replaced it, so one write both commits and proves the right to commit.
"""

import json
import os
import socket
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from onward.errors import CheckpointError
from onward.location import Url
from onward.storage.bucket import Bucket, Missing, Version

HEAD = "onward.json"
LAYOUT = 1
_MAX_BYTES = 2**16


def _process_space() -> str:
    """Equal for two processes only if a pid means the same to both. Empty without Linux."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{Path('/proc/self/ns/pid').stat().st_ino}"
    return ""


@dataclass(frozen=True)
class Holder:
    token: str
    seconds: float
    """How long it may be silent before another job takes its place."""
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    process_space: str = field(default_factory=_process_space)

    def is_known_dead(self) -> bool:
        """Only its own machine can tell without waiting."""
        if not self.process_space or (self.host, self.process_space) != _here():
            return False
        try:
            return Path(f"/proc/{self.pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
        except (FileNotFoundError, ProcessLookupError):
            return True


def _here() -> tuple[str, str]:
    return socket.gethostname(), _process_space()


@dataclass(frozen=True)
class Head:
    run: str
    job: int
    holder: Holder | None
    index: str | None
    """None until the first commit."""
    writes: int = 0
    """So that no two versions have the same content, and so the same ETag."""
    layout: int = LAYOUT

    def encode(self) -> bytes:
        return json.dumps(asdict(self), indent=1).encode()

    @classmethod
    def decode(cls, content: bytes, url: Url) -> Self:
        try:
            found = json.loads(content)
            if (layout := found["layout"]) > LAYOUT:
                raise CheckpointError(
                    f"{url} has layout {layout}, and this Onward reads up to {LAYOUT}. "
                    "Upgrade Onward."
                )
            holder, index = found["holder"], found["index"]
            if holder is not None:
                holder = Holder(**holder | {"seconds": float(holder["seconds"])})
            index = None if index is None else str(index)
            return cls(str(found["run"]), int(found["job"]), holder, index, int(found["writes"]))
        except (ValueError, TypeError, LookupError, RecursionError):
            raise CheckpointError(
                f"{url / HEAD} is damaged, or isn't Onward's, and nothing was changed. Restore an "
                "earlier version of it, or choose another run_dir."
            ) from None


@dataclass(frozen=True)
class Seen:
    """A head, as the store gave it."""

    head: Head
    version: Version
    modified: float


def read_head(bucket: Bucket, url: Url) -> Seen | None:
    try:
        got = bucket.get((url / HEAD).key, _MAX_BYTES)
    except Missing:
        return None
    return Seen(Head.decode(got.content, url), got.version, got.modified)
