"""Bringing a job's objects to the step that the run starts from: a new run's, or a checkpoint's."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import starmap
from typing import Any

from torch import nn

from onward.callbacks.dispatch import Hooks
from onward.callbacks.run import Run
from onward.checkpoint.reader import Checkpoint
from onward.data.feed import Feed
from onward.distributed.copies import start_alike
from onward.distributed.mesh import data_world
from onward.distributed.meta import require_values
from onward.distributed.world import World
from onward.fit.plan import Plan
from onward.fit.run_log import RunLog
from onward.fit.run_state import RunState
from onward.fit.windows import Windows
from onward.state.found import FoundState
from onward.state.inventory import replicated_buffers, replicated_modules
from onward.state.progress import Progress
from onward.state.schedule import Schedule, hyperparameters_of
from onward.state.scoring import with_eval_mode
from onward.state.sections import Restore
from onward.state.structure import Structure
from onward.step.loss import Loss
from onward.step.objective import Objective, StepJob, build_objective
from onward.step.stepper import Stepper
from onward.step.tensor_parallel import allow_plain_beside_parts
from onward.torchutil.optimizers import by_name, parameters_of_all, turns_of
from onward.weights.loading import load_weights_together


def bring_to_first_step(
    plan: Plan,
    checkpoint: Checkpoint | None,
    *,
    run: Run,
    progress: Progress,
    hooks: Hooks,
    log: RunLog,
    feed: Feed,
    identity: Mapping[str, Any],
) -> RunState:
    state, world, losses = plan.state, World.on_host(), plan.losses()
    if checkpoint is None:
        start = feed.first_position(state.step)
        progress.epoch = start["epoch"] if start else 0  # Only a stream's end depends on it.
        progress.start(start)
        _initialise_weights(plan, world)
        at_first_step: AbstractContextManager[None] = nullcontext()
    else:
        saved = checkpoint.read("run")
        at_first_step = progress.resuming(checkpoint.manifest.step, saved["progress"], plan.stop)
        Restore(checkpoint, world, plan.inventory).order_optimizers()  # before any schedule is made
    if not state.model.training:  # Otherwise any module in eval mode is so on purpose.
        state.train()
    for optimizer in with_eval_mode(state):
        optimizer.train()

    allow_plain_beside_parts(by_name(state.optimizer).values())

    # What the script built, to tell its changes from those of the callbacks and of training.
    built = {name: hyperparameters_of(item) for name, item in by_name(state.optimizer).items()}
    found = FoundState(plan.inventory())
    with at_first_step:
        hooks.call("on_fit_start")  # First, so that what it builds or sets is then restored over.
    found.note_start(inventory := plan.inventory())

    buffers, peers = replicated_buffers(state), data_world()
    job = StepJob(plan.conf, peers, buffers, plan.inventory, len(losses), hooks.named())
    objectives = _objectives(run, losses, built, job)
    stepper = Stepper(state, objectives, plan.conf, peers, buffers, feed.indices)
    windows, structure = Windows(stepper, peers), Structure(inventory)
    run_state = RunState(
        plan, run, world, identity, progress, stepper, windows, found, structure, log, hooks
    )
    if checkpoint is not None:
        run_state.restore(checkpoint, saved, feed)
    elif state.average is not None:
        state.average.start(again=state.step == 0)
    require_values(replicated_modules(state).values())
    return run_state


def _initialise_weights(plan: Plan, world: World) -> None:
    state = plan.state
    if plan.init_from is not None and plan.fork_from is None and state.step == 0:
        state.record.set(load_weights_together(state.model, plan.init_from))
    if world.size > 1:
        held = parameters_of_all(state.optimizer)
        modules, names = nn.ModuleList(replicated_modules(state).values()), plan.inventory().names
        unique = {id(p): p for p in (*modules.parameters(), *held)}
        parameters = {names.get(key, str(at)): p for at, (key, p) in enumerate(unique.items())}
        start_alike(parameters, [*modules.buffers()])
    state.record.adopt_buffers()


def _objectives(
    run: Run, losses: list[Loss], built: Mapping[str, Any], job: StepJob
) -> list[Objective]:
    turns, schedulers = turns_of(run.state.optimizer), by_name(run.state.scheduler)

    def schedule(name: str, optimizer: Any) -> Schedule:
        scheduler, fresh = schedulers.get(name), run.state.step == 0
        own = built[name] if scheduler is None else None
        return Schedule(optimizer, scheduler, run.max_steps, fresh=fresh, built=own)

    objectives = []
    for turn, loss in enumerate(losses):
        schedules = [*starmap(schedule, turns[loss.name].items())]
        objectives.append(build_objective(loss, schedules, turn, job))
    return objectives
