"""One job at a time in a stored run.

Clocks only decide when a job may try to take a run over. That the job before it then can't commit
rests on the conditional write of the head alone.
"""

import math
import os
import secrets
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from onward.errors import CheckpointError, InputError, StorageError, tell
from onward.location import Url
from onward.storage.bucket import Bucket, Conflict, Missing, Version
from onward.storage.head import HEAD, Head, Holder, Seen, read_head
from onward.storage.index import Writer, writer_of
from onward.text.formatting import printable

_DEFAULT_SECONDS = 30.0
_RENEWALS = 6
"""How often the lease is renewed in the time that it lasts, so that a few renewals may fail."""


def lease_seconds() -> float:
    given = os.environ.get("ONWARD_LEASE_SECONDS") or _DEFAULT_SECONDS
    with suppress(ValueError):
        if math.isfinite(seconds := float(given)) and seconds > 0:
            return seconds
    raise InputError(f"ONWARD_LEASE_SECONDS must be a number above 0, not {given!r}.")


class Lease:
    def __init__(self, bucket: Bucket, url: Url) -> None:
        """Take the lease, or raise. From then on a thread renews it."""
        self._bucket, self._url = bucket, url
        self._holder = Holder(secrets.token_hex(8), lease_seconds())
        self._writing, self._released = threading.Lock(), threading.Event()
        self.error: Exception | None = None
        """Why the lease is lost, once it is."""
        self.head, self._version = self._take()
        self.writer = Writer(self.head.run, self.head.job)
        threading.Thread(target=self._keep_renewing, name="onward-lease", daemon=True).start()

    def commit(self, index: str) -> None:
        self._change(index=index)
        if self.head.index != index:
            raise CheckpointError(f"This job has let go of {self._url}.")

    def release(self) -> None:
        """If this fails, the next job only has to wait."""
        with suppress(CheckpointError, StorageError):
            self._change(holder=None)
        self._released.set()

    def _take(self) -> tuple[Head, Version]:
        seen = read_head(self._bucket, self._url)
        if seen is None:
            self._refuse_a_run_without_its_head()
            before = Head(secrets.token_hex(4), 0, None, None)
        else:
            before = seen.head
        now = self._probe(Writer(before.run, before.job))
        if seen is not None:
            seen = self._outwait_holder(seen, now)
            before = seen.head
        head = replace(before, job=before.job + 1, holder=self._holder, writes=before.writes + 1)
        version = self._write(head, None if seen is None else seen.version)
        if version is None:
            raise self._refusal()
        return head, version

    def _refuse_a_run_without_its_head(self) -> None:
        if any(writer_of(it.key) for it in self._bucket.below((self._url / "attempts").key)):
            raise CheckpointError(
                f"{self._url} holds the objects of a run, but not its {HEAD}, and nothing was "
                "changed. Restore that. To start again, delete the rest too, or choose another "
                "run_dir."
            )

    def _probe(self, writer: Writer) -> float:
        """Make sure that the store heeds conditions, as not all do. Returns the store's time."""
        key = (self._url / writer.key_for("probe", self._holder.token)).key
        self._bucket.put(key, b"")
        try:
            for expected in (None, {"e_tag": '"0"', "version": "1"}):
                with suppress(Conflict, Missing):
                    self._bucket.replace(key, b"", expected)
                    raise StorageError(
                        f"The store of {self._url} ignores conditional writes, so two jobs could "
                        "spoil the run. Upgrade it, or use another."
                    )
            return self._bucket.describe(key).modified
        except Missing:  # A live job has cleared it away.
            raise self._refusal() from None
        finally:
            self._bucket.delete([key])

    def _outwait_holder(self, seen: Seen, now: float) -> Seen:
        """The head, once nobody holds it or its holder has been silent for too long."""
        if (holder := seen.head.holder) is None or holder.is_known_dead():
            return seen
        silent = max(0.0, now - seen.modified - 1)  # Stores give whole seconds.
        if (left := holder.seconds - silent) > 0:
            wait = f"Waiting up to {math.ceil(left)} s"
            tell(f"{wait} to see whether the last job in {self._url} is alive.")
        deadline = time.monotonic() + left
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, holder.seconds / _RENEWALS / 5))
            again = read_head(self._bucket, self._url)
            if again is not None and again.head.holder is None:
                return again
            if again is None or again.head != seen.head:
                raise self._refusal()
        return seen

    def _refusal(self) -> CheckpointError:
        return CheckpointError(
            f"Another job{self._rival()} is running in {self._url}. Stop it, or choose another "
            "run_dir."
        )

    def _rival(self) -> str:
        seen = read_head(self._bucket, self._url)
        holder = seen and seen.head.holder
        return printable(f" (process {holder.pid} on {holder.host})") if holder else ""

    def _keep_renewing(self) -> None:
        with suppress(Exception):  # It is in `error`.
            while not self._released.wait(self._holder.seconds / _RENEWALS):
                self._change()

    def _change(self, **changes: Any) -> None:
        with self._writing:
            if self.error is not None:
                raise self.error
            if self.head.holder is None:
                return
            try:
                head = replace(self.head, writes=self.head.writes + 1, **changes)
                if (version := self._write(head, self._version)) is None:
                    raise self._loss()
                self.head, self._version = head, version
            except Exception as error:  # There is no telling any more which version is ours.
                self.error = error
                raise

    def _write(self, head: Head, expected: Version | None) -> Version | None:
        """None if another job has written first."""
        for pause in (0.1, 0.5, 1, 2, 4):
            with suppress(Conflict, Missing):
                return self._bucket.replace((self._url / HEAD).key, head.encode(), expected)
            seen = read_head(self._bucket, self._url)
            if seen is not None and seen.head == head:  # The answer to our own write was lost.
                return seen.version
            if (seen and seen.version) != expected:
                break
            time.sleep(pause)  # It met a write that hasn't landed yet.
        return None

    def _loss(self) -> CheckpointError:
        if read_head(self._bucket, self._url) is None:
            return CheckpointError(f"{self._url} was deleted while this job ran.")
        return CheckpointError(
            f"Another job{self._rival()} has taken over {self._url}, because this one was silent "
            f"for {self._holder.seconds:g} s. This job has saved nothing there since, and ends."
        )
