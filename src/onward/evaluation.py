"""Validation and prediction: one pass over a dataset, in which every example counts once."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import torch

from onward import rng
from onward.data.feed import open_feed, steps_on
from onward.data.spec import Data
from onward.data.work import Batching, Piece
from onward.errors import InputError
from onward.hooks import Hooks, Run
from onward.loss import Loss
from onward.modules import evaluating
from onward.scalars import Means
from onward.tree import detach, to_device


class Evaluator:
    def __init__(self, losses: list[Loss], batching: Batching, run: Run, hooks: Hooks) -> None:
        self._losses, self._batching, self._run, self._hooks = losses, batching, run, hooks

    @contextmanager
    def _batches(self, data: Data, cancelled: Callable[[], bool]) -> Iterator[Iterator[Piece]]:
        """This rank's batches, each with its offset in the dataset and the generators seeded for
        it. Ranks take whole batches in turn, so the results don't depend on their number."""
        state, base = self._run.state, self._batching
        size = data.batch_size or base.batch_size
        batching = replace(base, batch_size=size, batches=base.world.size, training=False)
        steps = steps_on(batching.device, open_feed(data, batching))

        def pieces() -> Iterator[Piece]:
            for index, work in enumerate(steps):
                if cancelled():
                    raise Cancelled
                for piece in work.load():
                    _, piece.offset = batching.place(index, piece.offset)
                    seed = rng.derive(base.seed, rng.Purpose.VALIDATION_FORWARD, piece.offset)
                    rng.seed_all(seed, base.device)
                    yield piece

        with ExitStack() as stack:
            stack.enter_context(closing(steps))
            if state.average is not None and state.average.validate:
                stack.enter_context(state.average.applied())
            stack.enter_context(evaluating(state.model))
            yield pieces()

    def validate(self, data: Data, cancelled: Callable[[], bool] = bool) -> dict[str, float]:
        """Raises Cancelled, on every rank, once `cancelled()` holds."""
        run, hooks, means = self._run, self._hooks, Means()
        of_step = run.examples, run.weight
        with self._batches(data, cancelled) as pieces:
            hooks.call("on_validation_start")
            for piece in pieces:
                measured = [loss.measure(piece.batch, piece.size, means) for loss in self._losses]
                if piece.size:
                    run.examples, run.weight = piece.size, measured[0].weight
                    pairs = zip(self._losses, measured, strict=True)
                    outputs = {loss.name: detach(output.outputs) for loss, output in pairs}
                    given = outputs.get("", outputs)
                    hooks.call("on_validation_step", piece.batch, given, place=piece.offset)
        run.examples, run.weight = of_step
        figures = means.take(self._batching.world)
        metrics = {f"validation/{key}": value for key, value in figures.items()}
        hooks.call("on_validation_end", metrics)
        return metrics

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
        with self._batches(data, bool) as pieces:
            for piece in pieces:
                if function is not None:
                    result = function.call(piece.batch)
                else:
                    named = {loss.name: outputs(loss, piece.batch) for loss in self._losses}
                    result = named.get("", named)
                if piece.size:
                    mine.append((piece.offset, to_device(detach(result), torch.device("cpu"))))
        everyone = [pair for pairs in self._batching.world.gather(mine) for pair in pairs]
        return [result for _, result in sorted(everyone, key=lambda pair: pair[0])]


class Cancelled(Exception):
    """A validation was dropped, so that the run can save and leave."""
