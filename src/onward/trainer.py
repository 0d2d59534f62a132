"""The Trainer and its loop. A step goes on in step.py and objective.py."""

import os
import signal
import time
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from onward import rng, runtime
from onward.conf import StopCriterionConf, TrainingConf, as_stop_conf, as_training_conf
from onward.data.feed import steps_on
from onward.data.spec import Data, as_data
from onward.data.work import Batching
from onward.distributed import World, is_sharded
from onward.errors import InputError, warn
from onward.evaluation import Cancelled, Evaluator
from onward.fit import Fit
from onward.hooks import Callback, Hooks, Run, check_callbacks
from onward.interrupts import Interrupts
from onward.loggers.base import Logger, check_loggers
from onward.loss import Loss, LossFn, match_losses
from onward.modules import without_replica_wrapper
from onward.state import TrainState
from onward.state_io import by_name, replicated_modules
from onward.step import refuse_what_cannot_work

_HEARTBEAT_SECONDS = 2.0


@dataclass(frozen=True)
class Result:
    """How a run ended."""

    step: int
    metrics: dict[str, float]
    """The latest value of each logged key."""
    best: float | None
    """The best value of `best_metric`, or else of the stop criterion's metric."""
    reason: str
    """One of "max_steps", "max_epochs", "stop_criterion" and "callback"."""
    best_step: int | None = None


