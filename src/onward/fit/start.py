"""The start-up: from a Trainer's arguments to complete parts, at the step to go on from."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import nn

from onward.callbacks.dispatch import Hooks
from onward.callbacks.run import Inbox, Run
from onward.data.feed import Steps, open_feed, steps_on
from onward.distributed.world import World, broadcast_from_first
from onward.errors import warn
from onward.fit import folder_start
from onward.fit.announcements import announce_end, announce_start
from onward.fit.attempt import AttemptTracker
from onward.fit.checkpointer import Checkpointer, FolderCheckpointer
from onward.fit.console import Console
from onward.fit.evaluation import Evaluator
from onward.fit.facts import changes_between, identity_of, setting_of
from onward.fit.interrupts import Interrupts
from onward.fit.plan import Plan
from onward.fit.run_log import RunLog
from onward.fit.run_state import RunState
from onward.fit.windows import Windows
from onward.runfolder.attempts import AttemptFile
from onward.runfolder.folder import RunFolder
from onward.state import sections
from onward.state.progress import Progress
from onward.state.schedule import Schedule, hyperparameters_of
from onward.state.switches import CallbackChanges
from onward.step.loss import Loss
from onward.step.objective import Objective, build_objective
from onward.step.stepper import Stepper
from onward.torchutil.optimizers import by_name, parameters_of
from onward.weights import load_weights


@dataclass(frozen=True)
class Fit:
    """The parts of one `Trainer.fit`."""

    plan: Plan
    run: Run
    world: World
    progress: Progress
    steps: Steps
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


@contextmanager
def start_or_resume(plan: Plan, job_start: float) -> Iterator[Fit]:
    """However the block ends, the run folder is left in order."""
    with ExitStack() as stack:
        fit = _start(plan, job_start, stack)
        try:
            yield fit
        except BaseException as error:
            _end_abruptly(fit, error)
            raise
    announce_end(fit.console, fit.run, fit.progress, fit.log)


def _start(plan: Plan, job_start: float, stack: ExitStack) -> Fit:
    state, conf, batching = plan.state, plan.conf, plan.batching()
    world = batching.world
    if batching.batches % world.size and batching.batch_size < world.size:
        warn(
            f"A batch of {batching.batch_size} is split over {world.size} ranks, so some stay "
            "idle. Make grad_agg_freq a multiple of the number of ranks."
        )
    feed, losses, inbox = open_feed(plan.data, batching), plan.losses(), Inbox()
    identity = identity_of(batching, feed)
    progress = Progress(state, conf.max_steps, conf.max_epochs, feed.steps_per_epoch)
    run = Run(state, conf, plan.device, world, plan.run_dir, progress, inbox)
    hooks = Hooks(plan.callbacks, run, inbox)
    evaluator = Evaluator(losses, batching, state, progress, hooks)
    folder = None if plan.run_dir is None else RunFolder(plan.run_dir)
    log = RunLog(conf, plan.stop, *((folder, plan.loggers) if world.rank == 0 else (None, ())))
    interrupts = stack.enter_context(Interrupts(conf, job_start, several_ranks=world.size > 1))
    console = Console(run, progress, interrupts)

    checkpoint, damaged = None, dict[Path, str]()
    if folder is not None:
        checkpoint, damaged = folder_start.lock_and_find(folder, stack, run, world, identity)
    if checkpoint is None:
        progress.start(feed.first_position())
        _initialise_weights(plan, world)
        at_first_step: AbstractContextManager[None] = nullcontext()
    else:
        saved = checkpoint.read("run")
        at_first_step = progress.resuming(checkpoint.manifest.step, saved["progress"], plan.stop)
    if not state.model.training:  # Otherwise any module in eval mode is so on purpose.
        state.train()
    # A resume tells the user's changes by these, so they are taken before callbacks change them.
    built = {name: hyperparameters_of(item) for name, item in by_name(state.optimizer).items()}
    with at_first_step:
        hooks.call("on_fit_start")  # First, so that what it builds or sets is then restored over.

    stepper = Stepper(state, _objectives(run, losses, built, world), conf, world, feed.indices)
    windows, changes = Windows(stepper, world), CallbackChanges(state)
    run_state = RunState(run, world, identity, progress, stepper, windows, changes, log, hooks)
    if checkpoint is not None:
        run_state.restore(checkpoint, saved, feed)
        inbox.logged.clear()  # What the start logs is in the log from the first time.
        if (moved := changes_between(saved["setting"], setting_of(run))) and not progress.reason:
            console.say(f"From here on the bits may differ: {'; '.join(moved)}.")
    elif state.average is not None:
        state.average.start(again=state.step == 0)

    resumed = checkpoint is not None
    checkpointer, attempt = Checkpointer(), AttemptTracker(state, None)
    if folder is not None:
        checkpointer, attempt = _take_over(folder, plan, run_state, damaged, resumed=resumed)
    log.loggers.call("start", run)
    stack.callback(log.loggers.call, "close")
    announce_start(console, run, progress, checkpoint.path if checkpoint else None)
    stack.enter_context(console.showing_progress())
    progress.start_clock()
    position = progress.position if resumed else None
    return Fit(
        plan=plan,
        run=run,
        world=world,
        progress=progress,
        steps=steps_on(plan.device, feed, state.step, progress.max_steps, position),
        stepper=stepper,
        hooks=hooks,
        inbox=inbox,
        windows=windows,
        log=log,
        console=console,
        evaluator=evaluator,
        checkpointer=checkpointer,
        attempt=attempt,
        interrupts=interrupts,
    )


def _initialise_weights(plan: Plan, world: World) -> None:
    state = plan.state
    if plan.init_from is not None and state.step == 0:
        state.record.set(load_weights(state.model, plan.init_from))
    if world.size > 1:
        held = [p for item in by_name(state.optimizer).values() for p in parameters_of(item)]
        modules = nn.ModuleList(sections.replicated_modules(state))
        parameters = {id(p): p for p in (*modules.parameters(), *held)}
        broadcast_from_first([*parameters.values(), *modules.buffers()])
    state.record.adopt_buffers()


def _objectives(
    run: Run, losses: list[Loss], built: Mapping[str, Any], world: World
) -> list[Objective]:
    optimizers, schedulers = by_name(run.state.optimizer), by_name(run.state.scheduler)
    fresh, objectives = run.state.step == 0, []
    for turn, loss in enumerate(losses):
        scheduler = schedulers.get(loss.name)
        own = built[loss.name] if scheduler is None else None
        schedule = Schedule(optimizers[loss.name], scheduler, run.max_steps, fresh=fresh, built=own)
        objectives.append(build_objective(loss, schedule, run.conf, world, turn, len(losses)))
    return objectives


def _take_over(
    folder: RunFolder, plan: Plan, run_state: RunState, damaged: dict[Path, str], *, resumed: bool
) -> tuple[Checkpointer, AttemptTracker]:
    """The first change to the folder, once the state has proved that it can be saved."""
    run, trial = run_state.run, run_state.capture(trial=True)
    config = {**plan.config, "training": asdict(plan.conf), "stop_criterion": asdict(plan.stop)}
    file: AttemptFile | None = None

    def prepare() -> None:
        nonlocal file
        idle = run_state.progress.is_idle
        file = folder_start.begin_attempt(
            folder, run, run_state.log, config, damaged, resumed=resumed, idle=idle
        )

    run_state.world.on_first(prepare)
    attempt, exempt = AttemptTracker(run.state, file), sections.nonfinite_buffers(run.state, trial)
    return FolderCheckpointer(folder, run_state, attempt, exempt), attempt


def _end_abruptly(fit: Fit, error: BaseException) -> None:
    if isinstance(error, Exception):
        # A save that is under way holds a state from before the error, and is worth having.
        try:
            fit.checkpointer.wait()
        except Exception as second:
            error.add_note(f"The last save failed too: {second}")
        fit.attempt.write("failed", f"{type(error).__name__}: {error}")
    else:
        fit.attempt.write("interrupted", "; ".join(getattr(error, "__notes__", [repr(error)])))
