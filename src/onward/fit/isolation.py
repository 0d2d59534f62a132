"""With rank_invariant, keeping a validation's batches from leaving anything to the next."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TypeVar

from onward.data.batching import Batching, Microbatch
from onward.distributed import invariance
from onward.state.inventory import Inventory, replicated_buffers
from onward.state.train_state import TrainState
from onward.step.invariant.carry_over import CarryOver, FirstBatch, is_checked
from onward.step.loss import Loss, Measured
from onward.torchutil import rng

Round = TypeVar("Round")


def seed_batch(batching: Batching, offset: int) -> None:
    seed = rng.derive(batching.seed, rng.Purpose.VALIDATION_FORWARD, offset)
    rng.seed_all(seed, batching.device)


class NoIsolation:
    """For a run without rank_invariant."""

    def each(self, rounds: Iterator[Round]) -> Iterator[Round]:
        return rounds

    def checking(self) -> AbstractContextManager[FirstBatch]:
        return nullcontext(FirstBatch(wanted=False))


class Isolation(NoIsolation):
    def __init__(self, state: TrainState, losses: Sequence[Loss], batching: Batching) -> None:
        self._state, self._losses, self._batching, self._count = state, losses, batching, 0

    def each(self, rounds: Iterator[Round]) -> Iterator[Round]:
        """Some buffers change in eval mode too, such as those of a quantizer's observers."""
        buffers = replicated_buffers(self._state)
        before = buffers.copies()
        for round_ in rounds:
            yield round_
            buffers.put_back(before)

    def checking(self) -> AbstractContextManager[FirstBatch]:
        self._count += 1
        if not is_checked(self._count):
            return super().checking()
        inventory = partial(Inventory, self._state, {it.name: it.function for it in self._losses})
        world, device = self._batching.world, self._batching.device
        buffers = replicated_buffers(self._state)
        return CarryOver(inventory, {}, buffers, world, device).checking(self._try_again)

    def _try_again(self, microbatch: Microbatch) -> list[Measured]:
        seed_batch(self._batching, microbatch.offset)
        with invariance.at_batch(invariance.TRIAL):
            return [it.measure(microbatch.batch, microbatch.size).measured for it in self._losses]
