"""The start-up: from a Trainer's arguments to complete parts, at the step to go on from."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from onward.callbacks.dispatch import Hooks
from onward.callbacks.inbox import Inbox
from onward.callbacks.run import Run
from onward.checkpoint.reader import Checkpoint
from onward.data.batching import Batching
from onward.data.feed import Feed
from onward.data.settings import DataSettings
from onward.data.spec import Data
from onward.distributed.world import World
from onward.errors import collecting_changes, warn
from onward.fit import folder_start
from onward.fit.announcements import (
    announce_end,
    announce_initialisation,
    announce_start,
    announce_upgrade,
)
from onward.fit.attempt import AttemptTracker
from onward.fit.before_update import review_by_callbacks
from onward.fit.checkpointer import Checkpointer, FolderCheckpointer
from onward.fit.console import Console
from onward.fit.data_wait import DataWait
from onward.fit.evaluation import Evaluator
from onward.fit.figures import Figures
from onward.fit.first_step import bring_to_first_step
from onward.fit.fixed_keys import FixedKeys
from onward.fit.fork import Fork
from onward.fit.fork_source import refuse_a_used_folder, warn_of_another_origin
from onward.fit.interrupts import Interrupts
from onward.fit.mirror import Mirror
from onward.fit.next_data import NextData
from onward.fit.plan import Plan
from onward.fit.resume_check import start_checks
from onward.fit.run_log import RunLog
from onward.fit.run_state import RunState
from onward.fit.step_trace import Trace
from onward.fit.stored_start import closing_mirror, open_stored_run
from onward.fit.watchdog import watch_for_hangs
from onward.fit.windows import Windows
from onward.runfolder.attempts import AttemptFile
from onward.runfolder.folder import RunFolder
from onward.state import sections
from onward.state.progress import Progress
from onward.step.review import Review
from onward.step.stepper import Stepper
from onward.storage.copies import Needs, local_copy


@dataclass(frozen=True)
class Fit:
    """The parts of one `Trainer.fit`."""

    plan: Plan
    run: Run
    run_state: RunState
    world: World
    progress: Progress
    feed: Feed
    next_data: NextData
    data_wait: DataWait
    stepper: Stepper
    hooks: Hooks
    inbox: Inbox
    windows: Windows
    log: RunLog
    console: Console
    evaluator: Evaluator
    checkpointer: Checkpointer
    attempt: AttemptTracker
    interrupts: Interrupts
    trace: Trace
    figures: Figures
    review: Review | None
    fixed_keys: FixedKeys
    changes: list[str]
    """What the start has announced as different from the checkpoint."""


@contextmanager
def start_or_resume(plan: Plan, job_start: float) -> Iterator[Fit]:
    """However the block ends, the run folder is left in order."""
    with ExitStack() as stack:
        fit = start_fit(plan, job_start, stack)
        try:
            yield fit
        except BaseException as error:
            _end_abruptly(fit, error)
            raise
    announce_end(fit.console, fit.run, fit.progress, fit.log, plan.url)


def start_fit(
    plan: Plan,
    job_start: float,
    stack: ExitStack,
    checkpoint: Checkpoint | None = None,
    *,
    quiet: bool = False,
) -> Fit:
    """A replay has no run folder, is `quiet`, and may give the `checkpoint` to go on from."""
    state, conf, batching = plan.state, plan.conf, plan.batching()
    world = World.on_host()
    _warn_of_idle_ranks(batching, plan.data)
    mirror = Mirror()
    if plan.url is not None:  # Until the run is this job's, a signal may simply end it.
        mirror, working_folder = open_stored_run(plan.url, world, stack)
        plan = replace(plan, run_dir=working_folder)
    interrupts = stack.enter_context(Interrupts(conf, job_start, several_ranks=world.size > 1))
    stack.enter_context(closing_mirror(mirror))  # again, so that no signal cuts the last upload
    folder = None if plan.run_dir is None else RunFolder(plan.run_dir)
    damaged, fork = dict[Path, str](), None
    if folder is not None:
        checkpoint, damaged = folder_start.lock_and_find(
            folder, stack, world, plan.device, shares_disk=mirror.shares_disk
        )
    before_ending = watch_for_hangs(plan, folder, world, stack)
    before_ending.append(mirror.close)
    fetched = stack.enter_context(ExitStack())  # a fork's copy of its parent
    if checkpoint is None and (fork := _fork_if_asked(plan, folder, world, fetched)):
        checkpoint = fork.checkpoint
    elif folder is not None and plan.fork_from is not None:
        world.on_first(partial(warn_of_another_origin, folder, plan.fork_from))
    feed, identity = folder_start.open_data(plan, checkpoint)

    progress = Progress(state, conf.max_steps, conf, feed.steps_per_epoch, feed.steps_for)
    progress.data_origin = identity.get("origin")
    inbox, fixed_keys = Inbox(), FixedKeys(conf, has_length=progress.max_steps is not None)
    run = Run(state, conf, plan.device, world, plan.run_dir, progress, inbox)
    hooks = Hooks(plan.callbacks, run, inbox)
    console = Console(run, progress, interrupts, plan.data)
    evaluator = Evaluator(plan.losses(), batching, state, progress, hooks)
    log = RunLog(conf, plan.stop, *((folder, plan.loggers) if world.rank == 0 else (None, ())))
    resumed = checkpoint is not None
    # Before any callback changes the configs: a start from config.yaml will make those changes too.
    config = plan.as_config()
    may_set_data = folder is not None and hooks.is_overridden_by_user("on_batch_start")
    settings = DataSettings(plan.data) if may_set_data else None
    with collecting_changes(intended=fork is not None) as announced:
        run_state = bring_to_first_step(
            plan,
            checkpoint,
            run=run,
            progress=progress,
            hooks=hooks,
            log=log,
            feed=feed,
            identity=identity,
        )
        announce_upgrade(run, progress, checkpoint)
        if fork is not None:
            fork.bring_schedules_along(run_state)
    if resumed:
        inbox.logged.clear()  # What the start logs is in the log from the first time.
    fixed_keys.note_start()

    position = progress.position if resumed else None
    data_wait = stack.enter_context(DataWait(interrupts, progress))
    next_data = NextData(plan, feed, progress, hooks, position, settings, data_wait)
    stack.callback(next_data.close)
    if fork is not None:
        fork.note_changes(run_state, announced, next_data)
    attempt, nonfinite_buffers = AttemptTracker(state, None), frozenset[str]()
    if folder is not None:
        attempt, nonfinite_buffers = _begin_attempt(
            folder, config, run_state, damaged, checkpoint, fork
        )
    before_ending.append(partial(attempt.write, "running"))  # As after a kill, but up to date.
    own = checkpoint if fork is None else None  # A fork's checkpoint is its parent's.
    trace = start_checks(run_state, own, announced, next_data, attempt, console.say, stack)
    checkpointer = Checkpointer()
    if folder is not None:
        checkpointer = FolderCheckpointer(
            folder, mirror, run_state, next_data, trace, attempt, nonfinite_buffers, checkpoint
        )
        checkpointer.requested = fork is not None
    log.loggers.call("start", run)
    stack.callback(log.loggers.call, "close")
    if not quiet:
        announce_start(console, run, progress, plan.data, own.path if own else None)
        if plan.init_from is None and not resumed:
            announce_initialisation(console, run)
    if fork is not None:
        fork.announce(console.say)
    fetched.close()
    mirror.begin(state, world)
    stack.enter_context(console.showing_progress())
    progress.start_clock()
    return Fit(
        plan=plan,
        run=run,
        run_state=run_state,
        world=world,
        progress=progress,
        feed=feed,
        next_data=next_data,
        data_wait=data_wait,
        stepper=run_state.stepper,
        hooks=hooks,
        inbox=inbox,
        windows=run_state.windows,
        log=log,
        console=console,
        evaluator=evaluator,
        checkpointer=checkpointer,
        attempt=attempt,
        interrupts=interrupts,
        trace=trace,
        figures=Figures(run_state.stepper, run_state.windows, trace),
        review=review_by_callbacks(hooks, inbox, progress, world),
        fixed_keys=fixed_keys,
        changes=announced,
    )


def _warn_of_idle_ranks(batching: Batching, data: Data) -> None:
    ranks, counts = batching.world.size, (batching.batches, *batching.schedule.values())
    splits = any(count % ranks for count in counts) and not batching.rank_invariant
    key = "grad_agg_freq" if batching.batches % ranks else "each value of grad_agg_schedule"
    if splits and batching.batch_size < ranks and data.batches is None:
        warn(
            f"A batch of {batching.batch_size} is split over {ranks} ranks, so some stay "
            f"idle. Make {key} a multiple of the number of ranks."
        )


def _fork_if_asked(
    plan: Plan, folder: RunFolder | None, world: World, stack: ExitStack
) -> Fork | None:
    """For a start that has nothing to resume. Without a folder, a second fit() goes on instead."""
    source = plan.fork_from
    if folder is not None:
        world.on_first(partial(refuse_a_used_folder, folder, forking=source is not None))
    if source is None or (folder is None and plan.state.step):
        return None
    path = stack.enter_context(local_copy(source, Needs(results=True, foreign=True)))
    return Fork(plan, path, world)


def _begin_attempt(
    folder: RunFolder,
    config: dict[str, Any],
    run_state: RunState,
    damaged: dict[Path, str],
    checkpoint: Checkpoint | None,
    fork: Fork | None,
) -> tuple[AttemptTracker, frozenset[str]]:
    """Make the first change to the folder, once the state has proved that it can be saved. Also
    returns the names of the buffers that hold non-finite values by design."""
    run, trial = run_state.run, run_state.capture(trial=True)
    file: AttemptFile | None = None
    # Only rank 0 notes it. With rank_invariant, the others may have to send their shards.
    takes_part = checkpoint is None and (run.rank == 0 or run.conf.rank_invariant)
    weights = folder_start.digest_of_weights(run.state) if takes_part else None

    def prepare() -> None:
        nonlocal file
        idle = run_state.progress.is_idle
        file = folder_start.begin_attempt(
            folder,
            run,
            run_state.log,
            config,
            damaged,
            checkpoint,
            initial_weights=weights,
            idle=idle,
        )

    world, log = run_state.world, run_state.log
    world.on_first(prepare if fork is None else partial(fork.inherit, folder, log.lines, prepare))
    attempt = AttemptTracker(run.state, file, config["training"]["save_network_freq"])
    return attempt, sections.nonfinite_buffers(run.state, trial)


def _end_abruptly(fit: Fit, error: BaseException) -> None:
    notes = [*getattr(error, "__notes__", ())]
    if isinstance(error, Exception):
        with suppress(Exception):  # The first error is the one to report.
            fit.figures.take_in(wait=True)
            fit.trace.flush()
        # A save that is under way holds a state from before the error, and is worth having.
        try:
            fit.checkpointer.wait()
        except Exception as second:
            error.add_note(f"The last save failed too: {second}")
        fit.attempt.write("failed", " ".join([f"{type(error).__name__}: {error}", *notes]))
    else:
        fit.attempt.write("interrupted", "; ".join(notes) or repr(error))
