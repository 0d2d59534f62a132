"""The console: a live progress bar in a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

from onward.hooks import Run


def format_figures(figures: Mapping[str, float]) -> str:
    return "  ".join(f"{key} {value:.4g}" for key, value in figures.items())


class Display:
    """Speaks on rank 0 only."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._live: Any = None
        self._figures: dict[str, float] = {}
        self._start = (run.step, time.monotonic())
        self.examples = 0
        """How many the loop has trained on since `start`."""

    def say(self, text: str) -> None:
        if self._run.rank == 0:
            # A terminal that has gone away, or a closed pipe, is no reason to stop training.
            with suppress(OSError, ValueError):
                print(text, flush=True)

    def start(self) -> None:
        self._start = (self._run.step, time.monotonic())
        if self._run.rank == 0 and sys.stdout is not None and sys.stdout.isatty():
            from rich.live import Live

            # Rich's own thread draws from the run's counters, so a step pays nothing for it.
            self._live = Live(get_renderable=self._bar, refresh_per_second=4, transient=True)
            self._live.start()

    def close(self) -> None:
        if self._live is not None:
            with suppress(OSError):
                self._live.stop()

    def training(self, figures: Mapping[str, float]) -> None:
        self._figures = {key.removeprefix("train/"): value for key, value in figures.items()}
        if self._live is None:
            self.say(f"{self._position()}  {format_figures(self._figures)}  {self._pace()}")

    def validation(self, metrics: Mapping[str, float]) -> None:
        self.say(f"{self._position()}  {format_figures(metrics)}")

    def _position(self) -> str:
        run = self._run
        return f"step {run.step}" + ("" if run.max_steps is None else f"/{run.max_steps}")

    def _pace(self) -> str:
        run, (first_step, started) = self._run, self._start
        steps, seconds = run.step - first_step, time.monotonic() - started
        if not steps or not seconds:
            return ""
        rate = self.examples / seconds
        pace = f"{rate:,.0f} examples/s" if rate >= 100 else f"{rate:.3g} examples/s"
        if run.max_steps is None:
            return pace
        return (
            f"{pace}  {timedelta(seconds=round((run.max_steps - run.step) * seconds / steps))} left"
        )

    def _bar(self) -> Any:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        row = Table.grid(padding=(0, 2))
        bar = ProgressBar(total=self._run.max_steps, completed=self._run.step, width=24)
        row.add_row(Text(self._position(), style="bold"), bar, Text(self._pace()))
        return Group(row, Text(format_figures(self._figures), style="cyan"))
