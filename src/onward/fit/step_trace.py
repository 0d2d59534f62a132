"""Keeping the trace of each step, and comparing the steps that a resume redoes with it."""

import time
from collections import deque
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch

from onward.fit.divergence import Findings, likely_cause
from onward.runfolder.trace import NO_NORM, Row, TraceFile
from onward.state.progress import StepResult
from onward.torchutil.tree import digest

_MAX_LAG_SECONDS = 1.0
# The steps right after a checkpoint tell the most, so at first each is written at once. Later, up
# to this share of those since the checkpoint may wait.
_MAX_LAG_SHARE = 1 / 16


class NoTrace:
    """For a run without a folder, and for every rank but 0."""

    def add(self, result: StepResult) -> None: ...

    def flush(self, *, wait: bool = True) -> None: ...

    def note_save(self, conditions: Any) -> None: ...


class StepTrace(NoTrace):
    def __init__(
        self,
        file: TraceFile,
        findings: Findings,
        device: torch.device,
        step: int,
        conditions: Any,
        what_changed: str,
        excuse: Callable[[Row, Row], str],
    ) -> None:
        """The run stands at `step`. Rows of other `conditions` aren't compared, for the reason
        `what_changed`. `excuse` may say why a difference breaks no promise."""
        self._file, self._findings, self._excuse = file, findings, excuse
        self._conditions, self._written, self._confirmed = _number(conditions), step, 0
        self._pending: list[tuple[Any, Any, Any, int]] = []
        self._on_their_way: deque[_Rows] = deque()
        self._rows = _RowsOnGpu if device.type == "cuda" else _Rows
        self._since_save, self._most_pending, self._deadline = 0, 1.0, 0.0

        first = next(file.rows_after(step), None)
        if first is not None and first.conditions not in (0, self._conditions):
            findings.unchecked(what_changed)
        self._expected = deque(takewhile(self._is_comparable, file.rows_after(step)))
        file.end_at(step + len(self._expected))

    def _is_comparable(self, row: Row) -> bool:
        return row.conditions == self._conditions

    def add(self, result: StepResult) -> None:
        norm = NO_NORM if result.norm is None else result.norm
        self._pending.append((result.loss, norm, result.rate, self._conditions))
        if len(self._pending) >= self._most_pending or time.monotonic() >= self._deadline:
            self.flush(wait=False)

    def flush(self, *, wait: bool = True) -> None:
        """Without `wait`, what a GPU hasn't computed yet is left for a later call."""
        if self._pending:
            self._since_save += len(self._pending)
            self._on_their_way.append(self._rows(self._pending))
            self._pending = []
        self._most_pending = self._since_save * _MAX_LAG_SHARE
        self._deadline = time.monotonic() + _MAX_LAG_SECONDS
        while self._on_their_way and (wait or self._on_their_way[0].have_arrived()):
            rows, before = self._on_their_way.popleft().read(), self._written
            self._written += len(rows)
            if self._expected:
                self._compare(before, rows)
            self._file.write_after(before, rows)

    def note_save(self, conditions: Any) -> None:
        """From here on, the steps are those of a run that resumes from this step unchanged."""
        self.flush()
        self._conditions, self._since_save, self._most_pending = _number(conditions), 0, 1.0

    def _compare(self, before: int, rows: list[Any]) -> None:
        for step, row in enumerate(rows[: len(self._expected)], before + 1):
            then, now = self._expected.popleft(), Row._make([*map(float, row[:3]), row[3]])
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


class _Rows:
    def __init__(self, rows: list[tuple[Any, ...]]) -> None:
        self._rows = rows

    def have_arrived(self) -> bool:
        return True

    def read(self) -> list[Any]:
        return self._rows


class _RowsOnGpu(_Rows):
    """Their numbers cross to the host in one copy, which nothing waits for."""

    def __init__(self, rows: list[tuple[Any, ...]]) -> None:
        super().__init__(rows)
        tensors = [value.detach().reshape(()) for row in rows for value in row if _is_on_gpu(value)]
        packed = torch.stack(tensors) if tensors else torch.empty(0, device="cpu")
        self._values = packed.to("cpu", non_blocking=True)
        self._event = torch.cuda.current_stream().record_event()

    def have_arrived(self) -> bool:
        return bool(self._event.query())

    def read(self) -> list[Any]:
        self._event.synchronize()
        values = iter(self._values.tolist())
        return [[next(values) if _is_on_gpu(v) else v for v in row] for row in self._rows]


def _is_on_gpu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cuda
