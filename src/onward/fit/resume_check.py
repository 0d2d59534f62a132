"""Setting up the two checks of a resume: of the data that comes next, and of the redone steps."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from onward.checkpoint.reader import Checkpoint
from onward.fit.attempt import AttemptTracker
from onward.fit.divergence import CHANGED_DATA, Findings
from onward.fit.facts import changes_of_setting, saved_setting, setting_of
from onward.fit.next_data import NextData
from onward.fit.run_state import RunState
from onward.fit.step_trace import StepTrace, Trace
from onward.runfolder.trace import Row, TraceFile
from onward.state.saved_ranks import saved_rank
from onward.state.schedule import hyperparameters_of
from onward.torchutil.optimizers import by_name


def start_checks(
    run_state: RunState,
    checkpoint: Checkpoint | None,
    announced: list[str],
    next_data: NextData,
    attempt: AttemptTracker,
    say: Callable[[str], None],
    stack: ExitStack,
) -> Trace:
    """`announced` holds the warnings about what this resume does differently on purpose."""
    plan, run, world = run_state.plan, run_state.run, run_state.world
    if plan.run_dir is None or run_state.progress.reason is not None:
        return Trace()
    findings, setting = Findings(attempt, plan.run_dir, plan.config), setting_of(run)
    moved, same_length = [], True
    if checkpoint is None:
        differences: Any = _fresh_start(run_state, attempt)
    else:
        saved, differences = checkpoint.read("run"), announced
        same_length = saved["progress"]["max_steps"] == run.max_steps
        if moved := changes_of_setting(saved_setting(checkpoint, setting), setting, run.step):
            say(f"From here on the bits may differ: {'; '.join(moved)}.")
        else:  # An older run's trace was written without the layout.
            setting = {k: v for k, v in setting.items() if k != "layout" or k in saved["setting"]}
        if "next_data" in checkpoint.sections():
            fingerprint = checkpoint.read("next_data", rank=saved_rank(checkpoint, world))
            on_change = partial(findings.diverged, run.step + 1, CHANGED_DATA)
            next_data.check(fingerprint, world, exactly=not moved, on_change=on_change)
    if world.rank != 0:
        return Trace()

    def excuse(before: Row, now: Row) -> str:
        if before.rate != now.rate and not same_length:
            return "the learning rate changed with the run's length"
        exact = run.device.type == "cpu" or torch.are_deterministic_algorithms_enabled()
        return "" if exact else "the device's kernels aren't deterministic"

    what_changed = "; ".join(moved) or "the job was changed"
    file, conditions = TraceFile(plan.run_dir, stack), [setting, differences]
    return StepTrace(file, findings, run.step, conditions, what_changed, excuse)


def _fresh_start(run_state: RunState, attempt: AttemptTracker) -> list[Any]:
    """With no checkpoint to compare with, all that Onward can see of how the job was built."""
    plan = run_state.plan
    return [
        run_state.identity,
        run_state.run.max_steps,
        attempt.initial_weights,
        [hyperparameters_of(optimizer) for optimizer in by_name(plan.state.optimizer).values()],
        [scheduler.state_dict() for scheduler in by_name(plan.state.scheduler).values()],
        run_state.hooks.collect_states(trial=True),
    ]
