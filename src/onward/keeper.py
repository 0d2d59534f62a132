"""Keeping a run in its folder: finding where it stands, and saving it as it goes."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from onward import state_io
from onward.checkpoint.contents import Contents
from onward.checkpoint.manifest import Manifest, verify
from onward.checkpoint.reader import Checkpoint
from onward.checkpoint.writer import Background, Snapshots, write_checkpoint
from onward.distributed import World, local
from onward.errors import CheckpointError, warn
from onward.hooks import Run
from onward.runfolder import Attempt, RunFolder
from onward.tree import digest

NEW_RUN = "Change it back, or start a new run from these weights: another run_dir, with init_from."


class Keeper:
    """Every rank calls every method. Only rank 0 changes the folder, but for each rank's own
    files in a checkpoint."""

    def __init__(self, path: Path, run: Run, world: World) -> None:
        self.folder = RunFolder(path)
        self._run, self._world = run, world
        self._saving_world = World.on_host("saving")
        self._snapshots, self.background = Snapshots(), Background()
        self._damaged: dict[Path, str] = {}
        self._attempt: tuple[Path, Attempt] | None = None
        self._exempt: frozenset[str] = frozenset()

    def open(self, stack: ExitStack, identity: Mapping[str, Any]) -> Checkpoint | None:
        """Lock the folder, and find the checkpoint to resume from. This changes nothing yet."""
        world, store = self._world, self.folder.store

        def lock_and_list() -> dict[int, Path]:
            stack.enter_context(self.folder.locked())
            return store.checkpoints()

        def verify_together(path: Path) -> Manifest:
            manifest: Manifest = world.gather_outcomes(
                partial(verify, path, world.rank, world.size)
            )[0]
            return manifest

        found = store.newest_sound(verify_together, world.on_first(lock_and_list))
        if found is None:
            return None
        path, _, self._damaged = found
        checkpoint = Checkpoint(path, self._run.device)
        if "run" not in checkpoint.sections():
            raise CheckpointError(
                f"{path} holds a TrainState alone, not a run. Pass it as init_from, "
                "with another run_dir."
            )
        saved = checkpoint.read("identity")
        if changes := [
            f"{name} was {saved[name]} and is now {now}"
            for name, now in identity.items()
            if saved.get(name, now) != now
        ]:
            raise CheckpointError(
                f"The run in {self.folder.path} can't be resumed: {'; '.join(changes)}. {NEW_RUN}"
            )
        return checkpoint

    def begin(
        self, config: Mapping[str, Any], trial: Contents, resumed: bool, *, idle: bool
    ) -> None:
        """Make the folder match the step that the run starts from. `trial` is the state, which
        has proved that it can be saved; `idle` says that there is no training left to do."""
        run, folder = self._run, self.folder
        self._exempt = state_io.nonfinite_buffers(run.state, trial)

        def prepare() -> None:
            earlier = folder.attempts()
            attempt = Attempt(run.step, run.step, run.max_steps, run.world_size, str(run.device))
            attempt.log_reached = next((line["step"] for line, _ in folder.records_backwards()), 0)
            if not resumed:
                attempt.initial_weights = digest([local(p) for p in run.state.model.parameters()])
                _warn_about_starting_again(folder, earlier, attempt)
            if not (idle and earlier and earlier[-1].outcome in ("finished", "stopped early")):
                self._attempt = (folder.next_attempt_file(), attempt)
                folder.write_attempt(*self._attempt)
                folder.write_config(config)
            for path, problem in self._damaged.items():
                aside = folder.store.set_aside(path)
                warn(f"{problem} It is set aside as {aside}. The run resumes at step {run.step}.")
            folder.store.tidy()
            folder.store.prune(run.conf.keep_checkpoints, trial.best_step)
            folder.rewind(run.step)

        self._world.on_first(prepare)

    def save(self, contents: Contents) -> None:
        """Call `background.wait()` before capturing `contents`: there is one snapshot."""
        folder, world, conf = self.folder, self._saving_world, self._run.conf
        copied = self._snapshots.take(contents) if conf.save_in_background else bool

        def finish() -> None:
            if self._attempt is not None:
                self._attempt[1].checkpoints.append(contents.step)
            folder.store.prune(conf.keep_checkpoints, contents.best_step)

        def write() -> None:
            copied()
            world.on_first(folder.flush)
            write_checkpoint(folder.store.path(contents.step), contents, world, self._exempt)
            world.on_first(finish)

        if conf.save_in_background:
            self.background.start(write)
        else:
            write()

    def report(self, outcome: str, detail: str, seconds: dict[str, float]) -> None:
        """Tell `onward status` how this attempt stands. No result depends on it."""
        if self._attempt is not None:
            attempt = self._attempt[1]
            attempt.outcome, attempt.detail = outcome, detail
            attempt.step, attempt.seconds = self._run.step, seconds
            with suppress(OSError):
                self.folder.write_attempt(*self._attempt)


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
