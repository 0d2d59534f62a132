"""The ranks' vote on whether to leave before the run is over, and the ways out."""

import signal
from collections.abc import Callable
from typing import NamedTuple, NoReturn, TypeVar

from onward.distributed.interruptible import abandon_gathers
from onward.fit.data_wait import DataHung
from onward.fit.evaluation import Cancelled
from onward.fit.start import Fit

Loaded = TypeVar("Loaded")


class Vote(NamedTuple):
    """What only some ranks may have noticed."""

    signal: int
    out_of_time: bool
    save_due: bool
    save_failed: bool


def agree(fit: Fit) -> Vote:
    interrupts, failed = fit.interrupts, fit.checkpointer.has_failed
    mine = Vote(interrupts.signal, interrupts.out_of_time, interrupts.save_due, failed)
    signal_number, *flags = fit.world.maxima(mine)
    return Vote(signal_number, *map(bool, flags))


class ValidationExit:
    """Raises Cancelled, on every rank, when a validation must be dropped."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        # One that is being redone ignores the clock, or a short job would never advance.
        self._heeds_clock = fit.progress.examples_since_start > 0

    def check(self) -> None:
        self._cancel_if(self._must_leave())

    def load(self, load: Callable[[], Loaded | None]) -> Loaded | None:
        """`load` gives None after the last batch, and by then it is better to finish."""
        loaded, hung = None, False
        try:
            loaded = self._fit.data_wait(load)
        except DataHung:
            hung = True
        self._cancel_if(hung or (loaded is not None and self._must_leave()))
        return loaded

    def _must_leave(self) -> bool:
        interrupts = self._fit.interrupts
        return bool(interrupts.signal) or (self._heeds_clock and interrupts.out_of_time)

    def _cancel_if(self, must_leave: bool) -> None:
        if self._fit.world.any(must_leave):
            raise Cancelled


def leave_between_steps(fit: Fit) -> NoReturn:
    """The next step's data hasn't come, and the last step has had all its tasks."""
    fit.console.say("The next step's data doesn't arrive, so Onward stops waiting for it.")
    if fit.run.step not in (0, fit.checkpointer.saved_step):
        fit.fixed_keys.check()
        fit.run_state.check_late_parts()
        fit.figures.settle()
        fit.trace.flush()
        with fit.log.line_reopened(fit.run.step):
            fit.checkpointer.save()
    exit_interrupted(fit, agree(fit))


def exit_interrupted(fit: Fit, vote: Vote) -> NoReturn:
    abandon_gathers()
    fit.checkpointer.finish()
    cause = signal.Signals(vote.signal).name if vote.signal else "the time limit"
    saved = " Saved: the same command resumes it." if fit.run.run_dir else ""
    fit.console.say(f"Interrupted by {cause} at step {fit.run.step}.{saved}")
    leaving = SystemExit(128 + (vote.signal or signal.SIGTERM))
    leaving.add_note(cause)
    raise leaving
