"""A bucket's objects, with retries for the faults that pass and clear errors for the others."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from itertools import count, starmap
from pathlib import Path
from typing import Any, NamedTuple, Self

from onward.errors import StorageError
from onward.location import Url
from onward.storage.connection import Client, Failure, Reply

PATIENCE_SECONDS = 20.0
_TIMEOUTS = (15, 30, 60, 120, 240, 480)
_LONGEST_PAUSE_SECONDS = 4.0
_PAST_THE_END = 416
_SMALL_BYTES = 2**16
_KEYS_A_DELETE = 1000
_VARIABLES = {
    "s3": "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
}

Version = dict[str, str]
"""Names one content of an object, for a write that must replace just that."""


class Listed(NamedTuple):
    key: str
    size: int
    modified: float
    """By the store's clock."""


class Got(NamedTuple):
    content: bytes
    version: Version
    modified: float


class Missing(Exception):
    """There is no such object."""


class Conflict(Exception):
    """The object isn't as a conditional write expected."""


class Refused(StorageError):
    """The credentials don't allow it."""


class Bucket:
    """Keys are whole paths in the bucket. Any number of threads may make requests at once."""

    def __init__(self, url: Url) -> None:
        self._name, self._variables = str(Url(url.scheme, url.bucket)), _VARIABLES[url.scheme]
        self._client, self._closed = Client(self._name), threading.Event()
        self._levels = {False: 0, True: 0}
        """Which of the timeouts applies, for small requests and for those that move much."""
        self.gives_up: Callable[[float], bool] = lambda seconds: seconds > PATIENCE_SECONDS
        """Whether to stop trying a request that has been failing for that many seconds."""
        self.trouble: Failure | None = None
        """What the latest request failed with, if it is to be tried again."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Other threads' requests end too."""
        self._closed.set()
        self._client.close()

    def get(self, key: str, max_bytes: int) -> Got:
        reply = self._request("get", key, max_bytes=max_bytes)
        (_, size, modified), version = reply.answer
        if size > max_bytes:
            raise StorageError(f"{self._name}/{key} has more than {max_bytes:,} bytes, the limit.")
        return Got(reply.content, version, modified)

    def get_range(self, key: str, start: int, end: int) -> bytes:
        """The result is shorter than asked for if the object ends before `end`."""
        return self._request("get_range", key, start=start, end=end).content

    def describe(self, key: str) -> Listed:
        return Listed(*self._request("head", key).answer)

    def put(self, key: str, content: bytes) -> None:
        self._request("put", key, content)

    def replace(self, key: str, content: bytes, expected: Version | None) -> Version:
        """Write only if the object has that version, or for None if there is none. A Conflict may
        be with this very write, if its first answer was lost."""
        version: Version = self._request("put", key, content, mode=expected or "create").answer
        return version

    def put_file(self, key: str, path: Path) -> None:
        self._request("put_file", key, path=str(path))

    def delete(self, keys: Sequence[str]) -> None:
        for start in range(0, len(keys), _KEYS_A_DELETE):
            batch = keys[start : start + _KEYS_A_DELETE]
            try:
                self._request("delete", batch)
            except Missing:  # Some stores stop at one that is gone already.
                if len(batch) > 1:
                    self.delete(batch[::2])
                    self.delete(batch[1::2])

    def below(self, prefix: str) -> list[Listed]:
        return [*starmap(Listed, self._request("list", prefix).answer)]

    def children(self, prefix: str) -> tuple[list[str], list[Listed]]:
        """The folders and the objects just below it."""
        folders, objects = self._request("children", prefix).answer
        return folders, [*starmap(Listed, objects)]

    def _request(self, verb: str, key: Any, content: bytes = b"", **options: Any) -> Reply:
        began = time.monotonic()
        is_large = verb in ("put_file", "list", "get_range") or len(content) > _SMALL_BYTES
        for tries in count():
            if self._closed.is_set():
                break
            level, sent = self._levels[is_large], time.monotonic()
            reply = self._client.ask(_TIMEOUTS[level], verb, key, content, **options)
            if (failure := reply.failure) is None or failure.status == _PAST_THE_END:
                if level and time.monotonic() - sent < _TIMEOUTS[level - 1] / 2:
                    self._levels[is_large] = level - 1
                self.trouble = None
                return reply
            self._raise_if_lasting(failure, verb)
            self.trouble = failure
            if self.gives_up(seconds := time.monotonic() - began):
                raise StorageError(self._unreachable(failure, seconds))
            if failure.kind == "Timeout":  # The link may just be slow, so later ones get more time.
                self._levels[is_large] = min(level + 1, len(_TIMEOUTS) - 1)
            pause = min(0.05 * 2 ** min(tries, 10), _LONGEST_PAUSE_SECONDS)
            # Not the global generator, which belongs to the training.
            self._closed.wait(pause * random.SystemRandom().uniform(0.5, 1))
        raise StorageError(f"The connection to {self._name} has been closed.")

    def _raise_if_lasting(self, failure: Failure, verb: str) -> None:
        name, check = self._name, f"Check {self._variables}."
        if failure.kind == "NoCredentials":
            return  # The service that hands them out has its outages too.
        if failure.code in ("NoSuchBucket", "ContainerNotFound"):
            raise StorageError(f"The bucket {name} doesn't exist. Create it, or check the URL.")
        if failure.kind == "FileNotFoundError":
            raise Missing
        if failure.kind in ("AlreadyExistsError", "PreconditionError"):
            raise Conflict
        if failure.kind == "BadSettings":
            raise StorageError(f"The settings for {name} are incomplete or invalid. {check}")
        if failure.kind == "WrongRegion":
            raise StorageError(f"The bucket {name} is in another region. Set AWS_REGION.")
        if failure.status in (401, 403) or failure.kind == "PermissionDeniedError":
            action = {"put": "write", "put_file": "write", "delete": "delete"}.get(verb, "read")
            raise Refused(
                f"The credentials for {name} are wrong, or don't allow this job to {action} "
                f"({failure}). {check}"
            )
        passes = failure.status in (408, 409, 429) or failure.code == "RequestTimeout"
        if (400 <= failure.status < 500 and not passes) or failure.status == 501:
            raise StorageError(f"{name} refused a request to {verb} ({failure}). {check}")
        if failure.kind not in ("GenericError", "Timeout", "Died", "JoinError"):
            raise StorageError(f"A request to {verb} in {name} failed ({failure.kind}).")

    def _unreachable(self, failure: Failure, seconds: float) -> str:
        if failure.kind == "NoCredentials":
            return f"There are no credentials for {self._name}. Check {self._variables}."
        return (
            f"{self._name} could not be reached for {seconds:.0f} s ({failure}). Check the "
            f"network, and {self._variables}."
        )
