"""Validation and prediction: one pass over a dataset, in which every example counts once."""

import operator
from collections import ChainMap, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import torch

from onward import liveness
from onward.callbacks.dispatch import Hooks
from onward.data.batching import Batching, Microbatch
from onward.data.feed import Feed, open_feed, steps_on
from onward.data.spec import Data
from onward.distributed import idle, invariance
from onward.distributed.mesh import slices
from onward.distributed.meta import require_values
from onward.errors import InputError
from onward.fit.isolation import Isolation, NoIsolation, seed_batch
from onward.metrics.batch_means import BatchMeans, OrderedMeans
from onward.metrics.foreign import sync_over_data_ranks
from onward.state.inventory import Inventory, replicated_modules
from onward.state.progress import Progress
from onward.state.scoring import scoring
from onward.state.train_state import TrainState
from onward.step.loss import Loss, Measured, Output
from onward.step.tensor_parallel import TensorParallelLoss, whole
from onward.torchutil.tree import detach, to_device

# A GPU is never this many batches behind, so reading older ones doesn't wait.
_MOST_DEFERRED = 1024
_validations = count(1)

Load = Callable[[Callable[[], Any]], Any]
"""Calls a function that loads a batch. It may raise Cancelled instead, on every rank."""


@dataclass(frozen=True)
class _Round:
    """One batch for each rank, as far as they last. Toward the end, some ranks may have none.

    Those must not call the loss without need, since it may count its calls. But one that
    communicates, as a contrastive loss does, would wait for them for ever. So in a `short` round
    the ranks that have a batch tell the others whether they are needed.
    """

    microbatch: Microbatch | None
    short: bool
    batching: Batching
    feed: Feed

    @property
    def size(self) -> int:
        return 0 if self.microbatch is None else self.microbatch.size

    def run(self, function: Callable[[Any], Any]) -> Any:
        """`function(batch)`. Where `size` is 0, it may get a dummy, and its result is of no use."""
        if self.microbatch is not None:
            with nullcontext() if self.batching.lockstep else self.watched():
                return function(self.microbatch.batch)
        if size := idle.size_if_needed():
            function(to_device(self.feed.dummy(size), self.batching.device))
        return None

    def watched(self) -> AbstractContextManager[None]:
        return idle.working(self.size) if self.short else nullcontext()


