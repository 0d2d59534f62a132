"""Getting a recipe's data from its publisher, once."""

from pathlib import Path

from filelock import FileLock

from onward.errors import InputError, WriteError, needs_extra
from onward.files import cache_folder

with needs_extra("recipes"):
    import pooch
    import requests
    import tqdm  # noqa: F401  (pooch draws its progress bar with it)


def fetch(url: str, sha256: str, filename: str, *, option: str = "data.path") -> Path:
    """The cached file, downloaded first if it is missing or damaged.

    `option` is the config key by which the user can pass a copy instead.
    """
    cache = cache_folder()
    path = cache / filename
    remedy = f"Get it from {url} (SHA-256 {sha256}), and pass it as {option}=path/to/{filename}"
    downloader = pooch.HTTPDownloader(progressbar=True, chunk_size=2**16, timeout=30)
    try:
        # First without the lock, so that a full cache may be read-only.
        if not (path.is_file() and pooch.file_hash(path) == sha256.lower()):
            cache.mkdir(parents=True, exist_ok=True)
            # One rank downloads. The others wait here, and then find the file.
            with FileLock(cache / f".{filename}.lock"):
                pooch.retrieve(url, f"sha256:{sha256}", filename, cache, downloader=downloader)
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


def _cause(error: requests.RequestException) -> str:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"the server answered {error.response.status_code}"
    if isinstance(error, requests.exceptions.SSLError):
        return "the secure connection failed"
    if isinstance(error, requests.ConnectionError | requests.Timeout):
        return "the server can't be reached"
    return "the transfer broke off"
