"""What passes between a check and the processes that it starts. Nothing here needs torch."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

STATE = ("optimizer setting", "model tensor", "optimizer state", "saved state")
KINDS = ("batch", "loss", "gradient", *STATE, "validation batch", "logged value")
"""Within a step, a difference in one of these can cause differences in the later ones."""

GENERATOR = "random generator"
"""How the fingerprint of one begins."""

Fingerprints = dict[str, str]


class _Message:
    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))  # type: ignore[call-overload]

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_text()))


@dataclass
class Plan(_Message):
    """One run of the job."""

    target: str
    arguments: list[str]
    steps: int
    run_dir: str
    trace_file: str
    copy_to: str | None = None
    """Save at the restart step, and leave here what a kill at that moment would leave."""
    first: int | None = None
    """For the restarted run: the step that the straight one began at."""
    stream_file: str | None = None
    """Train nothing, and resume the stream alone: at many places, or at the one in this file."""


@dataclass
class Trace(_Message):
    """What one run of the job did."""

    first: int = 0
    restart: int = 0
    last: int = 0
    steps: dict[str, dict[str, Fingerprints]] = field(default_factory=dict)
    """By step, then by kind."""
    held_at_restart: Fingerprints = field(default_factory=dict)
    """What the user's own objects hold, saved or not."""
    held_at_end: Fingerprints = field(default_factory=dict)
    idle_schedulers: list[str] = field(default_factory=list)
    """Those that have neither been stepped nor had a state loaded."""
    has_stream: bool = False
    stream_difference: tuple[int, str, str] | None = None
    """Of a stream that was resumed alone: the step, what was expected and what was found."""
    divergence: str | None = None
    """What the resume's own check said, if it failed."""
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    """The message, if one of Onward's errors ended the run."""

    def add(self, step: int, kind: str, fingerprints: Fingerprints) -> None:
        self.steps.setdefault(str(step), {}).setdefault(kind, {}).update(fingerprints)

    def get(self, step: int, kind: str) -> Fingerprints:
        return self.steps.get(str(step), {}).get(kind, {})


def is_script(target: str) -> bool:
    return target.endswith(".py")