class Evaluator:
    def __init__(
        self,
        losses: list[Loss],
        batching: Batching,
        state: TrainState,
        progress: Progress,
        hooks: Hooks,
    ) -> None:
        self._losses, self._batching, self._state = losses, batching, state
        self._progress, self._hooks = progress, hooks
        isolated = batching.rank_invariant
        self._isolation = Isolation(state, losses, batching) if isolated else NoIsolation()
        self.unlogged: Mapping[str, float] = {}
        """The figures of a validation that a callback ended by raising."""
        if slices() is not None:
            self._count_examples_once()

    def _count_examples_once(self) -> None:
        """In the torchmetrics metrics that the model, a loss or a callback holds."""
        functions = {it.name: getattr(it.function, "function", None) for it in self._losses}
        owners = [*Inventory(self._state, functions).owners.values()]
        for callback in self._hooks.named().values():
            owners += getattr(callback, "__dict__", {}).values()
        for owner in owners:
            sync_over_data_ranks(owner)

    @contextmanager
    def _rounds(self, data: Data, load: Load) -> Iterator[Iterator[_Round]]:
        """This rank's batches, each with its offset in the dataset and the generators seeded for
        it. Ranks take whole batches in turn, so the results don't depend on their number."""
        state, base = self._state, self._batching
        require_values(replicated_modules(state).values())
        size = data.batch_size or base.batch_size
        batching = replace(
            base, batch_size=size, batches=base.world.size, schedule={}, training=False
        )
        feed = open_feed(data, batching)
        steps = steps_on(batching.device, feed)

        def next_round() -> _Round | None:
            if (step_data := next(steps, None)) is None:
                return None
            if (microbatch := next(iter(step_data.load()), None)) is not None:
                microbatch.offset += step_data.start
                seed_batch(base, microbatch.offset)
            return _Round(microbatch, step_data.batches < batching.batches, batching, feed)

        def rounds() -> Iterator[_Round]:
            while (round_ := load(next_round)) is not None:
                liveness.beat()
                yield round_

        with ExitStack() as stack:
            stack.enter_context(closing(steps))
            stack.enter_context(scoring(state))
            yield self._isolation.each(rounds())

    def validate(self, sets: Mapping[str, Data], load: Load = operator.call) -> dict[str, float]:
        """Each set as if it were the only one."""
        metrics: dict[str, float] = {}
        for name, data in sets.items():
            with self._progress.validating_on(name):
                own = self._score(name, data, load)
                self.unlogged = ChainMap(own, metrics)  # which follows what callbacks add
                self._hooks.call("on_validation_end", own)
            metrics |= {_key_in_set(name, key): value for key, value in own.items()}
        self.unlogged = {}
        return metrics

    def _score(self, name: str, data: Data, load: Load) -> dict[str, float]:
        hooks, batching, number = self._hooks, self._batching, next(_validations)
        means = (OrderedMeans if batching.rank_invariant else BatchMeans)()
        deferred = deque[tuple[int, Measured]]()

        def read(*, leaving: int) -> None:
            while len(deferred) > leaving:
                offset, measured = deferred.popleft()
                measured.add_to(means.of_batch(offset))

        with self._rounds(data, load) as rounds:
            hooks.call("on_validation_start")
            with self._isolation.checking() as first:
                for round_ in rounds:
                    offset = round_.microbatch.offset if round_.microbatch is not None else 0
                    place = (self._state.step, number, offset) if round_.size else invariance.TRIAL
                    first.note(round_.microbatch)
                    with invariance.at_batch(place):
                        first.note_result(results := self._validate_one(round_))
                    deferred += ((offset, measured) for measured in results)
                    read(leaving=_MOST_DEFERRED)
        read(leaving=0)
        prefix = f"validation/{name}/" if name else "validation/"
        return {prefix + key: value for key, value in means.take(batching.world).items()}

    def _validate_one(self, round_: _Round) -> list[Measured]:
        results = round_.run(
            lambda batch: [loss.measure(batch, round_.size) for loss in self._losses]
        )
        if self._hooks.overridden["on_validation_step"]:
            self._show_to_callbacks(round_, results)
        return [result.measured for result in results or ()]

    def _show_to_callbacks(self, round_: _Round, results: list[Output]) -> None:
        if (microbatch := round_.microbatch) is None or not round_.size:
            if idle.size_if_needed():
                raise InputError(
                    "on_validation_step communicates with the other ranks, but this one has no "
                    "batch left to call it with. Communicate in on_validation_end instead."
                )
            return
        pairs = zip(self._losses, results, strict=True)
        named = {loss.name: _plain(loss, result.outputs) for loss, result in pairs}
        batch, outputs = microbatch.batch, named.get("", named)
        weight = results[0].measured.weight_for_arithmetic()
        with self._progress.showing_batch(round_.size, weight), round_.watched():
            self._hooks.call("on_validation_step", batch, outputs, place=microbatch.offset)

    def predict(self, data: Data, function: Loss | None) -> list[Any]:
        def outputs(loss: Loss, batch: Any) -> Any:
            result = loss.call(batch)
            if not isinstance(result, Mapping) or "outputs" not in result:
                raise InputError(
                    'predict() collects the "outputs" that loss_fn returns, and it returned none. '
                    "Add them, or say what to compute: predict(data, lambda model, batch: ...)."
                )
            return result["outputs"]

        def compute(batch: Any) -> Any:
            if function is not None:
                return function.call(batch)
            named = {loss.name: outputs(loss, batch) for loss in self._losses}
            return named.get("", named)

        mine = []
        with self._rounds(data, operator.call) as rounds:
            for round_ in rounds:
                result = round_.run(compute)
                if round_.microbatch is not None and round_.size:
                    on_host = to_device(_plain(self._losses[0], result), torch.device("cpu"))
                    mine.append((round_.microbatch.offset, on_host))
        everyone = [pair for pairs in self._batching.world.gather(mine) for pair in pairs]
        return [result for _, result in sorted(everyone, key=lambda pair: pair[0])]


def _plain(loss: Loss, outputs: Any) -> Any:
    outputs = detach(outputs)
    return whole(outputs) if isinstance(loss.function, TensorParallelLoss) else outputs


def _key_in_set(name: str, key: str) -> str:
    """A callback that knows nothing of sets adds the same key for each, so it gets the name."""
    *folders, last = key.split("/")
    return key if not name or name in folders else "/".join([*folders, name, last])


class Cancelled(Exception):
    """A validation was dropped, so that the run can save and leave."""
