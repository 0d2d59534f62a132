"""Steps that are marked or listed, in a bounded space however many there are."""

from collections.abc import Iterable
from itertools import groupby

MAX_MARKS, MAX_LISTED = 2000, 200


def spread_out(steps: Iterable[int]) -> list[int]:
    """All of them, or if they are too many, one from each equal stretch that has any."""
    steps = sorted({*steps})
    if len(steps) <= MAX_MARKS:
        return steps
    span = steps[-1] - steps[0] + 1
    return [*{(step - steps[0]) * MAX_MARKS // span: step for step in steps}.values()]


def list_steps(steps: Iterable[int]) -> str:
    """Such as "7, 40–43, 98"."""
    steps, listed = sorted({*steps}), 0
    parts: list[str] = []
    for _, members in groupby(enumerate(steps), lambda pair: pair[1] - pair[0]):
        if len(parts) == MAX_LISTED:
            more = f"{len(steps) - listed:,} more, up to step {steps[-1]}"
            return f"{', '.join(parts)} and {more}"
        first, *rest = (step for _, step in members)
        parts.append(f"{first}–{rest[-1]}" if rest else str(first))
        listed += 1 + len(rest)
    return ", ".join(parts)