class Trainer:
    """Trains `state` on `data`. With a `run_dir`, running it again resumes it.

    Args:
        state: the model, its optimizer and whatever else is saved.
        loss_fn: `loss_fn(model, batch)`, or a dict of them with the optimizers' keys.
        data: a dataset, or `Data` for more control. So is `validation`.
        run_dir: the run folder. Without one, nothing is written.
        stop: when to stop early.
        init_from: a run, a checkpoint or a weights file that a new run takes its weights from.
        config: further sections for the run folder's `config.yaml`.
    """

    def __init__(
        self,
        state: TrainState,
        loss_fn: LossFn | Mapping[str, LossFn],
        data: Any,
        conf: TrainingConf,
        *,
        run_dir: str | os.PathLike[str] | None = None,
        validation: Any = None,
        callbacks: Iterable[Callback] = (),
        stop: StopCriterionConf | None = None,
        loggers: Iterable[Logger] = (),
        init_from: str | os.PathLike[str] | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(state, TrainState):
            raise InputError("The Trainer's first argument is a TrainState(model, optimizer).")
        self.state, self.conf = state, as_training_conf(conf)
        self.run_dir = None if run_dir is None else Path(run_dir).expanduser().absolute()
        self._job_start = runtime.take_job_start(conf)
        self._loss_fns = match_losses(loss_fn, by_name(state.optimizer))
        self._data = as_data(data)
        if self._data.batch_size not in (None, self.conf.batch_size):
            raise InputError("Set the training batch_size in TrainingConf, not in Data.")
        self._validation = None if validation is None else as_data(validation)
        self._callbacks, self._loggers = check_callbacks(callbacks), check_loggers(loggers)
        self._stop, self._init_from, self._config = as_stop_conf(stop), init_from, config or {}
        optimizers = by_name(state.optimizer).values()
        self.device = runtime.place(replicated_modules(state), optimizers, self.conf)
        refuse_what_cannot_work(state, self.conf, World())

    def fit(self) -> Result:
        """Train to the end. On a signal or at the time limit, save and raise SystemExit."""
        run, hooks, batching, losses = self._parts()
        if batching.batches % run.world_size and batching.batch_size < run.world_size:
            warn(
                f"A batch of {batching.batch_size} is split over {run.world_size} ranks, so some "
                "stay idle. Make grad_agg_freq a multiple of the number of ranks."
            )
        job_start, self._job_start = self._job_start or time.monotonic(), None
        fit = Fit(run, hooks, self._data, batching, self._stop, self._loggers)
        config = {
            **self._config,
            "training": asdict(self.conf),
            "stop_criterion": asdict(self._stop),
        }
        with (
            Interrupts(self.conf, job_start, several_ranks=run.world_size > 1) as interrupts,
            fit.running(losses, self._init_from, config),
        ):
            fit.display.is_leaving = lambda: bool(interrupts.signal)
            evaluator = Evaluator(losses, batching, run, hooks)
            reason = _Loop(fit, evaluator, self._validation, interrupts).train()
        best = fit.journal.best
        return Result(run.step, dict(fit.journal.latest), best.value, reason, best.step)

    def validate(self, data: Any = None) -> dict[str, float]:
        """Score the model as it is now, on `data` or the validation set. Nothing is written."""
        if data is None and self._validation is None:
            raise InputError("There is nothing to validate on: pass data, or validation=...")
        run, hooks, batching, losses = self._parts()
        data = as_data(self._validation if data is None else data)
        with rng.preserved(self.device):
            metrics = Evaluator(losses, batching, run, hooks).validate(data)
        return metrics | run._take_logged(batching.world)

    def predict(self, data: Any, fn: LossFn | None = None) -> list[Any]:
        """`fn(model, batch)`, by default the loss function's "outputs", for each batch of `data`.

        Every rank gets all of them, on the CPU and in the dataset's order.
        """
        run, hooks, batching, losses = self._parts()
        model = without_replica_wrapper(self.state.model)
        function = None if fn is None else Loss("", fn, model, self.conf, self.device)
        with rng.preserved(self.device):
            return Evaluator(losses, batching, run, hooks).predict(as_data(data), function)

    def _parts(self) -> tuple[Run, Hooks, Batching, list[Loss]]:
        conf, device, world = as_training_conf(self.conf), self.device, World.on_host()
        model = without_replica_wrapper(self.state.model)
        run = Run(self.state, conf, device, world, self.run_dir)
        batching = Batching(
            batch_size=conf.batch_size,
            batches=conf.grad_agg_freq,
            world=world,
            device=device,
            seed=conf.seed,
            workers=conf.num_workers,
            training=True,
            lockstep=any(map(is_sharded, model.parameters())),
        )
        losses = [Loss(name, fn, model, conf, device) for name, fn in self._loss_fns.items()]
        return run, Hooks(self._callbacks, run), batching, losses


class _Loop:
    def __init__(
        self, fit: Fit, evaluator: Evaluator, validation: Data | None, interrupts: Interrupts
    ) -> None:
        self.fit, self.run, self.journal = fit, fit.run, fit.journal
        self.evaluator, self.validation, self.interrupts = evaluator, validation, interrupts
        conf, stop = fit.run.conf, fit.journal.criterion.conf
        self.cadences = [conf.summary_freq, conf.print_stats_freq]
        self.cadences += [conf.rec_validation_freq] if validation is not None else []
        self.cadences += [conf.save_network_freq] if fit.keeper is not None else []
        self.cadences += [stop.freq] if stop.metric is not None else []
        self.next_due = 0
        # What the ranks last agreed on.
        self.signal, self.out_of_time, self.save_due = 0, False, False

    def train(self) -> str:
        fit, run = self.fit, self.run
        self.confer()
        if fit.progress.unfinished:
            self.close_step()
        elif fit.reason is None:
            self.journal.write_line(run.step)
        if fit.reason is None:
            self.take_steps()
        fit.wait_for_save()
        with self.journal.last_line(run.step):
            fit.hooks.seed("on_fit_end")  # The script goes on with the same generators too.
            fit.hooks.call("on_fit_end")
            self.confer()
        assert fit.reason is not None
        fit.report(fit.outcome, fit.reason)
        if self.signal:
            self.leave()
        return fit.reason

    def take_steps(self) -> None:
        fit, run, hooks, progress = self.fit, self.run, self.fit.hooks, self.fit.progress
        seconds, clock, overridden = fit.seconds, time.perf_counter, hooks.overridden
        position = fit.position if fit.resumed else None
        with closing(steps_on(run.device, fit.feed, run.step, run.max_steps, position)) as steps:
            idle_since = next_heartbeat = clock()
            for work in steps:
                run.epoch, run.examples = work.epoch, work.examples
                if overridden["on_batch_start"]:
                    hooks.call("on_batch_start")
                pieces = work.load()
                loaded = clock()
                fit.stepper.take_step(pieces, work.examples)
                del pieces

                progress.epoch, fit.position = work.epoch, work.position
                progress.ends_epoch = run.ends_epoch = work.ends_epoch
                run.is_last_step = fit.reason is not None
                fit.display.examples += work.examples
                if overridden["on_step_end"]:
                    hooks.call("on_step_end")
                if work.ends_epoch:
                    hooks.call("on_epoch_end")
                seconds["data"] += loaded - idle_since
                idle_since = clock()
                seconds["steps"] += idle_since - loaded
                if idle_since >= next_heartbeat:
                    next_heartbeat = idle_since + _HEARTBEAT_SECONDS
                    fit.report("running")

                if fit.world.any(self.needs_closing()):
                    progress.done = []
                    self.close_step()
                    if run.is_last_step:
                        return
                    idle_since = clock()

    def needs_closing(self) -> bool:
        """Most steps have nothing due, and this is all that they pay."""
        run = self.run
        return (
            run.state.step >= self.next_due
            or run.is_last_step
            or (run.ends_epoch and "epoch" in self.cadences)
            or bool(run._logged)
            or run._stop_requested
            or self.interrupts.need_attention()
            or self.fit.save_failed
        )

    def close_step(self) -> None:
        """Whatever is due: log, validate, check the stop criterion, and last of all save."""
        fit, run, progress = self.fit, self.run, self.fit.progress
        try:
            self.confer()
            self.log_and_validate()
            self.check_criterion()
            if run.is_last_step:  # If the run has only now stopped, the rest has become due.
                self.log_and_validate()
            progress.unfinished = False
        except Cancelled:
            run._logged.clear()
            progress.unfinished = True
            self.confer()
        leaving = self.signal or progress.unfinished or (self.out_of_time and not run.is_last_step)
        is_best = self.journal.best.step == run.step
        if leaving or is_best or self.save_due or run.due(run.conf.save_network_freq):
            fit.save()
            self.interrupts.note_save()
        if not (progress.unfinished or run.is_last_step):
            self.journal.write_line(run.step)
        if leaving:
            self.leave()
        periods = [cadence for cadence in self.cadences if isinstance(cadence, int)]
        self.next_due = min(((run.step // n + 1) * n for n in periods), default=2**63)

    def log_and_validate(self) -> None:
        fit, run, conf, done = self.fit, self.run, self.run.conf, self.fit.progress.done
        if run.due(conf.summary_freq) and "summary" not in done:
            done.append("summary")
            self.confer(fit.stepper.figures(fit.stepper.window))
        if run.due(conf.print_stats_freq) and "console" not in done:
            done.append("console")
            fit.display.training(fit.stepper.figures(fit.stepper.console_window))
        if self.validation and run.due(conf.rec_validation_freq) and "validation" not in done:
            fit.stepper.check_unread()
            if self.must_leave():
                raise Cancelled
            with fit.timing("validation"):
                metrics = self.evaluator.validate(self.validation, self.must_leave)
            done.append("validation")
            run.log(metrics)
            fit.display.validation(self.confer())

    def must_leave(self) -> bool:
        # A validation that is being redone ignores the clock, or a short job would never advance.
        late = self.interrupts.out_of_time and not self.fit.progress.unfinished
        return self.fit.world.any(late or bool(self.interrupts.signal))

    def check_criterion(self) -> None:
        run, conf, criterion = self.run, self.run.conf, self.journal.criterion
        if criterion.conf.metric is None or not run.due(criterion.conf.freq):
            return
        # A metric isn't unknown while the first record of its kind is still to come.
        kind = criterion.conf.metric.partition("/")[0]
        cadence = {
            "train": conf.summary_freq,
            "validation": conf.rec_validation_freq,
            "monitor": conf.rec_monitor_freq,
        }.get(kind, 1)
        had_its_turn = run.epoch > 0 if isinstance(cadence, str) else run.step >= cadence
        if had_its_turn or run.due(cadence):
            criterion.require_metric(self.journal.latest)
        if criterion.should_stop(run.step) and not run.is_last_step:
            self.fit.progress.stopped_by, run.is_last_step = "stop_criterion", True

    def confer(self, figures: Mapping[str, float] | None = None) -> dict[str, float]:
        """Agree with the other ranks on what was logged, and on whether to stop, save or leave."""
        fit, run, interrupts = self.fit, self.run, self.interrupts
        if values := {**(figures or {}), **run._take_logged(fit.world)}:
            fit.stepper.check_unread()
            self.journal.note(run.step, values)
            if fit.hooks.overridden["on_log"]:
                fit.hooks.call("on_log", values)
                self.journal.note(run.step, run._take_logged(fit.world))
        mine = (interrupts.signal, interrupts.out_of_time, interrupts.save_due)
        everyone = fit.world.gather((*mine, run._stop_requested, fit.save_failed))
        self.signal, self.out_of_time, self.save_due, stop, failed = map(
            max, everyone[0], *everyone
        )
        if failed:
            fit.wait_for_save()
        if stop and not run.is_last_step:
            fit.progress.stopped_by, run.is_last_step = "callback", True
        return values

    def leave(self) -> None:
        self.fit.wait_for_save()
        cause = signal.Signals(self.signal).name if self.signal else "the time limit"
        saved = " Saved: the same command resumes it." if self.run.run_dir else ""
        self.fit.display.say(f"Interrupted by {cause} at step {self.run.step}.{saved}")
        leaving = SystemExit(128 + (self.signal or signal.SIGTERM))
        leaving.add_note(cause)
        raise leaving
