"""`lineage.json`: the runs that a fork descends from."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from onward.errors import InputError
from onward.files import replace_file
from onward.text import read_text

LINEAGE = "lineage.json"
_MAX_BYTES = 2**24


@dataclass(frozen=True)
class Fork:
    """One branching: a run went on from `step` of `parent`."""

    parent: str
    """Where the parent's run folder was then, or the checkpoint if it had none."""
    step: int
    changes: list[str]
    """What the new run does differently or couldn't bring along, in words."""


def read_lineage(run_dir: Path) -> list[Fork]:
    """The oldest first, so the last is this run's own. A run that is no fork has none."""
    if not (path := run_dir / LINEAGE).exists():
        return []
    try:
        entries = json.loads(read_text(path, max_bytes=_MAX_BYTES))
        return [Fork(str(e["parent"]), int(e["step"]), [*map(str, e["changes"])]) for e in entries]
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise InputError(
            f"{path} is damaged ({str(error)[:300]}). Restore it, or delete it."
        ) from None


def write_lineage(run_dir: Path, forks: list[Fork]) -> None:
    replace_file(run_dir / LINEAGE, [json.dumps([*map(asdict, forks)], indent=1).encode()])
