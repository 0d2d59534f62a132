"""Finding the first difference between the runs of a check."""

import re
from collections.abc import Iterator

from onward.audit import causes
from onward.audit.report import Difference
from onward.audit.trace import KINDS, STATE, Fingerprints, Trace
from onward.errors import some

_ABSENT = "(absent)"
_MEASURED = re.compile(
    r"time|clock|latency|duration|elapsed|throughput|speed|memory|second|minute|hour"
    r"|(?<![a-z])(secs?|s|ms|us|ns|eta|fps|mem|mfu)(?![a-z])",
    re.IGNORECASE,
)


class Comparison:
    """It begins with the two straight runs. While they agree, the restarted ones are added."""

    def __init__(self, straight: Trace, repeated: Trace) -> None:
        self._straight, self._repeated = straight, repeated
        self._notes = [*straight.notes, *repeated.notes]
        self.restart = straight.restart
        self._measured: list[str] = []
        self.difference: Difference | None = None
        for step, kind, name, values in _differences(straight, repeated, straight.first):
            # The name alone isn't enough: a diffusion's "timestep" must still resume exactly.
            if kind in ("logged value", "saved state") and _MEASURED.search(name):
                self._measured.append(name)
                continue
            cause = causes.of_repeat(step, kind, straight, repeated)
            self.difference = Difference("repeated", step, kind, name, *values, cause)
            break

    def add_restart(self, restarted: Trace) -> None:
        straight, restart = self._straight, self._straight.restart
        self._notes += [*restarted.notes, *filter(None, [restarted.divergence])]
        lost, for_good = self._lost(restarted)
        schedulers = [name for name in for_good if name.startswith("scheduler ")]
        for step, kind, name, values in _differences(straight, restarted, restart):
            replayed = step > restart or kind in (*STATE, "logged value")
            if replayed and name not in self._measured:
                cause = causes.of_restart(step, kind, for_good | lost, schedulers, straight)
                self.difference = Difference("restarted", step, kind, name, *values, cause)
                return
        if schedulers:
            name = schedulers[0].removeprefix("scheduler ")
            values, cause = lost[schedulers[0]], causes.left_out(name)
        elif restarted.idle_schedulers:
            name = restarted.idle_schedulers[0]
            values, cause = ("(not stepped yet)", "(not restored)"), causes.left_out(name)
        elif restarted.divergence is not None:
            cause = self._notes.pop()
            found = "DivergenceWarning", "(none)", "(given)"
            self.difference = Difference("restarted", restart + 1, "warning", *found, cause)
            return
        else:
            self._notes += [causes.harmless_so_far(for_good)] if for_good else []
            return
        self.difference = Difference("restarted", restart, "scheduler", name, *values, cause)

    def add_stream(self, alone: Trace) -> None:
        self._notes += alone.notes
        if alone.stream_difference is not None:
            step, expected, found = alone.stream_difference
            self.restart, cause = alone.restart, causes.of_stream({})
            self.difference = Difference(
                "restarted", step, "batch", "of the stream", expected, found, cause
            )

    def _lost(self, restarted: Trace) -> tuple[causes.Lost, causes.Lost]:
        """What the user's objects held in both straight runs, but not after the restart. And of
        that, what never came back, as a cache does."""
        straight, repeated = self._straight, self._repeated
        varying = {*_unequal(straight.held_at_restart, repeated.held_at_restart)}
        lost = {
            name: (straight.held_at_restart[name], restarted.held_at_restart.get(name, _ABSENT))
            for name in _unequal(straight.held_at_restart, restarted.held_at_restart)
            if name not in varying and name in straight.held_at_restart
        }
        still = {*_unequal(straight.held_at_end, restarted.held_at_end)}
        return lost, {name: values for name, values in lost.items() if name in still}

    def notes(self) -> tuple[str, ...]:
        names = dict.fromkeys(self._measured)
        measured = [f"Taken for measurements, and not compared: {some(names)}."] if names else []
        return (*dict.fromkeys(self._notes), *measured)


def _differences(a: Trace, b: Trace, first: int) -> Iterator[tuple[int, str, str, tuple[str, str]]]:
    """The step, kind, name and two values of each, with causes before their effects."""
    for step in range(first, max(a.last, b.last) + 1):
        for kind in KINDS:
            ours, theirs = a.get(step, kind), b.get(step, kind)
            for name in _unequal(ours, theirs):
                if not name.startswith("performance/"):
                    yield step, kind, name, (ours.get(name, _ABSENT), theirs.get(name, _ABSENT))


def _unequal(a: Fingerprints, b: Fingerprints) -> list[str]:
    return [name for name in a | b if a.get(name) != b.get(name)]
