"""Validation and prediction: one pass over a dataset, in which every example counts once."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import torch

from onward.callbacks.dispatch import Hooks
from onward.data.batching import Batching, Microbatch
from onward.data.feed import open_feed, steps_on
from onward.data.spec import Data
from onward.errors import InputError
from onward.metrics.scalars import Means
from onward.state.progress import Progress
from onward.state.scoring import scoring
from onward.state.train_state import TrainState
from onward.step.loss import Loss
from onward.torchutil import rng
from onward.torchutil.tree import detach, to_device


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
        self.unlogged: dict[str, float] = {}
        """The figures of a validation that a callback ended by raising."""

    @contextmanager
    def _batches(self, data: Data, cancelled: Callable[[], bool]) -> Iterator[Iterator[Microbatch]]:
        """This rank's batches, each with its offset in the dataset and the generators seeded for
        it. Ranks take whole batches in turn, so the results don't depend on their number."""
        state, base = self._state, self._batching
        size = data.batch_size or base.batch_size
        batching = replace(base, batch_size=size, batches=base.world.size, training=False)
        steps = steps_on(batching.device, open_feed(data, batching))

        def microbatches() -> Iterator[Microbatch]:
            for index, step_data in enumerate(steps):
                if cancelled():
                    raise Cancelled
                for microbatch in step_data.load():
                    _, microbatch.offset = batching.place(index, microbatch.offset)
                    seed = rng.derive(base.seed, rng.Purpose.VALIDATION_FORWARD, microbatch.offset)
                    rng.seed_all(seed, base.device)
                    yield microbatch

        with ExitStack() as stack:
            stack.enter_context(closing(steps))
            stack.enter_context(scoring(state))
            yield microbatches()

    def validate(self, data: Data, cancelled: Callable[[], bool] = bool) -> dict[str, float]:
        """Raises Cancelled, on every rank, once `cancelled()` holds."""
        hooks, means = self._hooks, Means()
        with self._batches(data, cancelled) as microbatches:
            hooks.call("on_validation_start")
            for microbatch in microbatches:
                self._validate_one(microbatch, means)
        figures = means.take(self._batching.world)
        metrics = {f"validation/{key}": value for key, value in figures.items()}
        self.unlogged = metrics
        hooks.call("on_validation_end", metrics)
        self.unlogged = {}
        return metrics

    def _validate_one(self, microbatch: Microbatch, means: Means) -> None:
        batch, size = microbatch.batch, microbatch.size
        measured = [loss.measure(batch, size, means) for loss in self._losses]
        if size:
            pairs = zip(self._losses, measured, strict=True)
            named = {loss.name: detach(output.outputs) for loss, output in pairs}
            outputs = named.get("", named)
            with self._progress.showing_batch(size, measured[0].weight):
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

        mine = []
        with self._batches(data, bool) as microbatches:
            for microbatch in microbatches:
                if function is not None:
                    result = function.call(microbatch.batch)
                else:
                    named = {loss.name: outputs(loss, microbatch.batch) for loss in self._losses}
                    result = named.get("", named)
                if microbatch.size:
                    mine.append((microbatch.offset, to_device(detach(result), torch.device("cpu"))))
        everyone = [pair for pairs in self._batching.world.gather(mine) for pair in pairs]
        return [result for _, result in sorted(everyone, key=lambda pair: pair[0])]


class Cancelled(Exception):
    """A validation was dropped, so that the run can save and leave."""
