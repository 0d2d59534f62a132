"""Handing the steps' figures to the log's windows and to the trace."""

from dataclasses import dataclass

from onward.fit.step_trace import Trace
from onward.fit.windows import Windows
from onward.step.stepper import Stepper


@dataclass(frozen=True)
class Figures:
    """Takes each step's figures from the stepper's backlog, once they have arrived."""

    stepper: Stepper
    windows: Windows
    trace: Trace

    def take_in(self, *, wait: bool = False) -> None:
        """Without `wait`, what a GPU hasn't computed yet is left for a later call."""
        for figures in self.stepper.backlog.take(wait=wait):
            self.windows.add(figures)
            self.trace.add(figures)

    def settle(self) -> None:
        """Call this before logging or saving, so that nothing comes of a non-finite step."""
        self.take_in(wait=True)
        self.stepper.raise_if_nonfinite()
