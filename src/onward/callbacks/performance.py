"""Throughput and latency."""

import math
import operator
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from onward.callbacks.run import Run
from onward.callbacks.scorer import Scorer
from onward.distributed import World
from onward.distributed.mesh import data_world
from onward.errors import InputError

_PERCENTILES = (50, 90, 95, 99)
_BUCKET_RATIO = 1.01


@dataclass
class _Timings:
    """Latencies in buckets 1% wide, so memory doesn't grow with the length of the run."""

    examples: int = 0
    weight: Any = 0.0
    buckets: dict[int, tuple[int, float]] = field(default_factory=dict)
    """The number of latencies in each, and their sum in seconds."""

    def add(self, seconds: float, count: int = 1) -> None:
        bucket = math.floor(math.log(max(seconds / count, 1e-9), _BUCKET_RATIO))
        seen, total = self.buckets.get(bucket, (0, 0.0))
        self.buckets[bucket] = (seen + count, total + seconds)

    @property
    def seconds(self) -> float:
        return sum(total for _, total in self.buckets.values())

    def latencies_ms(self) -> dict[str, float]:
        count, below = sum(seen for seen, _ in self.buckets.values()), 0
        figures = {"latency_mean_ms": 1000 * self.seconds / count}
        for _, (seen, total) in sorted(self.buckets.items()):
            below += seen
            for percent in _PERCENTILES:
                if 100 * below >= percent * count:
                    figures.setdefault(f"latency_p{percent}_ms", 1000 * total / seen)
        return figures


class PerformanceCallback(Scorer):
    """Logs examples/s, total time, and mean and percentile latency, under `performance/<mode>/`.

    Args:
        mode: "train" times each step with its loading, since this start of the job, and logs at
            `summary_freq`. "inference" times each batch of a validation, and logs at its end.
        warmup: how many steps or batches to leave out first.
        unit: what the loss's "weight" counts, such as "tokens", to log that per second too.
    """

    def __init__(self, mode: str = "train", *, warmup: int = 5, unit: str | None = None) -> None:
        if mode not in ("train", "inference"):
            raise InputError(f'mode must be "train" or "inference", not {mode!r}.')
        self._mode, self._warmup, self._unit = mode, warmup, unit
        self._is_loading = False
        self._reset()

    def _reset(self) -> None:
        self._timings, self._seen = _Timings(), 0
        self._started: Any = None
        self._pauses: list[Any] = []
        """The starts and ends, since `_started`, of validations that callbacks asked for."""
        self._on_gpu: deque[list[Any]] = deque()

    @contextmanager
    def set_aside(self, run: Run, *, in_hook: bool) -> Iterator[None]:
        own = self._timings, self._seen, self._started, self._pauses, self._on_gpu
        paused = _now(run)
        self._reset()
        try:
            yield
        finally:
            self._timings, self._seen, self._started, self._pauses, self._on_gpu = own
            self._pauses += [paused, _now(run)]

    def on_fit_start(self, run: Run) -> None:
        self._is_loading = False
        self._reset()

    def note_loading(self, run: Run) -> None:
        self._is_loading = True
        self._start(run)

    def on_batch_start(self, run: Run) -> None:
        if not self._is_loading:
            self._start(run)
        self._is_loading = False

    def _start(self, run: Run) -> None:
        if self._mode == "train":
            self._started, self._pauses = _now(run), []

    def on_step_end(self, run: Run) -> None:
        if self._mode == "train":
            self._stop(run)
            if run.due(run.conf.summary_freq):
                run.log(self._figures(World(alone=True)))  # A step's counts cover all ranks.

    def on_validation_start(self, run: Run) -> None:
        if self._mode == "inference":
            self._reset()
            self._started = _now(run)

    def on_validation_step(self, run: Run, batch: Any, outputs: Any) -> None:
        if self._mode == "inference":
            self._stop(run)

    def on_validation_end(self, run: Run, metrics: dict[str, float]) -> None:
        if self._mode == "inference":
            metrics.update(self._figures(data_world()))

    def _stop(self, run: Run) -> None:
        moments = [self._started, *self._pauses, _now(run)]
        self._started, self._pauses = moments[-1], []
        self._seen += 1
        if self._seen <= self._warmup:
            return
        self._timings.examples += run.examples
        self._timings.weight = self._timings.weight + run.weight if self._unit else 0.0
        if isinstance(self._started, float):
            self._timings.add(sum(map(operator.sub, moments[1::2], moments[::2])))
        else:
            self._on_gpu.append(moments)
            self._read_events(wait=False)

    def _read_events(self, *, wait: bool) -> None:
        while self._on_gpu and (wait or self._on_gpu[0][-1].query()):
            events = self._on_gpu.popleft()
            events[-1].synchronize()
            spans = zip(events[::2], events[1::2], strict=True)
            self._timings.add(sum(started.elapsed_time(ended) for started, ended in spans) / 1000)

    def _figures(self, world: World) -> dict[str, float]:
        self._read_events(wait=True)
        self._timings.weight = float(self._timings.weight)
        ranks: list[_Timings] = world.gather(self._timings)
        if not (seconds := max(rank.seconds for rank in ranks)):
            return {}
        merged = _Timings()
        for seen, total in (bucket for rank in ranks for bucket in rank.buckets.values()):
            merged.add(total, seen)
        figures = {"examples_per_s": sum(rank.examples for rank in ranks) / seconds}
        if self._unit:
            figures[f"{self._unit}_per_s"] = sum(rank.weight for rank in ranks) / seconds
        figures |= {"total_time_s": seconds, **merged.latencies_ms()}
        return {f"performance/{self._mode}/{key}": value for key, value in figures.items()}


def _now(run: Run) -> Any:
    """The host's clock doesn't know when a GPU does its work, so there an event stands in."""
    if run.device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
