"""Resuming a stream at many places, without training.

A stream may restore its first places and not the later ones: a buffer fills, a shard or an epoch
ends. So this reads far ahead, and then starts again from each of some places. Each start needs the
stream as the script built it, which a fork gives cheaply.
"""

import multiprocessing
import pickle
import time
import warnings
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from onward.audit.fingerprints import of_values
from onward.audit.trace import Plan, Trace
from onward.data.feed import open_feed
from onward.fit.plan import Plan as FitPlan
from onward.torchutil.tree import digest

_MAX_STEPS, _COMPARED_STEPS = 1000, 16
_SECONDS = 20
"""For reading ahead, and again for the resumes."""


class _Step(NamedTuple):
    number: int
    examples: str
    ends_epoch: bool
    position: Any


def resume_at_many_places(job: FitPlan, plan: Plan, trace: Trace) -> None:
    """Leave in the trace the first place that seems to fail, and in `plan.stream_file` what
    `resume_once` needs. Forks share the offsets of open files, so only that can be sure."""
    file = Path(str(plan.stream_file))
    _in_a_fork(lambda: file.write_bytes(pickle.dumps(_read_ahead(job))), 3 * _SECONDS)
    steps: list[_Step] = pickle.loads(file.read_bytes()) if file.exists() else []
    if len(steps) < 2:
        trace.notes.append("The stream couldn't be read by itself, so later places weren't tried.")
    deadline = time.monotonic() + _SECONDS
    for place in takewhile(lambda _: time.monotonic() < deadline, _places(steps)):
        stretch = steps[place : place + 1 + _COMPARED_STEPS]

        def resume(stretch: list[_Step] = stretch) -> None:
            raise SystemExit(_difference(job, stretch) is not None)

        if _in_a_fork(resume, _SECONDS) == 1:
            file.write_bytes(pickle.dumps(stretch))
            trace.restart = steps[place].number
            return


def resume_once(job: FitPlan, plan: Plan, trace: Trace) -> None:
    stretch = pickle.loads(Path(str(plan.stream_file)).read_bytes())
    trace.restart, trace.stream_difference = stretch[0].number, _difference(job, stretch)


def _read(job: FitPlan, first: int, position: Any = None) -> Iterator[_Step]:
    feed = open_feed(job.data, job.batching())
    if position is None:
        feed.first_position(first)
    for number, data in enumerate(feed.steps(first, job.conf.max_steps, position), first + 1):
        if job.conf.max_epochs is not None and data.epoch >= job.conf.max_epochs:
            return
        examples = digest([of_values("", microbatch.batch) for microbatch in data.load()])
        yield _Step(number, f"#{examples[:12]}", data.ends_epoch, data.position)


def _read_ahead(job: FitPlan) -> list[_Step]:
    steps, deadline = [], time.monotonic() + _SECONDS
    try:
        for step in _read(job, job.state.step):
            steps.append(step)
            if len(steps) >= _MAX_STEPS or time.monotonic() > deadline:
                break
    except Exception:  # An iterator ends so. Any other error is the run's to report.
        pass
    return steps


def _places(steps: list[_Step]) -> list[int]:
    """Ever wider apart, and around the first two ends of an epoch."""
    ends = [place for place, step in enumerate(steps) if step.ends_epoch][:2]
    near_ends = {end + offset for end in ends for offset in (-1, 0, 1)}
    spread = {int(1.5**power) for power in range(20)} | {len(steps) - 2}
    return sorted(place for place in near_ends | spread if 0 <= place < len(steps) - 1)


def _difference(job: FitPlan, stretch: list[_Step]) -> tuple[int, str, str] | None:
    """The step, and what it should have had and had, after a resume behind `stretch[0]`."""
    resumed = _read(job, stretch[0].number, stretch[0].position)
    for step in stretch[1:]:
        try:
            found = next((again.examples for again in resumed), "(absent)")
        except Exception as error:
            found = f"{type(error).__name__}: {error}"
        if found != step.examples:
            return step.number, step.examples, found
    return None


def _in_a_fork(function: Callable[[], object], seconds: float) -> int | None:
    """Its exit code, or None if it took too long."""
    warnings.simplefilter("ignore")  # The runs that train have reported them.
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join(seconds)
    code = process.exitcode
    process.kill()
    process.join()
    return code
