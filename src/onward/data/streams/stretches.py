"""The stretches of a stream's epoch in which its steps have one size and one seed.

Both may change at a fork, and the size also by its schedule. A replay of the stream must read each
step as it was read then, so a fork's `origin` lists its parent's stretches, each with the index in
the epoch at which it ended.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from onward.data.batching import Batching
from onward.data.ramp import Ramp


def after_fork(parent: Mapping[str, Any], step: int, position: Mapping[str, Any]) -> Any:
    """The origin of a fork at `step`: the parent's stretches so far in this epoch, if any."""
    epoch, index, sizes = position["epoch"], position["index"], Ramp.of(parent)
    stretches = [part for part in parent.get("origin", ()) if part["epoch"] == epoch]
    first = step - index + (stretches[-1]["until"] if stretches else 0)
    ends = [change for change, _ in sizes.changes_after(first) if change < step] + [step]
    settings = {"epoch": epoch, "seed": parent["seed"], "batch_size": parent["batch_size"]}
    for end in ends if step > first else ():
        stretches.append(
            {**settings, "until": end - step + index, "step_size": sizes.size(end - 1)}
        )
    return stretches or None


class Stretches:
    """The batching of each step of one epoch, by the step's index in the epoch."""

    def __init__(self, now: Batching, epoch: int, first_step: int) -> None:
        self.epoch, self._ends, self._batchings = epoch, list[int](), list[Batching]()
        for part in now.origin or ():
            if part["epoch"] == epoch:
                size, batches = part["batch_size"], part["step_size"] // part["batch_size"]
                then = replace(now, batch_size=size, batches=batches, seed=part["seed"])
                self._batchings.append(then)
                self._ends.append(part["until"])
        own_first_step = first_step + max(self._ends, default=0)
        self._batchings.append(now.at(own_first_step))
        for step, _ in now.batch_counts.changes_after(own_first_step):
            self._ends.append(step - first_step)
            self._batchings.append(now.at(step))

    def at(self, index: int) -> Batching:
        return self._batchings[bisect_right(self._ends, index)]

    def up_to(self, index: int) -> Iterator[tuple[int, Batching]]:
        """How many of the epoch's first `index` steps each batching has made."""
        ends = self._ends[: bisect_right(self._ends, index)]
        for start, end, batching in zip([0, *ends], [*ends, index], self._batchings, strict=False):
            yield end - start, batching
