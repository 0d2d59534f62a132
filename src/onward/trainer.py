"""The Trainer, and the whole loop. The step itself goes on in step/objective.py."""

import operator
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from onward.callbacks.base import Callback
from onward.callbacks.dispatch import check_callbacks, hooks_apart
from onward.callbacks.inbox import Inbox
from onward.callbacks.metric import check_sets_are_known
from onward.callbacks.run import Run
from onward.conf import StopCriterionConf, TrainingConf, as_stop_conf, as_training_conf
from onward.data.conflicts import check_against_config
from onward.data.spec import as_data, as_finite_data, as_named_data
from onward.distributed import World, invariance, slurm
from onward.distributed.mesh import data_world, dividing_data_over
from onward.distributed.rendezvous import part_from_other_runs
from onward.distributed.setup import place, take_job_start
from onward.errors import InputError
from onward.fit.agenda import Agenda, Task
from onward.fit.announcements import outcome_of
from onward.fit.data_wait import DataHung
from onward.fit.evaluation import Cancelled, Evaluator
from onward.fit.fork_source import checked_source
from onward.fit.leaving import ValidationExit, agree, exit_interrupted, leave_between_steps
from onward.fit.plan import Plan
from onward.fit.replay import redo_step
from onward.fit.replayed import Replay
from onward.fit.start import Fit, start_or_resume
from onward.location import Url, as_absolute, as_location
from onward.loggers.base import Logger, check_loggers
from onward.state.inventory import replicated_modules
from onward.state.progress import Progress
from onward.state.train_state import TrainState
from onward.step.loss import LossFn, match_losses
from onward.step.refusals import refuse_what_cannot_work
from onward.torchutil import rng
from onward.torchutil.compiling import static_shapes
from onward.torchutil.optimizers import by_name, turns_of


@dataclass(frozen=True)
class Result:
    """How a run ended. `Trainer.fit` returns it."""

    step: int
    """The number of steps completed."""
    metrics: dict[str, float]
    """The latest value of each logged key."""
    best: float | None
    """The best value of `best_metric`, or else of the stop criterion's metric."""
    reason: str
    """One of "max_steps", "max_epochs", "stop_criterion" and "callback"."""
    best_step: int | None = None
    """The step that had the `best` value."""


