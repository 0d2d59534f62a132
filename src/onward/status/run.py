"""Where one run stands."""

import json
import math
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import Any

from onward.checkpoint.manifest import Manifest, read_manifest
from onward.errors import DamagedCheckpointError, InputError, shown, some, warn
from onward.location import Given
from onward.runfolder.attempts import Attempt
from onward.runfolder.folder import RunFolder
from onward.runfolder.lineage import Fork, read_lineage
from onward.runfolder.reading import figures_of, reading_run
from onward.runfolder.stacks import stalled_starts, where_it_stalled
from onward.storage.copies import Needs, local_run
from onward.text.formatting import format_duration, format_number, printable

RECENT_LINES, RECENT_BYTES = 20_000, 2**24
STATUS = Needs(files=("attempts/*", "stacks/*"), end_of_log=RECENT_BYTES)
_ACTIVITIES = {"data": "waiting for data"}


@dataclass(frozen=True)
class Status:
    """Where a run stands, as `read_status` returns it.

    Printing it gives the text of `onward status`. Its fields are the keys of `--json`.
    """

    run_dir: str
    """The run's folder or URL."""
    state: str
    """One of "running", "interrupted", "failed", "stalled", "stopped early", "finished" and
    "unknown"."""
    detail: str
    """Why it is in that state, such as the signal or the error."""
    step: int
    """The step that it has reached."""
    max_steps: int | None
    """The step that it is to end at, if that is known."""
    last: dict[str, dict[str, Any]]
    """The newest `value` and its `step`, for each key near the end of the log. A value that isn't
    finite is None."""
    best: dict[str, Any] | None
    """The `metric`, `value` and `step` of the best result, if the run tracks one."""
    checkpoints: list[int]
    """The steps of its checkpoints, oldest first."""
    record: dict[str, Any] | None
    """The newest checkpoint's training record: iterations, samples and hours."""
    restarts: int
    """How often it was started again."""
    steps_redone: int
    """How many steps its restarts threw away."""
    seconds: dict[str, float]
    """The time spent on `steps`, `data`, `validation`, `saving` and `other`, over all starts."""
    seconds_redone: float
    """An estimate of how much of that went into the steps that were thrown away."""
    seconds_left: float | None
    """An estimate of the time to `max_steps`, while it runs."""
    attempts: list[Attempt]
    """Each start's steps, host, times and outcome, oldest first."""
    lineage: list[Fork] = field(default_factory=list)
    """The forks that led to this run, oldest first. Only a fork's JSON has this key."""

    def to_json(self) -> str:
        """The JSON object that `onward status --json` prints."""
        return json.dumps({k: v for k, v in asdict(self).items() if k != "lineage" or v})

    def __str__(self) -> str:
        lines = [f"{printable(self.run_dir)}: {printable(self.headline())}"]
        for label, texts in (self.facts() | {"restarts": self._restarts()}).items():
            for index, text in enumerate(texts):
                lines.append(f"  {'' if index else label:13}{printable(text)}")
        return "\n".join(lines)

    def headline(self) -> str:
        """The state in one line, such as "interrupted at step 120 of 500 (killed)"."""
        length = "" if self.max_steps is None else f" of {self.max_steps}"
        text = f"{self.state} at step {self.step}{length}"
        if self.seconds_left is not None:
            text += f", about {format_duration(self.seconds_left)} left"
        cause = self.detail.strip().partition("\n")[0][:300]
        return text + (f" ({cause})" if cause and cause != "max_steps" else "")

    def facts(self) -> dict[str, list[str]]:
        """The lines that follow the headline, under labels such as "last" and "checkpoints"."""
        width = max(map(len, self.last), default=0)
        facts = {"last": [_figure(key.ljust(width), **found) for key, found in self.last.items()]}
        if self.best is not None:
            facts["best"] = [_figure(**self.best | {"metric": self.best["metric"].ljust(width)})]
        facts["forked from"] = self._forks()
        facts["checkpoints"] = [some(self.checkpoints[::-1], 12) or "none"]
        facts["restarts"] = ["; ".join(self._restarts())]
        facts["set aside"] = [attempt.set_aside for attempt in self.attempts if attempt.set_aside]
        if total := sum(self.seconds.values()):
            facts["time"] = [f"{'in all':17}{format_duration(total):>11}"] + [
                f"{_ACTIVITIES.get(name, name):17}{format_duration(spent):>11}{spent / total:6.0%}"
                for name, spent in self.seconds.items()
            ]
        if self.steps_redone:
            cost = f", about {format_duration(self.seconds_redone)}" if self.seconds_redone else ""
            facts["work redone"] = [f"{self.steps_redone} steps{cost}"]
        for last in self.attempts[-1:]:
            ago = format_duration(max(0, time.time() - last.updated))
            ranks = f"{last.ranks} ranks, " if last.ranks > 1 else ""
            facts["last seen"] = [
                f"{ago} ago on {last.host} ({ranks}{last.device}, pid {last.pid})"
            ]
        return {label: texts for label, texts in facts.items() if texts}

    def _forks(self) -> list[str]:
        """Its parent first, and then the parent's parent. Under each is what that fork changed."""
        lines = []
        for generation, fork in enumerate(reversed(self.lineage)):
            lead = "which is from " if generation else ""
            lines.append(f"{lead}{fork.parent} at step {fork.step}")
            lines += [f"  {change}" for change in fork.changes]
        return lines

    def _restarts(self) -> list[str]:
        """How many there were, and then what each one's check found, newest first."""
        restarts = self.attempts[:0:-1]
        if not restarts:
            return ["0"]
        return [f"{self.restarts}, from step {some((a.first_step for a in restarts), 12)}"] + [
            f"from step {attempt.first_step}: {verdict}"
            for attempt in restarts
            if (verdict := _verdict(attempt))
        ]


