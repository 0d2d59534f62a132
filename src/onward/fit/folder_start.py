"""A start's work on the run folder: finding where the run stands, and rewinding to there.

Every rank calls these functions. Only rank 0 changes the folder.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from onward.callbacks.run import Run
from onward.checkpoint.manifest import Manifest, verify
from onward.checkpoint.reader import Checkpoint
from onward.distributed import World
from onward.distributed.shards import local
from onward.errors import CheckpointError, warn
from onward.fit.facts import changes_between
from onward.runfolder.folder import Attempt, AttemptFile, RunFolder
from onward.torchutil.tree import digest

NEW_RUN = "Change it back, or start a new run from these weights: another run_dir, with init_from."


def lock_and_find(
    folder: RunFolder, stack: ExitStack, run: Run, world: World, identity: Mapping[str, Any]
) -> tuple[Checkpoint | None, dict[Path, str]]:
    """The checkpoint to resume from, and what is wrong with newer ones. Nothing is changed yet."""

    def lock_and_list() -> dict[int, Path]:
        stack.enter_context(folder.locked())
        return folder.store.checkpoints()

    def verify_together(path: Path) -> Manifest:
        manifest: Manifest = world.gather_results(partial(verify, path, world.rank, world.size))[0]
        return manifest

    found = folder.store.newest_sound(verify_together, world.on_first(lock_and_list))
    if found is None:
        return None, {}
    path, _, damaged = found
    checkpoint = Checkpoint(path, run.device)
    if "run" not in checkpoint.sections():
        raise CheckpointError(
            f"{path} holds a TrainState alone, not a run. Pass it as init_from, "
            "with another run_dir."
        )
    if changes := changes_between(checkpoint.read("identity"), identity):
        raise CheckpointError(
            f"The run in {folder.path} can't be resumed: {'; '.join(changes)}. {NEW_RUN}"
        )
    return checkpoint, damaged


def begin_attempt(
    folder: RunFolder, run: Run, config: Mapping[str, Any], *, resumed: bool, idle: bool
) -> AttemptFile | None:
    """On rank 0, note this start. One that finds the run over, and so is `idle`, doesn't count."""
    earlier = folder.attempts()
    attempt = Attempt(run.step, run.step, run.max_steps, run.world_size, str(run.device))
    attempt.log_reached = next((line["step"] for line, _ in folder.lines_backwards()), 0)
    if not resumed:
        attempt.initial_weights = digest([local(p) for p in run.state.model.parameters()])
        _warn_about_starting_again(folder, earlier, attempt)
    if idle and earlier and earlier[-1].outcome in ("finished", "stopped early"):
        return None
    file = folder.add_attempt(attempt)
    folder.write_config(config)
    return file


def rewind(folder: RunFolder, run: Run, damaged: Mapping[Path, str], best_step: int | None) -> None:
    """On rank 0, make the folder match the step that the run starts from."""
    for path, problem in damaged.items():
        aside = folder.store.set_aside(path)
        warn(f"{problem} It is set aside as {aside}. The run resumes at step {run.step}.")
    folder.store.tidy()
    folder.store.prune(run.conf.keep_checkpoints, best_step)
    folder.rewind(run.step)


def _warn_about_starting_again(folder: RunFolder, earlier: list[Attempt], now: Attempt) -> None:
    if any(attempt.checkpoints or attempt.first_step > now.first_step for attempt in earlier[-1:]):
        warn(f"The checkpoints of {folder.path} are gone, so the run and its log start again.")
    before = [attempt.initial_weights for attempt in earlier if attempt.initial_weights]
    if before and before[-1] != now.initial_weights:
        warn(
            f"The run in {folder.path} has no checkpoint, so it starts again, but its initial "
            "weights differ from last time. To make them repeat, call setup(conf) before building "
            "the model."
        )