class Trainer:
    """Trains `state` on `data`. With a `run_dir`, running it again resumes it.

    Args:
        state: the model, its optimizer and whatever else is saved.
        loss_fn: `loss_fn(model, batch)`, or a dict of them with the optimizers' keys.
        data: a dataset, a `DataLoader` or a `Mixture`, or `Data` for more control.
        conf: the length of the run, the size of a step, and when things are due.
        run_dir: the run folder, or a URL such as `s3://bucket/run`. With None, nothing is written.
        validation: the data to validate on, or a dict of such sets by name.
        callbacks: objects whose hooks are called during the fit, in this order.
        stop: when to stop early.
        loggers: what gets a copy of the log, such as TensorBoard.
        init_from: a run, a checkpoint or a weights file that a new run takes its weights from.
        fork_from: a run or a checkpoint that a new run goes on from, with all of its state.
        config: further sections for the run folder's `config.yaml`.
        data_mesh: for a tensor-parallel model, the `DeviceMesh` over which the data is divided.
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
        fork_from: str | os.PathLike[str] | None = None,
        config: Mapping[str, Any] | None = None,
        data_mesh: Any = None,
    ) -> None:
        if not isinstance(state, TrainState):
            raise InputError("The Trainer's first argument is a TrainState(model, optimizer).")
        self.state, self.conf = state, as_training_conf(conf)
        self.run_dir = None if run_dir is None else as_absolute(run_dir)
        self._fork_from = checked_source(fork_from, self.run_dir)
        self._job_start = take_job_start(conf)
        self._loss_fns = match_losses(loss_fn, turns_of(state.optimizer))
        self._data = as_data(data)
        self._validation = None if validation is None else as_named_data(validation)
        self._callbacks, self._loggers = check_callbacks(callbacks), check_loggers(loggers)
        check_sets_are_known(self._callbacks, self._validation or {})
        self._stop, self._config = as_stop_conf(stop), config or {}
        self._init_from = None if init_from is None else as_location(init_from)
        self._data_mesh = data_mesh
        optimizers = by_name(state.optimizer).values()
        self.device = place([*replicated_modules(state).values()], optimizers, self.conf)
        part_from_other_runs(self.run_dir)
        with self._on_its_ranks():
            check_against_config(self._data, self.conf, self._stop)
            refuse_what_cannot_work(state, self.conf, data_world())

    def fit(self) -> Result:
        """Train to the end, from the newest checkpoint in `run_dir` if there is one.

        On a signal or at the time limit, this saves and raises `SystemExit`. The same command then
        resumes the run.
        """
        job_start, self._job_start = self._job_start or time.monotonic(), None
        with (
            slurm.as_job(),
            self._on_its_ranks(),
            start_or_resume(self._plan(), job_start) as fit,
            static_shapes(),
        ):
            reason = _train(fit)
        best = fit.log.best
        return Result(self.state.step, dict(fit.log.latest), best.value, reason, best.step)

    def validate(self, data: Any = None) -> dict[str, float]:
        """Score the model as it is now, on `data` or else on the validation sets.

        Returns the figures by their keys in the log, such as `validation/loss`. Nothing is
        written. Call it on every rank.
        """
        if data is None and self._validation is None:
            raise InputError("There is nothing to validate on: pass data, or validation=...")
        inbox, sets = Inbox(), self._validation if data is None else as_named_data(data)
        assert sets is not None
        with self._evaluator(inbox) as evaluator:
            metrics = evaluator.validate(sets)
            logged, _ = inbox.take(World.on_host())
        return metrics | logged

    def predict(self, data: Any, fn: LossFn | None = None) -> list[Any]:
        """Return `fn(model, batch)` for each batch of `data`, in eval mode and without gradients.

        Without `fn`, it returns the loss function's "outputs". Every rank gets all of them, on the
        CPU and in the dataset's order.
        """
        function = None if fn is None else self._plan().loss("", fn)
        with self._evaluator(Inbox()) as evaluator:
            return evaluator.predict(as_finite_data(data), function)

    def replay(self, step: int) -> Replay:
        """Redo a step of the run in `run_dir` from the checkpoint before it, and say what it saw.

        Nothing is written, so the run may be live, and afterwards the state is as it was. Print the
        result for a summary. It has the step's `loss`, its examples' `indices`, `gradient_norms` by
        parameter, and `matches`, which tells whether the loss is the run's own, bit for bit.
        """
        with self._on_its_ranks(), static_shapes():
            return redo_step(self._plan(), step, _run_loop)

    @contextmanager
    def _on_its_ranks(self) -> Iterator[None]:
        with dividing_data_over(self._data_mesh), invariance.requiring(self.conf.rank_invariant):
            yield

    def _plan(self) -> Plan:
        return Plan(
            state=self.state,
            loss_fns=self._loss_fns,
            data=self._data,
            conf=as_training_conf(self.conf),
            device=self.device,
            run_dir=None if isinstance(self.run_dir, Url) else self.run_dir,
            url=self.run_dir if isinstance(self.run_dir, Url) else None,
            validation=self._validation,
            callbacks=self._callbacks,
            stop=self._stop,
            loggers=self._loggers,
            init_from=self._init_from,
            fork_from=self._fork_from,
            config=self._config,
        )

    @contextmanager
    def _evaluator(self, inbox: Inbox) -> Iterator[Evaluator]:
        """An evaluator that leaves any fit alone, even the one whose callback has asked for it."""
        plan, state = self._plan(), self.state
        progress, world = Progress(state, plan.conf.max_steps), World.on_host()
        run = Run(state, plan.conf, plan.device, world, plan.run_dir, progress, inbox)
        with (
            self._on_its_ranks(),
            rng.preserved(self.device),
            hooks_apart(plan.callbacks, run, inbox) as hooks,
        ):
            yield Evaluator(plan.losses(), plan.batching(), state, progress, hooks)


def _train(fit: Fit) -> str:
    """Take the run from where it stands to its end, and return the reason for that."""
    _run_loop(fit)
    progress = fit.progress
    assert progress.reason is not None

    fit.checkpointer.wait()
    with fit.log.last_line(fit.run.step):
        fit.hooks.seed("on_fit_end")  # The script goes on with the same generators too.
        fit.hooks.call("on_fit_end")
        _flush_logs(fit)
    fit.attempt.write(outcome_of(progress), progress.reason)
    fit.checkpointer.finish()
    if (vote := agree(fit)).signal:
        exit_interrupted(fit, vote)
    return progress.reason


def _run_loop(fit: Fit) -> None:
    """Close the step that the run stands at, and take the rest. A replay runs this too."""
    progress, agenda = fit.progress, Agenda(_tasks(fit), fit.plan, fit.progress)
    unfinished = progress.tasks_done is not None  # It had to leave during this step's validation.
    if not unfinished:
        _flush_logs(fit)
    if fit.checkpointer.requested:  # From here on, a fork no longer needs its parent.
        fit.checkpointer.save()
        fit.checkpointer.wait()
    if unfinished:
        _finish_step(fit, agenda)
    elif progress.reason is None:
        fit.log.write_line(fit.run.step)
    if progress.reason is None:
        try:
            _take_steps(fit, agenda)
        except DataHung:
            leave_between_steps(fit)


def _take_steps(fit: Fit, agenda: Agenda) -> None:
    progress, hooks, inbox, attempt = fit.progress, fit.hooks, fit.inbox, fit.attempt
    state, conf = fit.run.state, fit.run.conf
    with closing(fit.next_data):
        attempt.start_lap()
        for data in fit.next_data:
            progress.begin(data)
            hooks.call("on_batch_start")
            microbatches = data.load()
            attempt.end_lap("data")

            if state.step + 1 in conf.skip_steps:
                result = fit.stepper.skip_step()
            else:
                result = fit.stepper.step(microbatches, data.examples, fit.review)
            del microbatches
            progress.advance(data, result)
            fit.figures.take_in()
            if result.skipped:
                fit.run.log("train/skipped", 1)
            try:
                hooks.call("on_step_end")
                if data.ends_epoch:
                    hooks.call("on_epoch_end")
                attempt.end_step()

                if fit.world.any(
                    agenda.may_be_due()
                    or bool(inbox.logged or inbox.stop_requested)
                    or fit.interrupts.pending
                    or fit.checkpointer.has_failed
                ):
                    _finish_step(fit, agenda)
                    if progress.reason is not None:
                        return
                    attempt.start_lap()
            except Exception:
                with suppress(Exception):  # The first error is the one to report.
                    _write_line_after_error(fit)
                raise


def _finish_step(fit: Fit, agenda: Agenda) -> None:
    """Each due task once, then one vote, then the save."""
    progress, step = fit.progress, fit.run.step
    fit.fixed_keys.check()
    fit.run_state.check_late_parts()
    fit.trace.flush()
    _flush_logs(fit)
    try:
        for task in agenda.due_tasks():
            fit.figures.settle()
            task.perform()
    except Cancelled:
        fit.inbox.logged.clear()
    unfinished, goes_on = progress.tasks_done is not None, progress.reason is None

    vote = agree(fit)
    if vote.save_failed:
        fit.checkpointer.raise_failure()
    leaving = vote.signal or unfinished or (vote.out_of_time and goes_on)
    if leaving or vote.save_due or fit.checkpointer.requested or fit.log.best.step == step:
        fit.figures.settle()
        fit.checkpointer.save()
        fit.interrupts.note_save()
    fit.attempt.note_save_cadence(fit.run.conf.save_network_freq)
    if goes_on and not unfinished:  # The last step's line stays open for on_fit_end.
        fit.log.write_line(step)
    if leaving:
        exit_interrupted(fit, vote)


def _tasks(fit: Fit) -> list[Task]:
    """What can be due after a step, in the order in which it is done."""
    conf, stop = fit.run.conf, fit.plan.stop

    def summarise() -> None:
        _flush_logs(fit, _summary(fit))

    def show() -> None:
        fit.console.training(fit.windows.take("console"))

    def save_milestone() -> None:
        if conf.keep_every and fit.run.step % conf.keep_every == 0:  # The last step is due too.
            fit.log.milestones.append(fit.run.step)
            fit.checkpointer.request()

    tasks = [
        Task("summary", "conf.summary_freq", summarise),
        Task("console", "conf.print_stats_freq", show),
    ]
    if fit.plan.validation is not None:
        tasks.append(Task("validation", "conf.rec_validation_freq", partial(_validate, fit)))
    if stop.metric is not None:
        tasks.append(Task("stop_criterion", "stop.freq", partial(_check_criterion, fit)))
    if fit.plan.run_dir is not None:
        tasks.append(Task("save", "conf.save_network_freq", fit.checkpointer.request))
        tasks.append(Task("milestone", "conf.keep_every", save_milestone))
    return tasks


def _summary(fit: Fit) -> dict[str, float]:
    return fit.windows.take("summary") | fit.feed.figures(fit.run.step)


def _validate(fit: Fit) -> None:
    """Raises Cancelled if the run must leave meanwhile."""
    assert fit.plan.validation is not None
    way_out = ValidationExit(fit)
    way_out.check()
    # Whatever a dropped validation has changed must not be saved, so the state before it is held.
    load = way_out.load if fit.checkpointer.hold() else operator.call
    with fit.attempt.timing("validation"):
        fit.run.log(fit.evaluator.validate(fit.plan.validation, load))
    fit.checkpointer.release()
    fit.console.validation(_flush_logs(fit))


def _check_criterion(fit: Fit) -> None:
    fit.log.criterion.require_metric(fit.log.latest, fit.run)
    if fit.log.criterion.should_stop(fit.run.step):
        fit.progress.stop("stop_criterion")


def _flush_logs(fit: Fit, figures: Mapping[str, float] | None = None) -> dict[str, float]:
    """Take in `figures`, and what the callbacks of all ranks have logged or asked for."""
    logged, stop_requested = fit.inbox.take(fit.world)
    if values := {**(figures or {}), **logged}:
        fit.figures.settle()
        fit.log.note(fit.run.step, values)
        if fit.hooks.overridden["on_log"]:
            fit.hooks.call("on_log", values)
            logged, stop_requested = fit.inbox.take(fit.world)
            fit.log.note(fit.run.step, logged)
    fit.log.note_media(fit.run.step, fit.inbox.take_media())
    if stop_requested:
        fit.progress.stop("callback")
    return values


def _write_line_after_error(fit: Fit) -> None:
    """Write the step's line although a callback has raised, as Optuna's pruning does. The other
    ranks may not be listening any more, so this takes only what one rank knows."""
    fit.figures.settle()
    summary_is_due = fit.run.due(fit.run.conf.summary_freq) and fit.windows.has_figures("summary")
    figures = _summary(fit) if summary_is_due and fit.world.size == 1 else {}
    logged, _ = fit.inbox.take(World(alone=True))
    fit.log.note(fit.run.step, {**figures, **logged, **fit.evaluator.unlogged})
    fit.log.note_media(fit.run.step, fit.inbox.take_media())
    fit.log.write_line(fit.run.step)
