"""The console: a live progress bar in a terminal, plain lines anywhere else."""

import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

from onward.callbacks.run import Run
from onward.data.kinds import unit_of
from onward.data.spec import Data
from onward.errors import shown
from onward.fit.interrupts import Interrupts
from onward.state.progress import Progress
from onward.text.formatting import format_duration, format_figures

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

_GAP = "  "
_STOPPING = "Stopping after this step. Ctrl-C again quits without saving."


def _losses_first(figures: Mapping[str, float]) -> dict[str, float]:
    return dict(sorted(figures.items(), key=lambda item: item[0].rpartition("/")[2] != "loss"))


def _pack(parts: list[str], width: int) -> list[str]:
    """Rows of whole parts: a number on another row than its name is hard to read."""
    rows: list[str] = []
    for part in parts:
        if rows and len(rows[-1] + _GAP + part) <= width:
            rows[-1] += _GAP + part
        else:
            rows.append(part)
    return rows


def _is_terminal(stream: object) -> bool:
    with suppress(AttributeError, OSError, ValueError):
        return bool(stream.isatty())  # type: ignore[attr-defined]
    return False


class _Reading(NamedTuple):
    step: int
    examples: int
    time: float


class Console:
    """Speaks on rank 0 only."""

    def __init__(self, run: Run, progress: Progress, interrupts: Interrupts, data: Data) -> None:
        self._unit, self._per_example = unit_of(data.dataset)
        self._run, self._progress, self._interrupts = run, progress, interrupts
        self._live: Live | None = None
        self._figures: dict[str, float] = {}
        self._readings = [self._read()]

    def say(self, text: str) -> None:
        if self._run.rank != 0:
            return
        text = shown(text)
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        # A terminal that has gone away, or a closed pipe, is no reason to stop training.
        with suppress(OSError, ValueError):
            try:
                print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
            except BrokenPipeError:
                # Or Python would try again as it exits, and turn the exit status into 120.
                with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                    os.dup2(nowhere.fileno(), sys.stdout.fileno())

    @contextmanager
    def showing_progress(self) -> Iterator[None]:
        try:
            self._start_bar()
            yield
        finally:
            live, self._live = self._live, None
            if live is not None:
                with suppress(OSError):
                    live.stop()

    def _start_bar(self) -> None:
        self._readings = [self._read()]
        if self._run.rank != 0 or self._run.is_last_step or not _is_terminal(sys.stdout):
            return
        import rich.console
        from rich.live import Live

        # What the user's code prints passes through this console, and must come out as it was.
        console = rich.console.Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        if console.is_interactive:
            # Rich's own thread draws from the run's counters, so a step pays nothing for it.
            self._live = Live(
                console=console,
                get_renderable=lambda: self._draw(console.width),
                transient=True,
                redirect_stderr=_is_terminal(sys.stderr),
            )
            with suppress(OSError):
                self._live.start()
                console.show_cursor()  # After a kill, nobody would be left to bring it back.

    def training(self, figures: Mapping[str, float]) -> None:
        self._figures = _losses_first({k.removeprefix("train/"): v for k, v in figures.items()})
        # The bar vanishes at the end, and may have no room for all of them.
        in_bar = self._beside_the_bar(self._live.console.width) if self._live is not None else []
        if not in_bar or self._run.is_last_step or {*format_figures(self._figures)} - {*in_bar}:
            self._say_figures(self._figures, [] if in_bar else self._pace())

    def validation(self, metrics: Mapping[str, float]) -> None:
        self._say_figures(_losses_first(metrics), [])

    def _say_figures(self, figures: Mapping[str, float], pace: list[str]) -> None:
        parts = [self._position(), *format_figures(figures), *pace]
        if self._live is None:
            self.say(_GAP.join(parts))
        else:
            self.say(f"\n{_GAP}".join(_pack(parts, self._live.console.width - len(_GAP))))

    def _position(self) -> str:
        run = self._run
        if run.max_steps is None:
            return f"step {run.step}{_GAP}epoch {run.epoch + 1}/{run.conf.max_epochs}"
        return f"step {run.step}/{run.max_steps}"

    def _read(self) -> _Reading:
        return _Reading(self._run.step, self._progress.examples_since_start, time.monotonic())

    def _pace(self, *, brief: bool = False) -> list[str]:
        """Throughput and time left. They stand still during a step, however long it takes."""
        run, readings, now = self._run, self._readings, self._read()
        if now.step > readings[-1].step and now.examples > readings[-1].examples:
            readings = self._readings = [*readings[:2], now]
        # The stretch up to the first reading is dropped once there is another: it is warm-up.
        first, last = readings[-2:][0], readings[-1]
        if (seconds := last.time - first.time) <= 0:
            return []
        rate = (last.examples - first.examples) * self._per_example / seconds
        unit = "ex/s" if brief and self._unit == "examples" else f"{self._unit}/s"
        pace = [f"{rate:,.0f} {unit}" if rate >= 100 else f"{rate:.3g} {unit}"]
        if run.max_steps is not None and not run.is_last_step:
            left = (run.max_steps - last.step) * seconds / (last.step - first.step)
            pace.append(f"{format_duration(left)} left")
        return pace

    def _bar_width(self, width: int) -> int:
        return 0 if self._run.max_steps is None or width < 60 else min(30, (width - 48) // 4)

    def _beside_the_bar(self, width: int) -> list[str]:
        """What there is room for, the most wanted first: loss, time left, throughput, rate."""
        figures, pace = format_figures(self._figures), self._pace(brief=True)
        rates = [figure for figure in figures[1:] if figure.startswith("lr ")]
        bar = self._bar_width(width)
        room, chosen = width - len(self._position()) - (bar and bar + len(_GAP)), set()
        for part in dict.fromkeys([*figures[:1], *pace[::-1], *rates, *figures[1:]]):
            if (room := room - len(_GAP + part)) >= 0:
                chosen.add(part)
        return [part for part in (*figures, *pace) if part in chosen]

    def _draw(self, width: int) -> "RenderableType":
        """One row only. Other ranks and logging handlers write past Rich, and redrawing several
        rows would erase what they wrote."""
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        cells: list[RenderableType] = [Text(self._position(), "bold")]
        if self._interrupts.signal:
            cells = [Text(_STOPPING, "yellow")]
        else:
            if bar := self._bar_width(width):
                cells.append(ProgressBar(self._run.max_steps, self._run.step, width=bar))
            cells += map(Text, self._beside_the_bar(width))
        row = Table.grid(padding=(0, len(_GAP)))
        for _ in cells:
            row.add_column(no_wrap=True, overflow="crop")
        row.add_row(*cells)
        return row


def _bypass_the_bar() -> None:
    """A forked data worker that printed through Rich would draw a stale bar of its own, or wait
    for ever on a lock that the drawing thread held at the fork."""
    sys.stdout = getattr(sys.stdout, "rich_proxied_file", sys.stdout)
    sys.stderr = getattr(sys.stderr, "rich_proxied_file", sys.stderr)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_bypass_the_bar)
