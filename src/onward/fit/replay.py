"""Redoing a past step: a fit without a run folder, from the checkpoint before it, and watched."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from onward.callbacks.base import Callback
from onward.callbacks.run import Run
from onward.checkpoint.reader import Checkpoint
from onward.checks import whole_number
from onward.data.streams.place import putting_back
from onward.distributed import World
from onward.distributed.mesh import data_world
from onward.errors import InputError, NonFiniteError
from onward.fit.facts import changes_of_setting, saved_setting, setting_of
from onward.fit.folder_start import digest_of_weights
from onward.fit.plan import Plan
from onward.fit.replay_start import find_start
from onward.fit.replayed import Replay, ReplayedBatch
from onward.fit.start import Fit, start_fit
from onward.runfolder.folder import RunFolder
from onward.runfolder.trace import read_row
from onward.state.undo import undoing_changes
from onward.status.run import STATUS
from onward.step import gradients
from onward.step.loss import LossFn
from onward.step.review import ReviewedUpdate
from onward.step.tally import Tally
from onward.storage.copies import local_run
from onward.torchutil import rng
from onward.torchutil.optimizers import by_name
from onward.torchutil.tree import copied_to_host


def redo_step(plan: Plan, step: int, run_loop: Callable[[Fit], None]) -> Replay:
    """Every rank calls this, and gets the same result."""
    if (location := plan.url or plan.run_dir) is None:
        raise InputError("replay() redoes a step of the run in run_dir, and this Trainer has none.")
    step = whole_number(step, "The step to replay")
    with local_run(location, replace(STATUS, files=(*STATUS.files, "trace.bin"))) as folder:
        return _redo_step(plan, folder, step, run_loop)


def _redo_step(plan: Plan, folder: RunFolder, step: int, run_loop: Callable[[Fit], None]) -> Replay:
    world, run_dir = World.on_host(), folder.path
    start = world.on_first(partial(find_start, folder, step, plan.state.step))
    checkpoint, watcher = None, _Watcher(step)
    if start.checkpoint is not None:
        # Of a stored run, each rank has a copy of its own.
        own = folder.store.folder / start.checkpoint.name
        checkpoint = Checkpoint(own if plan.url else start.checkpoint, plan.device)
        checkpoint.hold_open()
    watched = replace(
        plan,
        run_dir=None,
        url=None,
        fork_from=None,
        loggers=[],
        callbacks=[watcher, *plan.callbacks],
        loss_fns={name: watcher.watch(name, loss) for name, loss in plan.loss_fns.items()},
    )
    with ExitStack() as stack:
        stack.enter_context(rng.preserved(plan.device))
        stack.enter_context(undoing_changes(_holders_of_state(plan)))
        stack.enter_context(putting_back(plan.data))
        fit = start_fit(watched, math.inf, stack, checkpoint, quiet=True)
        first, differences = fit.run.step + 1, []
        if checkpoint is None:
            world.on_first(partial(start.require_weights, digest_of_weights(plan.state)))
        else:
            saved = saved_setting(checkpoint, now := setting_of(fit.run))
            differences = changes_of_setting(saved, now, fit.run.step) + fit.changes
        if step > first:
            fit.console.say(f"Redoing the steps {first} to {step}.")
        watcher.follow(fit, run_loop)
        row = world.on_first(partial(read_row, run_dir, step))
        return watcher.result(None if row is None else row.loss, differences)


def _holders_of_state(plan: Plan) -> Iterator[Any]:
    """A callback that saves nothing only watches, and keeps what it sees."""
    state, inventory = plan.state, plan.inventory()
    yield from (state, *inventory.owners.values(), *inventory.parameters.values())
    yield from by_name(state.scheduler).values()
    for callback in plan.callbacks:
        load = getattr(type(callback), "on_checkpoint_load", None)
        if load not in (None, Callback.on_checkpoint_load):
            yield callback


class _Done(BaseException):
    """Leaves the loop past any `except Exception`, and before the step's validation."""


class _Watcher(Callback):
    def __init__(self, step: int) -> None:
        self._step, self._begun, self._updated = step, False, False
        self._indices: Any = None
        self._data: dict[str, list[Any]] = {}
        self._tallies: dict[str, Tally] = {}
        self._norms: dict[str, float] = {}

    def watch(self, name: str, loss_fn: LossFn) -> LossFn:
        def watched(model: Any, batch: Any) -> Any:
            if self._begun and name not in self._tallies:
                self._data.setdefault(name, []).append(copied_to_host(batch))
            return loss_fn(model, batch)

        watched.__wrapped__ = loss_fn  # type: ignore[attr-defined]  # so its state is found
        return watched

    def follow(self, fit: Fit, run_loop: Callable[[Fit], None]) -> None:
        def review(update: ReviewedUpdate) -> bool:
            if self._begun:
                self._note(update, fit)
            return fit.review is None or fit.review(update)

        self._fit = fit
        try:
            run_loop(replace(fit, review=review))
        except _Done:
            return
        except NonFiniteError:
            if self._tallies:  # That is what there is to see.
                return
            raise
        raise InputError(
            f"This job ends at step {fit.run.step} ({fit.progress.reason}), before step "
            f"{self._step}. Replay with the config that the run had."
        )

    def on_batch_start(self, run: Run) -> None:
        if run.step + 1 == self._step:
            self._begun, position = True, self._fit.progress.position
            self._indices = self._fit.feed.places(run.step, position, run.examples)

    def on_step_end(self, run: Run) -> None:
        if self._begun:
            self._updated = run.updated
            raise _Done

    def _note(self, update: ReviewedUpdate, fit: Fit) -> None:
        update.tally.read()
        self._tallies[update.name], names = update.tally, fit.plan.inventory().names
        for parameter in update.parameters:
            if (gradient := parameter.grad) is not None:
                wide = gradient.to(torch.promote_types(gradient.dtype, torch.float64))
                self._norms[names[id(parameter)]] = gradients.norm([wide], fit.run.device).item()

    def result(self, recorded: float | None, differences: list[str]) -> Replay:
        tallies, indices = self._tallies, self._indices
        mine = [
            (turn, offset, size, name, measured, data)
            for turn, (name, tally) in enumerate(tallies.items())
            for (offset, size, measured), data in zip(
                tally.batches,
                self._data.get(name, ()),
                strict=False,  # A check may add passes.
            )
            if size
        ]
        everyone = sorted(
            (entry for entries in data_world().gather(mine) for entry in entries),
            key=lambda e: e[:2],
        )
        batches = [
            ReplayedBatch(
                None if indices is None else [*indices[offset : offset + size]],
                measured.loss,
                measured.weight,
                data,
                name,
            )
            for _, offset, size, name, measured, data in everyone
        ]
        total = sum((tally.total for tally in tallies.values()), 0.0)
        means = [tally.total / tally.weight for tally in tallies.values() if tally.weight]
        return Replay(
            step=self._step,
            loss=sum(means) if means else math.nan,
            indices=None if indices is None else [*indices],
            gradient_norms=self._norms,
            # As text, one NaN equals another.
            matches=None if recorded is None else repr(recorded) == repr(total),
            batches=batches,
            updated=self._updated,
            differences=differences,
        )
