"""A step's share of the data, and how it is cut into microbatches for the ranks."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import torch

from onward.distributed import World
from onward.torchutil.rng import Purpose


@dataclass(slots=True)
class Microbatch:
    """What one forward pass sees: `size` examples from `offset` within the step.

    Size 0 marks a dummy, which only keeps this rank in step with the others.
    """

    batch: Any
    offset: int
    size: int


class Microbatches(Protocol):
    """This rank's, for one step. They can be gone through more than once."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Microbatch]: ...


@dataclass(slots=True)
class StepData:
    """One step, before its examples are loaded."""

    examples: int
    epoch: int
    ends_epoch: bool
    load: Callable[[], Microbatches]
    position: Any = None
    """Where a stream stands once this step is done."""


Steps = Generator[StepData, None, None]


def raise_later(error: Exception) -> NoReturn:
    """Stands in for the `load` of a step that failed before its turn, which may never come."""
    raise error


@dataclass(frozen=True)
class Batching:
    """How steps are made: `batches` batches of `batch_size` examples, over the ranks of `world`."""

    batch_size: int
    batches: int
    world: World
    device: torch.device
    seed: int
    workers: int
    training: bool
    lockstep: bool
    """Whether all ranks must make the same number of passes."""
    orders_as_given: bool = False
    """For a run that began in format 1, which took a DistributedSampler's share for a whole order.
    It goes on with the same examples."""
    origin: Any = None
    """Where a fork's data began, if that isn't where its step says. See `origin_of_fork`."""

    @property
    def step_size(self) -> int:
        return self.batch_size * self.batches

    @property
    def purpose(self) -> Purpose:
        return Purpose.LOAD if self.training else Purpose.VALIDATION_LOAD

    @property
    def source(self) -> str:
        """For messages."""
        return "the training data" if self.training else "the data to validate or predict"

    def place(self, step: int, offset: int) -> tuple[int, int]:
        """What a microbatch's seeds derive from. Outside training a step has one batch for each
        rank, so there it is the microbatch's place in the whole dataset."""
        return (step, offset) if self.training else (0, step * self.step_size + offset)

    def spans(self, examples: int, rank: int) -> list[tuple[int, int]]:
        """The offset and size of each of `rank`'s microbatches in a step of `examples`."""
        ranks, size = self.world.size, self.batch_size
        batches = [(start, min(size, examples - start)) for start in range(0, examples, size)]
        if self.batches % ranks == 0:
            return batches[rank::ranks]
        spans = []
        for start, count in batches:
            each, spare = divmod(count, ranks)
            if mine := each + (rank < spare):
                spans.append((start + rank * each + min(rank, spare), mine))
        return spans

    def passes(self, examples: int) -> list[tuple[int, int, bool]]:
        """This rank's spans, each with whether it is real. Rank 0 always has the most."""
        mine, most = self.spans(examples, self.world.rank), self.spans(examples, 0)
        dummies = [(*most[0], False)] * (len(most) - len(mine)) if self.lockstep else []
        return [(offset, size, True) for offset, size in mine] + dummies
