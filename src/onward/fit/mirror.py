"""Keeping a run in object storage up to date with the working folders of its ranks.

Training never waits for the store. If saves come faster than it takes them, those that are still
waiting are passed over: the newest snapshot has all that the run still keeps.
"""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from onward import liveness
from onward.distributed import World
from onward.errors import OnwardError, tell
from onward.state.train_state import TrainState
from onward.storage.bucket import PATIENCE_SECONDS
from onward.storage.index import Index
from onward.storage.lease import lease_seconds
from onward.storage.snapshot import Snapshot
from onward.storage.working_folder import WorkingFolder

_LAST_PATIENCE_SECONDS = 30 * 60
"""How long a job that has nothing else to do waits for a store that is down."""


class Mirror:
    """This one uploads nothing. It serves a run that lives in its folder, or has none."""

    shares_disk = True
    error: Exception | None = None

    def raise_any_error(self) -> None:
        if self.error is not None:
            raise self.error

    def begin(self, state: TrainState, world: World) -> None:
        """Start uploading. Call this once the start has put the folder in order."""

    @contextmanager
    def saving(self, world: World) -> Iterator[None]:
        """Around the writing and pruning of checkpoints, on every rank."""
        yield

    def finish(self, world: World) -> None:
        """Wait until all that the ranks have written would outlast their machines."""

    def close(self, *, wait: bool = True) -> None:
        """The job's last act, in which no other rank need take part."""


class _Offer(NamedTuple):
    number: int
    """The same on all ranks."""
    snapshot: Snapshot


class StoreMirror(Mirror):
    shares_disk = False

    def __init__(self, working: WorkingFolder) -> None:
        self._working = working
        self._world = World.on_host("uploading", patient=True)  # It may wait out an outage.
        self._failure: Exception | None = None
        self._others: list[Index] = []
        self._saving, self._changed = threading.Lock(), threading.Condition()
        self._waiting: _Offer | None = None
        self._offered = self._stored = 0
        self._thread: threading.Thread | None = None
        self._closing = self._finished = False
        self._patience, self._patient_since, self._told = PATIENCE_SECONDS, 0.0, 0.0
        working.bucket.gives_up = self._gives_up
        working.await_uploads = self._await_uploads

    @property
    def error(self) -> Exception | None:  # type: ignore[override]
        return self._failure or self._working.lease_error

    def begin(self, state: TrainState, world: World) -> None:
        self._state = state
        self._working.follow(world.on_first(self._working.checkpoint_files))
        self._be_patient(math.inf)
        self._thread = threading.Thread(target=self._upload, name="onward-upload", daemon=True)
        self._thread.start()

    @contextmanager
    def saving(self, world: World) -> Iterator[None]:
        with self._saving:
            world.on_all(self._working.require_all_files)
            yield
            self._working.note_files()
            self._offer(world, self._state.step + 1)

    def finish(self, world: World) -> None:
        with self._saving:
            self._offer(world, None)
        self._be_patient(_LAST_PATIENCE_SECONDS)
        self._await_uploads()
        world.on_all(self.raise_any_error)
        self._finished = True

    def close(self, *, wait: bool = True) -> None:
        with self._changed:
            closed, self._closing = self._closing, True
            self._changed.notify_all()
        if closed:
            return
        if not wait:  # If the store doesn't answer at once, the next job has to wait for the lease.
            (letting_go := threading.Thread(target=self._working.release, daemon=True)).start()
            letting_go.join(1)
            return
        if self._thread is not None:
            self._be_patient(_LAST_PATIENCE_SECONDS)
            self._await_uploads()
            self._be_patient(PATIENCE_SECONDS)
            self._thread.join()
            self._store_the_rest()
        elif self._working.is_filled and self._world.rank == 0:
            with suppress(OnwardError):
                self._working.store_stacks()
        self._working.release()

    def _store_the_rest(self) -> None:
        """How the job ended, and what its loggers have closed."""
        try:
            if self.error is None and self._world.rank == 0:
                self._upload_alone(None)
                self._working.commits.delete_dropped(at_once=True)
                self._working.commits.delete_leftovers(own_too=self._finished)
            if self._finished:
                self._working.free_space()
        except (OnwardError, OSError, KeyError) as error:
            tell(f"The note of how this job ended may not be in {self._working.url}: {error}")

    def _offer(self, world: World, step: int | None) -> None:
        taken: list[Snapshot] = []
        world.on_all(lambda: taken.append(self._working.snapshot(step)))
        with self._changed:
            self._offered += 1
            passed_over, self._waiting = self._waiting, _Offer(self._offered, taken[0])
            self._changed.notify_all()
        if passed_over is not None:
            passed_over.snapshot.discard()

    def _await_uploads(self) -> None:
        with self._saving:
            offered = self._offered
        with self._changed:
            while not self._changed.wait_for(lambda: self._stored >= offered, 0.05):
                if math.isfinite(self._patience):  # Then this wait has a limit of its own.
                    liveness.beat()

    def _upload(self) -> None:
        """Even after an error it takes part in each round, so that no other rank waits for it."""
        if self._world.rank == 0:
            with self._noting_errors():
                self._working.commits.delete_leftovers(own_too=False)
        pause = 0.0
        while (offer := self._next_offer(pause)) is not None or not self._closing:
            if offer is not None:
                self._upload_together(offer)
            elif self._world.rank == 0 and self.error is None:
                with self._noting_errors():
                    self._upload_alone(self._state.step + 1)
            if self._world.rank == 0 and self.error is None:
                with self._noting_errors():
                    self._working.commits.delete_dropped()
            pause = lease_seconds()

    def _next_offer(self, timeout: float | None) -> _Offer | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting is not None or self._closing, timeout)
            offer, self._waiting = self._waiting, None
        return offer

    def _upload_together(self, offer: _Offer) -> None:
        world, own = self._world, []

        def upload() -> Index:
            self.raise_any_error()
            own.append(self._working.upload(offer.snapshot))
            return own[0].files if world.rank else {}

        with self._noting_errors():
            # A rank may have looked just before the next save was offered.
            while (newest := _newest_unless_alike(offer.number, world)) is not None:
                if offer.number < newest and (newer := self._next_offer(None)):
                    offer.snapshot.discard()
                    offer = newer
            self._others = world.gather_on_first(upload)[1:]
            world.on_first(lambda: self._working.commits.commit(own[0], self._others))
        offer.snapshot.discard()
        with self._changed:
            self._stored = offer.number
            self._changed.notify_all()

    def _upload_alone(self, step: int | None) -> None:
        """Between saves, so that `onward status` sees the log and the results."""
        with self._saving:
            if self._waiting is not None:
                return
            snapshot = self._working.snapshot(step)
        try:
            self._working.commits.commit(self._working.upload(snapshot), self._others)
        finally:
            snapshot.discard()

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error

    def _be_patient(self, seconds: float) -> None:
        self._patience, self._patient_since = seconds, time.monotonic()

    def _gives_up(self, seconds: float) -> bool:
        now = time.monotonic()
        is_news = seconds > PATIENCE_SECONDS and self._told < now - seconds
        if is_news and self._patience > PATIENCE_SECONDS:
            self._told = now
            tell(
                f"{self._working.url} can't be reached ({self._working.bucket.trouble}). Onward "
                "keeps trying. Until then, new checkpoints are only on this machine."
            )
        return min(seconds, now - self._patient_since) > self._patience


def _newest_unless_alike(number: int, world: World) -> int | None:
    highest, minus_lowest = world.maxima([number, -number])
    return None if highest == -minus_lowest else highest
