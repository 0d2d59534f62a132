"""Making uploaded files the run's, and deleting the objects that it no longer needs."""

import time
from collections.abc import Sequence
from contextlib import suppress

from onward.location import Url
from onward.storage.bucket import Bucket, Refused
from onward.storage.index import Index, encode_index, is_saved_state, keys_in, writer_of
from onward.storage.lease import Lease, lease_seconds
from onward.storage.uploads import Uploaded


class Commits:
    """Commits and deletes for a job. Only rank 0 has one.

    A job may be paused at any line here and be replaced. So it deletes only what a commit of its
    own has dropped, and what earlier jobs have left. No later job can need either.
    """

    def __init__(self, bucket: Bucket, url: Url, lease: Lease, index: Index) -> None:
        self._bucket, self._url, self._lease = bucket, url, lease
        self.index = index
        self._needed = self._with_index(keys_in([index]))
        self._dropped: dict[str, float] = {}

    def commit(self, own: Uploaded, others: Sequence[Index]) -> None:
        theirs = {name: entry for index in others for name, entry in index.items()}
        index = own.files | {name: theirs[name] for name in own.elsewhere}
        index |= {name: entry for name, entry in theirs.items() if not is_saved_state(name)}
        if index != self.index or self._lease.head.index is None:
            key = self._lease.writer.key_for("index.json", str(self._lease.head.writes))
            self._bucket.put((self._url / key).key, encode_index(index))
            self._lease.commit(key)
            self.index = index
        # A rank may bring up again any file that it still has.
        needed = self._with_index(keys_in([own.files, *others]))
        self._dropped |= dict.fromkeys(self._needed - needed, time.monotonic())
        self._needed = needed

    def delete_dropped(self, *, at_once: bool = False) -> None:
        """Unless `at_once`, whoever has begun to read them gets some time to finish."""
        until = time.monotonic() - (0 if at_once else lease_seconds())
        keys = [key for key, dropped in self._dropped.items() if dropped <= until]
        self._delete(keys)
        for key in keys:
            del self._dropped[key]

    def delete_leftovers(self, *, own_too: bool) -> None:
        """Delete the objects of uploads that were never committed. `own_too` includes this job's,
        which is safe only once all its ranks have finished uploading."""
        me = self._lease.writer
        last_job = me.job if own_too else me.job - 1
        keys = (self._url.name_of(it.key) for it in self._bucket.below(self._url.key))
        self._delete(
            [
                key
                for key in keys
                if (writer := writer_of(key)) is not None
                and writer.run == me.run
                and writer.job <= last_job
                and key not in self._needed
                and key not in self._dropped
            ]
        )

    def _delete(self, keys: Sequence[str]) -> None:
        with suppress(Refused):  # A bucket may keep its objects for a time. No result needs this.
            self._bucket.delete([(self._url / key).key for key in keys if key not in self._needed])

    def _with_index(self, keys: set[str]) -> set[str]:
        return keys | {*filter(None, [self._lease.head.index])}
