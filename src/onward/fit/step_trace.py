"""Keeping the trace of each step, and comparing the steps that a resume redoes with it."""

import time
from collections import deque
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from onward.fit.divergence import Findings, likely_cause
from onward.runfolder.trace import NO_NORM, Row, TraceFile
from onward.step.backlog import StepFigures
from onward.torchutil.tree import digest

_MAX_LAG_SECONDS = 1.0
# The steps right after a checkpoint tell the most, so at first each is written at once. Later, up
# to this share of those since the checkpoint may wait.
_MAX_LAG_SHARE = 1 / 16


class Trace:
    """This one keeps nothing. It serves a run without a folder, and every rank but 0."""

    def add(self, figures: StepFigures) -> None: ...

    def flush(self) -> None: ...

    def note_save(self, conditions: Any) -> None: ...


class StepTrace(Trace):
    def __init__(
        self,
        file: TraceFile,
        findings: Findings,
        step: int,
        conditions: Any,
        what_changed: str,
        excuse: Callable[[Row, Row], str],
    ) -> None:
        """The run stands at `step`. Rows of other `conditions` aren't compared, for the reason
        `what_changed`. `excuse` may say why a difference breaks no promise."""
        self._file, self._findings, self._excuse = file, findings, excuse
        self._conditions, self._written, self._confirmed = _number(conditions), step, 0
        self._pending: list[tuple[float, float, float, int]] = []
        self._since_save, self._most_pending, self._deadline = 0, 1.0, 0.0

        first = next(file.rows_after(step), None)
        if first is not None and first.conditions not in (0, self._conditions):
            findings.unchecked(what_changed)
        self._expected = deque(takewhile(self._is_comparable, file.rows_after(step)))
        file.end_at(step + len(self._expected))

    def _is_comparable(self, row: Row) -> bool:
        return row.conditions == self._conditions

    def add(self, figures: StepFigures) -> None:
        norm = NO_NORM if figures.norm is None else figures.norm
        self._pending.append((figures.loss, norm, figures.rate, self._conditions))
        if len(self._pending) >= self._most_pending or time.monotonic() >= self._deadline:
            self.flush()

    def flush(self) -> None:
        rows, before, self._pending = self._pending, self._written, []
        self._written += len(rows)
        self._since_save += len(rows)
        self._most_pending = self._since_save * _MAX_LAG_SHARE
        self._deadline = time.monotonic() + _MAX_LAG_SECONDS
        if rows:
            if self._expected:
                self._compare(before, rows)
            self._file.write_after(before, rows)

    def note_save(self, conditions: Any) -> None:
        """From here on, the steps are those of a run that resumes from this step unchanged."""
        self.flush()
        self._conditions, self._since_save, self._most_pending = _number(conditions), 0, 1.0

    def _compare(self, before: int, rows: list[Any]) -> None:
        for step, row in enumerate(rows[: len(self._expected)], before + 1):
            then, now = self._expected.popleft(), Row._make(row)
            if repr(then[:3]) != repr(now[:3]):  # As text, one NaN equals another.
                self._expected.clear()
                self._file.end_at(step - 1)
                self._findings.confirmed(self._confirmed)
                if excuse := self._excuse(then, now):
                    return self._findings.unchecked(excuse)
                return self._findings.diverged(step, likely_cause(then, now))
            self._confirmed += 1
        self._findings.confirmed(self._confirmed)


def _number(conditions: Any) -> int:
    return int(digest(conditions)[:16], 16) or 1
