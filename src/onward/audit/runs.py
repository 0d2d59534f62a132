"""The runs of a check, each in a process of its own."""

import os
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from onward.audit.compare import Comparison
from onward.audit.report import Report
from onward.audit.trace import Plan, Trace, is_script
from onward.checks import whole_number
from onward.errors import InputError, OnwardError

_INSIDE = "ONWARD_CHECK"
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
_OUTPUT_LINES = 80


class JobError(OnwardError, RuntimeError):
    """The job failed, or never trained, so it couldn't be checked."""


def check(
    target: str | os.PathLike[str],
    arguments: Sequence[str] = (),
    *,
    steps: int = 12,
    progress: Callable[[str], object] | None = None,
) -> Report:
    """Test whether a job repeats and resumes exactly, as `onward check` does.

    It runs the job's first steps straight, again, and with a restart, each in a fresh process and
    a scratch folder. The `Report` says whether they gave the same bits. A job that fails raises
    `JobError`.

    Args:
        target: a bundled recipe's name, a YAML job, or a Python script that calls `Trainer.fit`.
        arguments: the job's overrides, or the script's command-line arguments.
        steps: how many to run. The restart comes about halfway.
        progress: is called with a sentence before each of the runs.
    """
    if isinstance(arguments, str):
        raise InputError(f"arguments is a list of strings, such as {arguments.split()}.")
    target, arguments = os.fspath(target), [*map(str, arguments)]
    steps = whole_number(steps, "steps", 2)
    _refuse_bad_input(target, arguments)
    with TemporaryDirectory(prefix="onward-check-", ignore_cleanup_errors=True) as scratch:

        def run(name: str, doing: str, **options: Any) -> Trace:
            if progress is not None:
                progress(doing)
            folder = Path(scratch, name)
            return _run(
                name, Plan(target, arguments, steps, str(folder), f"{folder}.trace", **options)
            )

        straight = run("straight", f"Running {steps} steps.")
        done = straight.last - straight.first
        if done < 2:
            raise InputError(f"A restart needs a job of 2 steps or more, and this one took {done}.")
        if straight.last <= straight.restart:  # It stopped early, so restart it earlier.
            return check(target, arguments, steps=done, progress=progress)
        repeated = run("repeated", "Running them again.", copy_to=str(Path(scratch, "restarted")))
        comparison = Comparison(straight, repeated)
        if comparison.difference is None:
            doing = f"Restarting after step {straight.restart}."
            comparison.add_restart(run("restarted", doing, first=straight.first))
        if comparison.difference is None and straight.has_stream:
            file = str(Path(scratch, "stream.places"))
            alone = run("stream's", "Resuming the stream at later places.", stream_file=file)
            if alone.restart:
                doing = f"Resuming the stream after step {alone.restart}, in a fresh process."
                alone = run("resumed stream's", doing, stream_file=file)
            comparison.add_stream(alone)
    return Report(done, comparison.restart, comparison.difference, comparison.notes())


def _refuse_bad_input(target: str, arguments: list[str]) -> None:
    if _INSIDE in os.environ:
        raise InputError(
            "The script that is being checked calls check() itself. Call it from another file, or "
            f'only `if "{_INSIDE}" not in os.environ`.'
        )
    if not is_script(target):
        from onward.yaml_jobs.compose import compose

        compose(target, arguments)  # A mistake in it is reported before torch loads.
    elif not Path(target).is_file():
        raise InputError(f"There is no script {target}.")


def _run(name: str, plan: Plan) -> Trace:
    plan_file, output = Path(f"{plan.run_dir}.plan"), Path(f"{plan.run_dir}.output")
    plan.write(plan_file)
    environment = {k: v for k, v in os.environ.items() if k not in _LAUNCHER_VARIABLES}
    # The second keeps a script's own wandb.init() from filing three runs.
    environment |= {_INSIDE: "1", "WANDB_MODE": "disabled", "PYTHONUNBUFFERED": "1"}
    with output.open("wb") as file:
        # -P, since `python script.py` doesn't import from the working folder either.
        command = [sys.executable, "-P", "-m", "onward.audit.child", str(plan_file)]
        code = subprocess.call(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment
        )
    trace = Trace.read(Path(plan.trace_file)) if Path(plan.trace_file).exists() else None
    if trace is not None and trace.error is None:
        return trace
    failed = f"The {name} run of {plan.target} failed"
    if trace is not None:
        raise JobError(f"{failed}: {trace.error}")
    with output.open(errors="replace") as text:
        printed = "".join(deque(text, _OUTPUT_LINES)).rstrip()
    what = f"{failed} with exit code {code}"
    if code == 0:
        what = f"{plan.target} ended without calling Trainer.fit(), so there is nothing to check"
    raise JobError(f"{what}. It printed:\n{printed}" if printed else f"{what}.")
