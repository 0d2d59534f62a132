"""Getting a recipe's data from its publisher, once."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from onward.errors import InputError, WriteError, needs_extra

with needs_extra("recipes"):
    import pooch
    import requests

__all__ = ["fetch"]

_TIMEOUT_SECONDS = 30


def fetch(url: str, sha256: str, filename: str, *, option: str = "data.path") -> Path:
    """The cached file, downloaded first if it is missing or damaged.

    `option` is the config key by which the user can pass a copy instead.
    """
    cache = Path(os.environ.get("ONWARD_CACHE") or pooch.os_cache("onward")).expanduser().absolute()
    path = cache / filename
    remedy = f"Get it from {url} (SHA-256 {sha256}), and pass it as {option}=path/to/{filename}"
    try:
        # First without the lock, so that a full cache may be read-only.
        if not (path.is_file() and pooch.file_hash(path) == sha256.lower()):
            cache.mkdir(parents=True, exist_ok=True)
            # One rank downloads. The others wait here, and then find the file.
            with FileLock(cache / f".{filename}.lock"), _quiet():
                pooch.retrieve(url, f"sha256:{sha256}", filename, cache, downloader=_Download(path))
    except requests.RequestException as error:
        raise InputError(f"Could not download {filename}: {_cause(error)}. {remedy}") from None
    except ValueError:
        raise InputError(
            f"The download of {filename} has the wrong checksum, so it was deleted. "
            f"A proxy may have answered in the publisher's place. {remedy}"
        ) from None
    except OSError as error:
        raise WriteError(
            f"Could not write {path}: {error.strerror or error}. "
            "Set ONWARD_CACHE to another folder."
        ) from error
    return path


class _Download:
    """A downloader for pooch. Its own one draws with tqdm, and counts chunks rather than bytes."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __call__(self, url: str, draft: str, _: object) -> None:
        console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        console.print(f"Downloading {url} to {self._path}")
        with (
            requests.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as response,
            Path(draft).open("wb") as file,
        ):
            response.raise_for_status()
            length = response.headers.get("Content-Length", "")
            columns = BarColumn(), DownloadColumn(), TimeRemainingColumn()
            with Progress(*columns, console=console) as bar:
                task = bar.add_task("", total=int(length) if length.isdecimal() else None)
                for chunk in response.iter_content(2**16):
                    file.write(chunk)
                    bar.update(task, completed=response.raw.tell() or file.tell())


def _cause(error: requests.RequestException) -> str:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"the server answered {error.response.status_code}"
    if isinstance(error, requests.exceptions.SSLError):
        return "the secure connection failed"
    if isinstance(error, requests.ConnectionError | requests.Timeout):
        return "the server can't be reached"
    return "the transfer broke off"


@contextmanager
def _quiet() -> Iterator[None]:
    logger = pooch.get_logger()
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
