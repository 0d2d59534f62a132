"""Saying how a resume's check came out: to the user if it failed, and to `onward status`."""

import math
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onward.errors import DivergenceWarning, shown, warn
from onward.fit.attempt import AttemptTracker
from onward.runfolder.trace import Row

CHANGED_DATA = (
    "The data has changed: other examples, another order or other augmentation, or in a physics "
    "problem other points, targets or weights. If you changed none, the dataset has a private "
    "generator, or remembers what it gave before."
)


class Findings:
    def __init__(self, attempt: AttemptTracker, run_dir: Path, config: Mapping[str, Any]) -> None:
        self._attempt, self._diverged = attempt, False
        words = [*map(str, sys.argv)]
        script = words if words and words[0].endswith(".py") else ["YOUR_SCRIPT.py"]
        is_yaml_job = "code_dir" in config  # Every one has that key.
        target = [shown(run_dir)] if is_yaml_job else script
        self._command = shlex.join(["onward", "check", *target])

    def confirmed(self, steps: int) -> None:
        self._attempt.note_check(steps_confirmed=steps)

    def unchecked(self, reason: str) -> None:
        self._attempt.note_check(unchecked=reason)

    def diverged(self, step: int, cause: str) -> None:
        if not self._diverged:  # Whatever follows is a consequence.
            self._diverged = True
            self._attempt.note_check(diverged_at=step)
            warn(
                f"The resumed run differs at step {step} from the run before its restart, so its "
                f"end may differ from an unbroken run's. {cause} "
                f"To test the job: {self._command}",
                DivergenceWarning,
            )


def likely_cause(before: Row, now: Row) -> str:
    if before.rate != now.rate:
        return (
            f"The learning rate was {before.rate:.6g} and is now {now.rate:.6g}. Most likely a "
            "scheduler is missing from the TrainState, or a callback doesn't save its state."
        )
    same_loss = repr(before.loss) == repr(now.loss)
    what, a, b = (
        ("gradient's norm", before.norm, now.norm) if same_loss else ("loss", before.loss, now.loss)
    )
    if math.isclose(a, b, rel_tol=1e-6):
        return (
            f"The {what} differs in its last digits only. Most likely a kernel isn't "
            "deterministic or a library has changed. It may also be state that isn't saved."
        )
    return (
        f"The {what} differs. Unless you changed the code or the data, some state isn't saved: in "
        "a callback, in a variable that loss_fn changes, or in a private random generator."
    )
