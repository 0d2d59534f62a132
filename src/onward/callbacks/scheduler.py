"""Learning-rate schedules that are made once the length of the run is known."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from onward.callbacks.base import Callback
from onward.callbacks.counted import Counted, steppable
from onward.callbacks.run import Run
from onward.errors import InputError, suggest, warn, warn_of_change
from onward.state.schedule import Schedule, load_states, needs_metric, states_of
from onward.torchutil.optimizers import by_name, turns_of


class LRSchedulerCallback(Callback):
    """Makes a scheduler at the start of the fit, steps it, and saves its state.

    If the scheduler's `step` requires the epoch or the step, it gets the number completed.
    The rate is logged as `train/lr`.

    Args:
        make: `make(optimizer)` or `make(optimizer, run)` returns the scheduler.
        interval: step it after each "epoch", or after each "step" whose update was applied.
        metric: instead, step it with each logged value of this key, as a plateau scheduler needs.
        optimizer: which one: its key in a dict of them, or its place in a list. By default, each
            optimizer in a list gets a scheduler of its own.
    """

    def __init__(
        self,
        make: Callable[..., Any],
        interval: str = "step",
        *,
        metric: str | None = None,
        optimizer: str | int = "",
    ) -> None:
        if interval not in ("step", "epoch"):
            raise InputError(f'interval must be "step" or "epoch", not {interval!r}.')
        if not callable(make):
            raise InputError("Pass a function that makes the scheduler: lambda optimizer: ...")
        self._make, self._optimizer = make, str(optimizer)
        self._interval, self._metric = None if metric else interval, metric
        self._schedules: list[Schedule] = []
        self._keys_seen: set[str] = set()

    @property
    def scheduler(self) -> Any:
        """The scheduler that `make` returned, or the first of several. None before the fit."""
        stepped = self._schedules[0].scheduler if self._schedules else None
        return stepped.scheduler if isinstance(stepped, Counted) else stepped

    def _make_scheduler(self, optimizer: Optimizer, run: Run) -> Any:
        parameters = inspect.signature(self._make).parameters.values()
        required = [
            p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD
        ]
        return self._make(optimizer, run) if len(required) > 1 else self._make(optimizer)

    def on_fit_start(self, run: Run) -> None:
        chosen, every = self._optimizer, by_name(run.state.optimizer)
        optimizers = turns_of(run.state.optimizer).get(chosen, {chosen: every.get(chosen)})
        if optimizers.keys() - every.keys():
            raise InputError(f"Say which optimizer to schedule. {suggest(chosen, every)}")
        self._schedules = [self._schedule_for(item, run) for item in optimizers.values()]

    def _schedule_for(self, optimizer: Any, run: Run) -> Schedule:
        for earlier in self._schedules:  # of a fit before this one
            if earlier.optimizer is optimizer:
                return Schedule(optimizer, earlier.scheduler, run.max_steps, fresh=False)
        scheduler = steppable(self._make_scheduler(optimizer, run), self._interval, self._metric)
        if needs_metric(scheduler) and self._metric is None:
            raise InputError(
                'A plateau scheduler needs a metric, such as metric="validation/loss".'
            )
        return Schedule(optimizer, scheduler, run.max_steps, fresh=True)

    def join_fork(self, run: Run, updates: int, saved: Mapping[str, Any] | None) -> list[Optimizer]:
        """Onward calls this when a fork starts, since a schedule counts from the start of the first
        run, which was `updates` ago. `saved` is this callback's state in the parent. Returns the
        optimizers that it schedules."""
        done = {"step": updates, "epoch": run.epoch + run.ends_epoch}.get(self._interval or "", 0)
        for schedule in self._schedules:
            if saved is not None and self._interval_in(saved) == self._interval:
                schedule.follow_its_function()
            else:
                schedule.catch_up(done)
        return [schedule.optimizer for schedule in self._schedules]

    def _interval_in(self, saved: Mapping[str, Any]) -> Any:
        return saved.get("interval", self._interval)  # Format 1 didn't note it.

    def _step(self, *metric: float) -> None:
        for schedule in self._schedules:
            schedule.step(*metric)

    def on_step_end(self, run: Run) -> None:
        if self._interval == "step" and run.updated:
            self._step()

    def on_epoch_end(self, run: Run) -> None:
        if self._interval == "epoch":
            self._step()

    def on_log(self, run: Run, values: Mapping[str, float]) -> None:
        self._keys_seen.update(values)
        if self._metric is not None and self._metric in values:
            self._step(values[self._metric])

    def on_checkpoint_save(self, run: Run, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(states_of(self._schedules), keys=sorted(self._keys_seen))
        checkpoint["interval"] = self._interval

    def on_checkpoint_load(self, run: Run, checkpoint: dict[str, Any]) -> None:
        load_states(self._schedules, checkpoint)
        self._keys_seen = set(checkpoint["keys"])
        if (before := self._interval_in(checkpoint)) != self._interval:
            warn_of_change(
                f"The scheduler was stepped with each {before or 'logged value'}, and now is with "
                f"each {self._interval or 'logged value'}."
            )

    def on_fit_end(self, run: Run) -> None:
        if self._metric is not None and self._metric not in self._keys_seen:
            hint = suggest(self._metric, self._keys_seen)
            warn(f"The scheduler never stepped: {self._metric!r} was never logged. {hint}")


class CosineSchedule(LRSchedulerCallback):
    """A linear warm-up, then half a cosine from the optimizer's rate down to `min_lr`.

    Args:
        min_lr: the rate at the end of a cycle; by default a tenth of the optimizer's.
        warmup_steps: the rate rises to the optimizer's over this many updates.
        period: the updates in a cycle, after which the rate restarts from the top. By default
            there is one cycle, which ends with the run.
        period_mult: each cycle is this many times as long as the one before.
        optimizer: which optimizer to schedule, as for `LRSchedulerCallback`.
    """

    def __init__(
        self,
        min_lr: float | None = None,
        *,
        warmup_steps: int = 0,
        period: int | None = None,
        period_mult: int = 1,
        optimizer: str | int = "",
    ) -> None:
        if (
            (min_lr or 0) < 0
            or warmup_steps < 0
            or period_mult < 1
            or (period is not None and period < 1)
        ):
            raise InputError(
                "min_lr and warmup_steps must be at least 0, and period and period_mult at least 1."
            )

        def make(chosen: Optimizer, run: Run) -> LRScheduler:
            if period is not None:
                return _Cosine(chosen, min_lr, warmup_steps, period, period_mult)
            if run.max_steps is None:
                raise InputError("A stream's epochs have no known length: give a period.")
            return _Cosine(chosen, min_lr, warmup_steps, max(run.max_steps - warmup_steps, 1), None)

        super().__init__(make, optimizer=optimizer)


class _Cosine(LRScheduler):
    """Without a `period_mult` it doesn't restart, and stays at the bottom."""

    def __init__(
        self,
        optimizer: Optimizer,
        min_lr: float | None,
        warmup_steps: int,
        period: int,
        period_mult: int | None,
    ) -> None:
        self.min_lr, self.warmup_steps = min_lr, warmup_steps
        self.period, self.period_mult = period, period_mult
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        return [self._rate(top) for top in self.base_lrs]

    def _rate(self, top: Any) -> Any:
        elapsed, period = self.last_epoch - self.warmup_steps, self.period
        if elapsed < 0:
            return top * (self.last_epoch + 1) / self.warmup_steps
        if self.period_mult == 1:
            elapsed %= period
        while self.period_mult is not None and elapsed >= period:
            elapsed, period = elapsed - period, period * self.period_mult
        bottom = top / 10 if self.min_lr is None else self.min_lr
        return bottom + (top - bottom) * (1 + math.cos(math.pi * min(elapsed / period, 1))) / 2
