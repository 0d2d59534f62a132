"""A start's work on the run folder: finding where the run stands, and rewinding to there.

Every rank calls these functions. Only rank 0 changes the folder.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from onward.callbacks.run import Run
from onward.checkpoint.reader import Checkpoint
from onward.checkpoint.shared_check import verify_together
from onward.data.feed import Feed, open_feed
from onward.distributed import World, invariance
from onward.distributed.shards import gathered, local
from onward.errors import CheckpointError, warn
from onward.fit.facts import changes_between, identity_of
from onward.fit.plan import Plan
from onward.fit.run_log import RunLog
from onward.runfolder.attempts import Attempt, AttemptFile
from onward.runfolder.folder import RunFolder
from onward.runfolder.history import History, StartingPoint
from onward.runfolder.lineage import read_lineage
from onward.runfolder.reading import reading_run
from onward.state.sections import has_shards
from onward.state.train_state import TrainState
from onward.torchutil.tree import digest

NEW_RUN = "Change it back, or start a new run from these weights: another run_dir, with init_from."
_FORK = (
    "Change it back, or go on with the change in a new run: another run_dir, with fork_from set "
    "to this one. To take only the weights, use init_from."
)


def lock_and_find(
    folder: RunFolder, stack: ExitStack, world: World, device: torch.device, *, shares_disk: bool
) -> tuple[Checkpoint | None, dict[Path, str]]:
    """The checkpoint to resume from, and what is wrong with newer ones. Nothing is changed yet."""

    def lock_and_list() -> dict[int, Path]:
        stack.enter_context(folder.locked())
        return own_checkpoints(folder)

    listed = world.on_first(lock_and_list)
    if not shares_disk:
        listed = {step: folder.store.folder / path.name for step, path in listed.items()}
    found = folder.store.newest_sound(partial(verify_together, world=world), listed)
    if found is None:
        return None, {}
    path, manifest, damaged = found
    checkpoint = Checkpoint(path, device, manifest)
    if "run" not in checkpoint.sections():
        raise CheckpointError(
            f"{path} holds a TrainState alone, not a run. Pass it as fork_from or init_from, "
            "with another run_dir."
        )
    return checkpoint, damaged


def own_checkpoints(folder: RunFolder) -> dict[int, Path]:
    """A fork may also hold its parent's best, from which it can't go on."""
    first = max((branching.step for branching in read_lineage(folder.path)), default=0)
    return {step: path for step, path in folder.store.checkpoints().items() if step >= first}


def open_data(plan: Plan, checkpoint: Checkpoint | None) -> tuple[Feed, dict[str, Any]]:
    """The training data and its identity. It is refused if it isn't the checkpoint's."""
    saved = {} if checkpoint is None else checkpoint.read("identity")
    as_given = "orders_as_given" in saved
    batching = replace(plan.batching(), orders_as_given=as_given, origin=saved.get("origin"))
    identity = identity_of(batching, feed := open_feed(plan.data, batching))
    if checkpoint is not None and (changes := changes_between(saved, identity)):
        run_dir, reasons = checkpoint.path.parent.parent, "; ".join(changes)
        raise CheckpointError(f"The run in {run_dir} can't be resumed: {reasons}. {_FORK}")
    return feed, identity


def begin_attempt(
    folder: RunFolder,
    run: Run,
    log: RunLog,
    config: Mapping[str, Any],
    damaged: Mapping[Path, str],
    checkpoint: Checkpoint | None,
    *,
    initial_weights: str | None,
    idle: bool,
) -> AttemptFile | None:
    """On rank 0, note this start, and make the folder match the step that the run starts from.

    A start that finds the run over, and so is `idle`, doesn't count, and prunes nothing.
    """
    newest = max(folder.store.checkpoints(), default=None)
    lines = None if checkpoint is not None and checkpoint.manifest.format == 1 else log.lines
    point = StartingPoint(run.step, newest, run.steps_per_epoch, lines, log.line, log.latest)
    with reading_run(folder):
        history = History(folder, point)
    attempt = Attempt(run.step, run.step, run.max_steps, run.world_size, str(run.device))
    attempt.log_reached, attempt.lines_left = history.log_reached, history.lines_left
    if checkpoint is None:
        attempt.initial_weights = initial_weights
        _warn_about_other_weights(folder, attempt, sharded=has_shards(run.state))
    last = history.last_attempt
    counts = not (idle and last and last.ended_the_run) or bool(history.doubts)

    # Whatever frees space comes before the first write, since the disk may be full.
    renamed = {path: folder.store.set_aside(path) for path in damaged}
    folder.store.tidy()
    if counts and not history.doubts:
        folder.prune(run.conf.keep_checkpoints, log.kept_steps())
    if damaged or history.doubts:
        aside = history.set_aside()
        attempt.set_aside, kept = aside.name, f"what that would erase is kept in {aside.path}"
        for path, problem in damaged.items():
            warn(
                f"{problem} It is set aside as {renamed[path]}. The run resumes at step "
                f"{run.step}, and {kept}."
            )
        if history.doubts:
            warn(
                f"{' '.join(history.doubts)} The run goes on from step {run.step}, and {kept}. If "
                "the rest of the run is elsewhere, stop the job and put it back."
            )

    file = folder.add_attempt(attempt) if counts else None
    history.rewind()
    if counts:  # Last, because the old config is what explains the lines that were cut.
        folder.write_config(config)
    log.lines = history.lines  # A gap is reported once, and format 1 didn't count.
    # What on_fit_end logged came after the checkpoint, and this start may not log it again.
    log.line |= {key: value for key, value in history.final_line().items() if key not in log.line}
    return file


def digest_of_weights(state: TrainState) -> str:
    """Of this rank's own shards. With rank_invariant it is of the whole, and all ranks call it."""
    parameters = [*state.model.parameters()]
    if invariance.is_required() and has_shards(state):
        return digest([digest(gathered(parameter)) for parameter in parameters])
    return digest([*map(local, parameters)])


def _warn_about_other_weights(folder: RunFolder, now: Attempt, *, sharded: bool) -> None:
    before = [attempt for attempt in folder.attempts() if attempt.initial_weights]
    if not before or (sharded and before[-1].ranks != now.ranks):
        return  # The digest is of rank 0's parts, which are then others.
    if before[-1].initial_weights != now.initial_weights:
        several = before[-1].ranks > 1
        warn(
            f"The run in {folder.path} has no checkpoint, so it starts again, but its initial "
            "weights differ from last time. To make them repeat, call setup(conf) before building "
            "the model." + " They also seem to differ if it is sharded in another way." * several
        )
