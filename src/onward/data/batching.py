"""A step's share of the data, and how it is cut into microbatches for the ranks."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, Protocol

import torch

from onward.data.ramp import Ramp
from onward.distributed import World
from onward.distributed.tree import terms_of
from onward.torchutil.rng import Purpose

Span = tuple[int, int]
"""An offset in a step, and a number of examples."""


@dataclass(slots=True)
class Microbatch:
    """What one forward pass sees: `size` examples from `offset` within the step.

    Size 0 marks a dummy, which only keeps this rank in step with the others.
    """

    batch: Any
    offset: int
    size: int


class Microbatches(Protocol):
    """This rank's microbatches for one step. They can be iterated more than once."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Microbatch]: ...


class LoadRequest(NamedTuple):
    """All that any process needs to make a microbatch."""

    offset: int
    size: int
    seed: int
    examples: Any
    """Their indices, or what a stream has given."""
    epoch: int
    place: int
    """The place of the first example in its epoch."""
    rank: int | None = None
    """Whose stream it is from, if each rank has its own."""


@dataclass(slots=True)
class StepData:
    """One step, before its examples are loaded."""

    examples: int
    batches: int
    epoch: int
    start: int
    """The place of its first example in the epoch."""
    ends_epoch: bool
    load: Callable[[], Microbatches]
    requests: Callable[[], Sequence[LoadRequest | None]]
    """What workers need to make the microbatches of `load`. A None stands for no microbatch."""
    position: Any = None
    """Where a stream or a batch sampler stands once this step is done."""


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
    rank_invariant: bool = False
    """Whether ranks take whole batches, however unevenly those divide."""
    schedule: Mapping[int, int] = field(default_factory=dict)
    """After that many steps, a step has that many batches."""
    saves_after: Callable[[int], bool] = lambda step: False
    """Whether a checkpoint is planned once the run has taken that many steps."""
    orders_as_given: bool = False
    """For a run that began in format 1, which took a DistributedSampler's share for a whole order.
    It goes on with the same examples."""
    origin: Any = None
    """Where a fork's data began, if that isn't where its step says. See `origin_of_fork`."""

    @property
    def step_size(self) -> int:
        """The examples in a step, before the schedule changes that."""
        return self.batch_size * self.batches

    @cached_property
    def batch_counts(self) -> Ramp:
        return Ramp(self.batches, self.schedule.items())

    @cached_property
    def step_sizes(self) -> Ramp:
        later = [(step, self.batch_size * batches) for step, batches in self.schedule.items()]
        return Ramp(self.step_size, later)

    def at(self, step: int) -> "Batching":
        """What holds for that step, as a batching without a schedule."""
        if not self.schedule:
            return self
        return replace(self, batches=self.batch_counts.size(step), schedule={})

    @property
    def purpose(self) -> Purpose:
        return Purpose.LOAD if self.training else Purpose.VALIDATION_LOAD

    @property
    def source(self) -> str:
        """What messages call the data."""
        return "the training data" if self.training else "the data to validate or predict"

    def place(self, step: int, start: int, offset: int) -> tuple[int, int]:
        """What a microbatch's seeds derive from. Outside training a step has one batch for each
        rank, so there it is the microbatch's place in the whole dataset."""
        return (step, offset) if self.training else (0, start + offset)

    def cut(self, examples: int) -> list[Span]:
        """The batches of a step of `examples`."""
        size = self.batch_size
        return [(start, min(size, examples - start)) for start in range(0, examples, size)]

    def spans(self, batches: Sequence[Span], rank: int) -> Sequence[Span]:
        """The microbatches of `rank` in a step of those `batches`."""
        ranks = self.world.size
        if self.rank_invariant and not self.lockstep:
            return [batches[number] for number in terms_of(rank, ranks, len(batches))]
        if self.rank_invariant or self.batches % ranks == 0:
            return batches[rank::ranks]
        spans = []
        for start, count in batches:
            each, spare = divmod(count, ranks)
            if mine := each + (rank < spare):
                spans.append((start + rank * each + min(rank, spare), mine))
        return spans

    def passes(self, batches: Sequence[Span]) -> list[tuple[int, int, bool]]:
        """This rank's spans, each with whether it is real. Rank 0 always has the most."""
        mine, most = self.spans(batches, self.world.rank), self.spans(batches, 0)
        dummies = [(*most[0], False)] * (len(most) - len(mine)) if self.lockstep else []
        return [(offset, size, True) for offset, size in mine] + dummies
