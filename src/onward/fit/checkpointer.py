"""Saving a run as it goes."""

from collections.abc import Callable
from typing import Any

from onward.checkpoint.contents import INITIAL, Contents
from onward.checkpoint.fingerprints import fingerprint_together
from onward.checkpoint.frozen_writer import FrozenWriter
from onward.checkpoint.reader import Checkpoint
from onward.checkpoint.writer import Background, Snapshots, write_checkpoint
from onward.distributed import World
from onward.errors import WriteError
from onward.fit.attempt import AttemptTracker
from onward.fit.facts import setting_of
from onward.fit.mirror import Mirror
from onward.fit.next_data import NextData
from onward.fit.run_state import RunState
from onward.fit.step_trace import Trace
from onward.runfolder.folder import RunFolder
from onward.state.saved_ranks import note_data_ranks
from onward.state.sections import buffer_names, capture_modules, untrained_tensors

_SMALL_STATE_BYTES = 2**28

_Copy = tuple[Contents, Callable[[], object]]
"""A state, and what to call before reading its tensors."""


class Checkpointer:
    """This one saves nothing, and serves a run without a folder. Every rank calls every method."""

    def __init__(self) -> None:
        self.requested = False
        self.saved_step: int | None = None
        """That of the last save, or of the checkpoint that the run has resumed from."""

    @property
    def has_failed(self) -> bool:
        return False

    def raise_failure(self) -> None:
        """Raise the error on every rank, once any of them `has_failed`."""

    def request(self) -> None:
        """Have the step saved once its other tasks are done."""
        self.requested = True

    def hold(self) -> bool:
        """Keep the state as it is now, for `save` to write instead of the live one until `release`.
        False if it can't be kept, or only in memory that the user has asked to spare."""
        return True

    def release(self) -> None: ...

    def save(self) -> None:
        self.requested = False

    def wait(self) -> None:
        """Until the last save is on disk. If it failed, this raises its error."""

    def finish(self) -> None:
        """As `wait`, and for a run in object storage until all of it is there."""


class FolderCheckpointer(Checkpointer):
    def __init__(
        self,
        folder: RunFolder,
        mirror: Mirror,
        run_state: RunState,
        next_data: NextData,
        trace: Trace,
        attempt: AttemptTracker,
        exempt: frozenset[str],
        resumed: Checkpoint | None,
    ) -> None:
        """`exempt` names the buffers that may hold non-finite values. The `resumed` checkpoint of
        a fork is its parent's."""
        super().__init__()
        self._folder, self._run_state, self._attempt = folder, run_state, attempt
        self._next_data, self._trace = next_data, trace
        self._mirror, self._background = mirror, Background()
        self.saved_step = None if resumed is None else resumed.manifest.step
        self._exempt, self._first_buffers = exempt, buffer_names(run_state.run.state)
        self._snapshots, self._world = Snapshots(), World.on_host("saving")
        self._held: _Copy | None = None
        self._frozen = FrozenWriter(folder.store.frozen, exempt)
        with attempt.timing("saving"):
            self._initial = self._initial_fingerprints(resumed)
            if run_state.run.conf.save_frozen_once and not run_state.progress.is_idle:
                self._store_frozen(resumed)

    @property
    def has_failed(self) -> bool:
        return self._background.error is not None or self._mirror.error is not None

    def raise_failure(self) -> None:
        self.wait()
        self._run_state.world.on_all(self._mirror.raise_any_error)

    def _store_frozen(self, resumed: Checkpoint | None) -> None:
        world = self._run_state.world
        modules = capture_modules(self._run_state.run.state, world.rank)
        try:
            world.on_all(lambda: self._frozen.start(modules, resumed, world.size))
        except WriteError as error:  # The loop, which notes other failures, hasn't begun.
            self._attempt.write("failed", f"{type(error).__name__}: {error}")
            raise

    def _initial_fingerprints(self, resumed: Checkpoint | None) -> Any:
        """By these an export tells what the run has changed. Rank 0 saves them."""
        state, world = self._run_state.run.state, self._run_state.world
        if resumed is None:
            found = fingerprint_together(untrained_tensors(state), world)
            return [[*key, *pieced] for key, pieced in found.items()]
        return resumed.read(INITIAL) if world.rank == 0 and INITIAL in resumed.sections() else None

    def hold(self) -> bool:
        self.wait()
        with self._attempt.timing("saving"):
            run_state, self._held = self._run_state, None
            if (contents := run_state.capture_ahead()) is None:
                return False
            if run_state.run.conf.save_frozen_once:
                self._frozen.leave_out_stored(contents)
            size = sum(t.nbytes for tensors in contents.files.values() for t in tensors.values())
            spares_memory = not run_state.run.conf.save_in_background
            if not run_state.world.any(spares_memory and size > _SMALL_STATE_BYTES):
                self._held = contents, self._snapshots.take(contents)
        return self._held is not None

    def release(self) -> None:
        self._held = None

    def save(self) -> None:
        super().save()
        self.wait()  # The last save may still be reading the one snapshot.
        run = self._run_state.run
        with self._attempt.timing("saving"):
            contents, copied = self._held or self._capture()
            if self._initial is not None and contents.rank == 0:
                contents.add_plain(INITIAL, self._initial)
            note_data_ranks(contents)
            self._trace.note_save([setting_of(run), []])
        with self._attempt.timing("data"):
            contents.add_plain("next_data", self._next_data.fingerprint())
        with self._attempt.timing("saving"):
            self._write(contents, copied)
        self.saved_step = contents.step

    def wait(self) -> None:
        with self._attempt.timing("saving"):
            self._background.wait()

    def finish(self) -> None:
        self.wait()
        self._mirror.finish(self._run_state.world)

    def _capture(self) -> _Copy:
        contents, conf = self._run_state.capture(), self._run_state.run.conf
        if conf.save_frozen_once:
            self._run_state.world.on_first(self._folder.lock.check)
            self._run_state.world.on_all(lambda: self._frozen.store(contents))
        if conf.save_in_background:
            return contents, self._snapshots.take(contents)
        return contents, lambda: None

    def _write(self, contents: Contents, copied: Callable[[], object]) -> None:
        folder, world, conf = self._folder, self._world, self._run_state.run.conf
        shares_disk = self._mirror.shares_disk
        kept = self._run_state.log.kept_steps()  # Now: the run goes on while this is written.
        # A buffer that has appeared since the start may be a mask too.
        exempt = self._exempt | (buffer_names(self._run_state.run.state) - self._first_buffers)

        def finish() -> None:
            self._attempt.note_checkpoint(contents.step)
            folder.prune(conf.keep_checkpoints, kept)

        def write() -> None:
            copied()
            world.on_first(folder.flush)
            with self._mirror.saving(world):
                path = folder.store.path(contents.step)
                write_checkpoint(path, contents, world, exempt, shares_disk=shares_disk)
                (world.on_first if shares_disk else world.on_all)(finish)

        if conf.save_in_background:
            self._background.start(write)
        else:
            write()