def _verdict(attempt: Attempt) -> str:
    """Empty for a restart that redid no steps."""
    found = []
    if count := attempt.steps_confirmed:
        found.append(f"{count} redone step{'s' * (count > 1)} confirmed")
    if attempt.diverged_at is not None:
        found.append(f"diverged at step {attempt.diverged_at}")
    if attempt.unchecked:
        found.append(f"not checked ({attempt.unchecked.rstrip('.')})")
    return ", then ".join(found)


def format_value(value: float | None) -> str:
    """A value of `Status.last` or `Status.best`."""
    return "not finite" if value is None else format_number(value)


def _figure(metric: str, value: float | None, step: int) -> str:
    return f"{metric}  {format_value(value):10}  step {step}"


def read_status(run_dir: Given) -> Status:
    """Read the status of the run in `run_dir`, which is a path or a URL.

    It is safe while the run trains, and takes no longer for a longer log. It raises `InputError` if
    there is no run there.
    """
    with local_run(run_dir, STATUS) as folder:
        return status_of(folder)


def status_of(folder: RunFolder) -> Status:
    with reading_run(folder):
        # Asked before and after, so that a job which starts or ends meanwhile isn't called killed.
        live, attempts = folder.is_live(), folder.attempts()
        if not live and attempts and attempts[-1].outcome == "running":
            live = folder.is_live()
        stall = stalled_starts(folder.path).get(folder.last_start())
        if not (live or stall or folder.exists()):
            raise _no_run(folder.path)
        checkpoints = folder.store.checkpoints()
        manifest, last = _newest_manifest(checkpoints), _last_figures(folder)
        lineage = _lineage(folder)
        state, detail = _state(live, attempts)
        if stall is not None:
            place = stall.relative_to(folder.path)
            state, detail = "stalled", f"{where_it_stalled(stall)}; see {place}"

    reached = [*checkpoints, *(found["step"] for found in last.values())]
    step = max([*reached, *(attempt.step for attempt in attempts[-1:])], default=0)
    redone = _steps_redone(attempts)
    max_steps, left = attempts[-1].max_steps if attempts else None, None
    if live and max_steps is not None and (now := attempts[-1]).step > now.first_step:
        pace = (now.updated - now.started) / (now.step - now.first_step)
        left = max(0, max_steps - step) * pace
    seconds = _seconds(attempts)
    timed_steps = sum(attempt.step - attempt.first_step for attempt in attempts)
    return Status(
        run_dir=shown(folder.path),
        state=state,
        detail=detail,
        step=step,
        max_steps=max_steps,
        last=last,
        best=manifest.best if manifest else None,
        checkpoints=list(checkpoints),
        record=manifest.record if manifest else None,
        restarts=len(attempts[1:]),
        steps_redone=redone,
        seconds=seconds,
        seconds_redone=redone * (seconds["steps"] + seconds["data"]) / max(timed_steps, 1),
        seconds_left=left,
        attempts=attempts,
        lineage=lineage,
    )


def _lineage(folder: RunFolder) -> list[Fork]:
    try:
        return read_lineage(folder.path)
    except InputError as error:  # A damaged folder still has a status.
        warn(str(error))
        return []


def _no_run(path: Path) -> InputError:
    if not path.exists():
        return InputError(f"{path} doesn't exist. Give the run_dir of a run.")
    above = [parent for parent in path.parents[:2] if RunFolder(parent).exists()]
    nearby = above or sorted(attempts.parent for attempts in path.glob("*/attempts"))
    hint = f"Did you mean {some(nearby)}?" if nearby else "Give the run_dir of a run."
    return InputError(f"{path} is no run folder. {hint}")


def _state(live: bool, attempts: list[Attempt]) -> tuple[str, str]:
    if live:
        return "running", ""
    if not attempts:
        return "unknown", "its record of attempts is gone"
    if attempts[-1].outcome == "running":
        return "interrupted", "killed"
    return attempts[-1].outcome, attempts[-1].detail


def _newest_manifest(checkpoints: dict[int, Path]) -> Manifest | None:
    for path in reversed(checkpoints.values()):
        with suppress(DamagedCheckpointError):  # Or a live run has just pruned it.
            return read_manifest(path)
    return None


def _last_figures(folder: RunFolder) -> dict[str, dict[str, Any]]:
    last: dict[str, dict[str, Any]] = {}
    budget = RECENT_BYTES
    for entry in islice(folder.log_file.backwards(), RECENT_LINES):
        if entry.step is not None and len(entry.content.keys() - last.keys()) > 1:  # One is "step".
            for key, value in figures_of(entry.content).items():
                finite = value if math.isfinite(value) else None
                last.setdefault(key, {"value": finite, "step": entry.step})
        if (budget := budget - entry.size) < 0:
            break
    return dict(sorted(last.items()))


def _steps_redone(attempts: list[Attempt]) -> int:
    """An attempt's steps are lost from the earliest step that any later one went back to."""
    earliest = [*accumulate((attempt.first_step for attempt in attempts[:0:-1]), min)][::-1]
    return sum(
        max(0, max(attempt.step, following.log_reached) - max(attempt.first_step, kept))
        for (attempt, following), kept in zip(pairwise(attempts), earliest, strict=True)
    )


def _seconds(attempts: list[Attempt]) -> dict[str, float]:
    seconds = {
        activity: sum(attempt.seconds.get(activity, 0.0) for attempt in attempts)
        for activity in ("steps", "data", "validation", "saving")
    }
    elapsed = sum(attempt.updated - attempt.started for attempt in attempts)
    return seconds | {"other": max(0.0, elapsed - sum(seconds.values()))}
