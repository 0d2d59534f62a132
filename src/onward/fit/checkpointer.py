"""Saving a run as it goes."""

from onward.checkpoint.writer import Background, Snapshots, write_checkpoint
from onward.distributed import World
from onward.fit.attempt import AttemptTracker
from onward.fit.run_state import RunState
from onward.runfolder.folder import RunFolder


class Checkpointer:
    """For a run without a folder, which saves nothing. Every rank calls every method."""

    def __init__(self) -> None:
        self.requested = False
        self.background = Background()

    def request(self) -> None:
        """Have the step saved once its other tasks are done."""
        self.requested = True

    def save(self) -> None:
        self.requested = False

    def wait(self) -> None:
        """Until the last save is on disk. If it failed, this raises its error."""


class FolderCheckpointer(Checkpointer):
    def __init__(
        self,
        folder: RunFolder,
        run_state: RunState,
        attempt: AttemptTracker,
        exempt: frozenset[str],
    ) -> None:
        """`exempt` names the buffers that may hold non-finite values."""
        super().__init__()
        self._folder, self._run_state, self._attempt = folder, run_state, attempt
        self._exempt, self._snapshots = exempt, Snapshots()
        self._world = World.on_host("saving")

    def save(self) -> None:
        super().save()
        self.wait()  # There is one snapshot.
        with self._attempt.timing("saving"):
            self._save()

    def wait(self) -> None:
        with self._attempt.timing("saving"):
            self.background.wait()

    def _save(self) -> None:
        folder, world, conf = self._folder, self._world, self._run_state.run.conf
        contents = self._run_state.capture()
        bests = self._run_state.log.best_steps()  # Now: the run goes on while this is written.
        copied = self._snapshots.take(contents) if conf.save_in_background else bool

        def finish() -> None:
            self._attempt.note_checkpoint(contents.step)
            folder.prune(conf.keep_checkpoints, bests)

        def write() -> None:
            copied()
            world.on_first(folder.flush)
            write_checkpoint(folder.store.path(contents.step), contents, world, self._exempt)
            world.on_first(finish)

        if conf.save_in_background:
            self.background.start(write)
        else:
            write()
