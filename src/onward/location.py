"""Where a run or a file is: a path, or a URL in object storage."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from onward.errors import InputError

_SCHEMES = ("s3", "gs", "az")
# A scheme of one letter would be a Windows drive. fsspec chains schemes with "::".
_SCHEME = r"[A-Za-z][\w+.-]+(?:::[\w+.-]+)*"
_MAX_BYTES = 512  # A key may have 1,024, and a run's files add theirs.


@dataclass(frozen=True)
class Url:
    scheme: str
    bucket: str
    parts: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "/".join([f"{self.scheme}://{self.bucket}", *self.parts])

    def __truediv__(self, name: str) -> Self:
        return replace(self, parts=(*self.parts, *name.split("/")))

    @property
    def key(self) -> str:
        return "/".join(self.parts)

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else self.bucket

    @property
    def parent(self) -> Self:
        return replace(self, parts=self.parts[:-1])

    def name_of(self, key: str) -> str:
        """The rest of a key that lies below this URL."""
        return "/".join(key.split("/")[len(self.parts) :])

    def is_relative_to(self, other: "Url") -> bool:
        return replace(self, parts=self.parts[: len(other.parts)]) == other


Location = Path | Url
Given = str | os.PathLike[str] | Url


def as_location(given: Given) -> Location:
    if isinstance(given, Url):
        return given
    # A Path has made one slash of the two.
    slashes = "//" if isinstance(given, str) else "/"
    if match := re.fullmatch(f"({_SCHEME}):{slashes}(.*)", os.fspath(given), re.DOTALL):
        return _as_url(match[1].lower(), match[2])
    return Path(given).expanduser()


def as_absolute(given: Given) -> Location:
    location = as_location(given)
    return location.absolute() if isinstance(location, Path) else location


def as_path(given: Given, what: str) -> Path:
    """`what` is the argument or function that can't take a URL."""
    if isinstance(location := as_location(given), Url):
        raise InputError(f"{what} takes a path on this machine, and {location} is a URL.")
    return location


def _as_url(scheme: str, rest: str) -> Url:
    """No refusal repeats the URL, since it may hold a secret."""
    if scheme not in _SCHEMES:
        raise InputError(
            f"Onward can't use a URL that begins with {scheme}://. Give a path, or a URL that "
            "begins with s3://, gs:// or az://."
        )
    bucket, _, key = rest.partition("/")
    if "@" in bucket or ":" in bucket or "?" in rest:
        raise InputError(
            f"A URL must be just {scheme}://BUCKET/PATH, since it is written to the config and "
            "the console. Give credentials and the endpoint in the provider's environment "
            "variables."
        )
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", bucket):
        raise InputError(f"The URL names no bucket. Write it as {scheme}://BUCKET/PATH.")
    parts = tuple(filter(None, key.split("/")))
    if {".", ".."} & {*parts} or not key.isprintable() or len(key.encode()) > _MAX_BYTES:
        raise InputError(
            f'The path in {scheme}://{bucket} must be printable, without "." or ".." as a part, '
            f"and at most {_MAX_BYTES} bytes long."
        )
    return Url(scheme, bucket, parts)
