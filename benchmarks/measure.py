"""Timing and memory readings that the benchmarks share."""

import contextlib
import io
import multiprocessing
import time
from pathlib import Path
from statistics import median

import torch


def now(device):
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def quietly():
    return contextlib.redirect_stdout(io.StringIO())


def alternate(contenders, rounds):
    """Each contender's result in each round. They take turns, in both directions, so that a drift
    in the machine's speed meets them all alike. A first round warms up and doesn't count."""
    results = {name: [] for name in contenders}
    for turn in range(rounds + 1):
        for name in list(contenders)[:: 1 if turn % 2 else -1]:
            with quietly():
                results[name].append(contenders[name]())
    return {name: values[1:] for name, values in results.items()}


def ratios(seconds, name):
    """Each round's ratio of this contender to the first."""
    base = next(iter(seconds.values()))
    return [value / reference for value, reference in zip(seconds[name], base, strict=True)]


def report(seconds, unit="µs"):
    """Medians, and the median and range of the ratios."""
    for name, values in seconds.items():
        each = ratios(seconds, name)
        shown = median(values) * {"µs": 1e6, "ms": 1e3}[unit]
        spread = f"({min(each):.2f} to {max(each):.2f})"
        print(f"{name:34} {shown:9.1f} {unit} {median(each):7.3f}×  {spread}", flush=True)


def print_table(titles, rows):
    """As Markdown. Each row is printed as it comes."""
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|", flush=True)
    for cells in rows:
        print(f"| {' | '.join(cells)} |", flush=True)


class Stopwatch:
    """Times the steps between two calls of the loss function. So it treats every framework alike,
    and leaves out their start-up."""

    def __init__(self, loss_fn, steps, device, warmup=10):
        self.loss_fn, self.steps, self.device, self.warmup = loss_fn, steps, device, warmup
        self.calls, self.marks = 0, []

    def __call__(self, model, batch):
        self.tick()
        return self.loss_fn(model, batch)

    def tick(self):
        """For a step that doesn't call the loss function, as a replayed one doesn't."""
        self.calls += 1
        if self.calls in (self.warmup, self.steps):
            self.marks.append(now(self.device))

    @property
    def seconds_per_step(self):
        start, end = self.marks
        return (end - start) / (self.steps - self.warmup)


def megabytes(field="VmRSS"):
    """Linux's account of this process: VmRSS is its memory now, VmHWM the peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def in_fresh_process(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)
