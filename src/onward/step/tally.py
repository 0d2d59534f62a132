"""What the parts of a step hand to each other, beside the gradient."""

from enum import Enum, auto

from onward.data.batching import Microbatch
from onward.metrics.scalars import Means, Scalar
from onward.step.loss import Output


class Verdict(Enum):
    APPLY = auto()
    EMPTY = auto()  # The step has no weight at all.
    OVERFLOW = auto()
    NONFINITE = auto()


class Tally:
    """The sums over one evaluation of a loss. After the reduction, they cover all ranks."""

    total: Scalar = 0.0
    """The weighted losses."""
    weight: Scalar = 0
    images = videos = 0
    divisor: Scalar = 1.0
    """What the gradient has been divided by so far."""
    norm: Scalar | None = None
    """The gradient's norm before clipping, if it was computed."""
    verdict = Verdict.APPLY
    """The same on every rank."""

    def __init__(self) -> None:
        self.means = Means()
        """This rank's figures for the log."""
        self.losses: list[tuple[int, int, Scalar]] = []
        """The offset, the size and the weighted loss of each of this rank's microbatches."""

    def add(self, microbatch: Microbatch, output: Output) -> None:
        self.losses.append((microbatch.offset, microbatch.size, output.total))
        self.total += output.total
        self.weight += output.weight
        self.images += output.images
        self.videos += output.videos
