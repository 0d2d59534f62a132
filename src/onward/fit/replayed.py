"""What `Trainer.replay` returns."""

from dataclasses import dataclass, field
from typing import Any

from onward.errors import some
from onward.text.formatting import format_number, printable

_MOST_PARAMETERS, _MOST_INDICES = 10, 64


@dataclass(frozen=True)
class ReplayedBatch:
    """One forward and backward pass of a replayed step."""

    indices: list[int] | None
    """Its share of the step's `indices`."""
    loss: float
    """Its mean loss."""
    weight: float
    """How many things that mean is over."""
    data: Any = field(repr=False)
    """The batch as the loss function got it, on the CPU."""
    name: str = ""
    """That of the loss, where several take turns."""


@dataclass(frozen=True)
class Replay:
    """A past step, taken again by `Trainer.replay`. Print it for a summary."""

    step: int
    """The step, as the log numbers it."""
    loss: float
    """The weighted mean over the step; of several losses, their sum. NaN if no pass ran."""
    indices: list[int] | None
    """The examples' indices in the dataset, or their places in a stream's epoch. None where each
    rank has a stream of its own."""
    gradient_norms: dict[str, float]
    """By parameter, before clipping."""
    matches: bool | None
    """Whether the loss is the run's own, bit for bit. None if the run has no record of it."""
    batches: list[ReplayedBatch]
    """Each pass of the step, over all ranks."""
    updated: bool
    """Whether the step's update was applied."""
    differences: list[str]
    """What differs from the job that made the checkpoint, and may explain another loss."""

    def __str__(self) -> str:
        verdict = {
            True: "as in the run, bit for bit",
            False: "which is NOT what the run had",
            None: "which the run has no record of",
        }[self.matches]
        lines = [f"Step {self.step}: loss {format_number(self.loss)}, {verdict}."]
        lines += [f"  {difference}" for difference in self.differences]
        if self.matches is False and not self.differences:
            lines.append("  The code or the data has changed, or some state isn't saved.")
        if not self.updated:
            lines.append("It made no update.")
        if self.batches:
            lines += ["", f"{'loss':>12}{'weight':>10}  examples", *map(_row, self.batches)]
        elif self.indices is not None:
            lines.append(f"Its examples: {some(self.indices, _MOST_INDICES)}")
        # NaN first, and then the largest.
        ranked = sorted(self.gradient_norms.items(), key=lambda it: (it[1] == it[1], -it[1]))
        if ranked:
            lines += ["", f"{'gradient':>12}  parameter"]
            lines += [
                f"{format_number(norm):>12}  {name}" for name, norm in ranked[:_MOST_PARAMETERS]
            ]
        if len(ranked) > _MOST_PARAMETERS:
            lines.append(f"{'':12}  and {len(ranked) - _MOST_PARAMETERS} smaller ones")
        return "\n".join(map(printable, lines))


def _row(batch: ReplayedBatch) -> str:
    examples = "" if batch.indices is None else some(batch.indices, _MOST_INDICES)
    name = f"{batch.name}: " if batch.name else ""
    return f"{format_number(batch.loss):>12}{batch.weight:10g}  {name}{examples}"
