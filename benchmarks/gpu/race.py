"""The race: who runs when, for how long, and what is printed.

This process loads no torch and only waits for the workers, so nothing that they do can hold it past
its deadline.
"""

import math
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from statistics import median

from benchmarks.gpu.processes import Failed, Worker

WORKS = ("mlp", "pinn", "gpt_1m", "gpt_10m", "gpt_124m", "resnet50")
CONTENDERS = ("loop", "onward", "deterministic", "lightning", "accelerate", "graph")
PEERS = ("lightning", "accelerate")
WORKER = (sys.executable, "-m", "benchmarks.gpu.worker")

# The timed steps of the first round, which doesn't count. It tells how many fill a turn.
TRIAL_STEPS = 10
MOST_STEPS = 2000


@dataclass(frozen=True)
class Limits:
    """In seconds."""

    total: float = 450
    """This leaves half a minute of the eight for ending the workers and removing their files."""
    start: float = 100
    """For a worker to load its libraries."""
    turn: float = 30
    """For one contender to build a work, train it and clean up."""
    timed: float = 0.7
    """How long the first contender's timed steps should take. All take that many."""


def gpu(options):
    only = options.only.split(",") if options.only else []
    if unknown := [name for name in only if name not in WORKS + CONTENDERS]:
        sys.exit(f"There is no {unknown[0]!r}. Choose from: {', '.join(WORKS + CONTENDERS)}.")
    works = [name for name in WORKS if name in only] or WORKS
    contenders = [name for name in CONTENDERS if name in only] or [*CONTENDERS]
    for name in [name for name in contenders if name in PEERS and not find_spec(name)]:
        print(f"{name} is left out: it isn't installed.", flush=True)
        contenders.remove(name)
    limits = Limits(timed=0.05) if options.device == "cpu" else Limits()
    if not race(works, contenders, options.device, options.rounds, limits):
        sys.exit(1)


def race(works, contenders, device, rounds, limits, command=WORKER):
    """Returns whether each contender has a figure for each work."""
    began = time.monotonic()
    with ExitStack() as stack:
        # A worker that is killed leaves its run folder in here.
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        workers = _start_workers(contenders, [*command, device], folder, stack)
        field = Field(workers, limits, deadline=began + limits.total)
        field.introduce()
        complete = len(field.workers) == len(contenders) > 0
        for index, work in enumerate(works if field.workers else ()):
            share = (field.deadline - time.monotonic()) / (len(works) - index)
            complete &= field.run(work, rounds, until=time.monotonic() + share)
    print(f"\nThat took {time.monotonic() - began:.0f} s.", flush=True)
    return complete


def _start_workers(contenders, command, folder, stack):
    """A process for each, since `deterministic` and the peers change settings for a whole process.
    But Onward shares the loop's: that ratio matters most, and processes differ a little."""
    started, workers = {}, {}
    for name in contenders:
        key = "loop" if name == "onward" else name
        if key not in started:
            environment = {"TMPDIR": folder}
            if name == "deterministic":  # It must be there before CUDA starts.
                environment["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
            started[key] = Worker([*command, name if name in PEERS else "onward"], environment)
            stack.callback(started[key].end)
        workers[name] = started[key]
    return workers


class Field:
    """The contenders that are in the race, by their workers."""

    def __init__(self, workers, limits, deadline):
        self.workers, self.limits, self.deadline = workers, limits, deadline

    def _after(self, seconds):
        return min(time.monotonic() + seconds, self.deadline)

    def introduce(self):
        until, cards, versions = self._after(self.limits.start), set(), {}
        for worker in dict.fromkeys(self.workers.values()):
            try:
                greeting = worker.ready(until)
            except Failed as failure:
                for name in [name for name, its in self.workers.items() if its is worker]:
                    print(f"{name} could not start: {failure}", flush=True)
                    del self.workers[name]
                continue
            cards.add(greeting["card"])
            versions |= greeting["versions"]
        if self.workers:
            listed = ", ".join(f"{name} {version}" for name, version in versions.items())
            print(f"On {', '.join(cards)}: {listed}.", flush=True)

    def run(self, work, rounds, until):
        """A trial, one round that counts, and more while they fit before `until`."""
        print(f"\n### {work}", flush=True)
        # The trial has the same order of examples for all, so their weights should move alike.
        trials = self._round(work, self.workers, TRIAL_STEPS, shuffle=False)
        if not trials:
            return False
        first = next(iter(trials.values()))
        steps = min(max(math.ceil(self.limits.timed / first["seconds"]), TRIAL_STEPS), MOST_STEPS)
        print(f"{first['parameters']:,} parameters, {steps} timed steps a turn", flush=True)

        results, running = [], [*trials]
        while running and len(results) < rounds:
            began = time.monotonic()
            results.append(self._round(work, running, steps, shuffle=True))
            running = [*results[-1]][::-1]  # in both directions, so that a drift meets all alike
            if 2 * time.monotonic() - began > until:
                break
        _report(trials, results)
        return len(running) == len(self.workers)

    def _round(self, work, names, steps, *, shuffle):
        results = {}
        for name in names:
            request = {"work": work, "contender": name, "steps": steps, "shuffle": shuffle}
            try:
                if time.monotonic() >= self.deadline:
                    raise Failed("no time was left")
                self.workers[name].ready(self._after(self.limits.start))
                results[name] = self.workers[name].ask(request, self._after(self.limits.turn))
            except Failed as failure:
                print(f"{name} failed: {failure}", flush=True)
        return results


def _report(trials, results):
    """The median step, and the median and range of each round's ratio to the first contender."""
    finishers = [name for name in trials if any(name in turns for turns in results)]
    for name in finishers:
        own, base = [turns for turns in results if name in turns], finishers[0]
        seconds = median(turns[name]["seconds"] for turns in own)
        ratios = [t[name]["seconds"] / t[base]["seconds"] for t in own if base in t]
        moved, expected = trials[name]["moved"], trials[base]["moved"]
        doubt = "" if math.isclose(moved, expected, rel_tol=0.05) else f", UNLIKE {base}'s"
        print(
            f"{name:14} {seconds * 1e6:10.1f} µs {median(ratios):7.3f}×  "
            f"({min(ratios):.2f} to {max(ratios):.2f}, {len(own)} rounds)  "
            f"weights moved by {moved:.4g}{doubt}",
            flush=True,
        )
