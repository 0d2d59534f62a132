"""Letting code that reads and writes paths take URLs."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from onward.checkpoint.limits import MAX_HEADER_BYTES
from onward.checkpoint.manifest import MANIFEST
from onward.checkpoint.stats import is_record
from onward.errors import InputError, known_as
from onward.files import writing
from onward.location import Given, as_location
from onward.runfolder.folder import RunFolder
from onward.runfolder.lineage import LINEAGE
from onward.stand_ins import Source, served_by
from onward.storage.bucket import Bucket
from onward.storage.downloads import Downloads, Outdated
from onward.storage.index import Entry
from onward.storage.parallel import in_parallel
from onward.storage.scratch import temporary_scratch
from onward.storage.stored_run import Stored, find

_LOG = "metrics.jsonl"
_ALWAYS = ("config.yaml", LINEAGE)


@dataclass(frozen=True)
class Needs:
    """What a reader wants of a run at once. Its other files are stand-ins."""

    files: tuple[str, ...] = ()
    """Patterns of their names."""
    end_of_log: int = 0
    """How many bytes of the log's end."""
    results: bool = False
    """Whether to have stand-ins for the results, of which there may be very many."""
    weights_only: bool = False
    """Then the other tensors of a checkpoint are neither fetched nor checked, unless read."""
    foreign: bool = False
    """Whether it may be another library's checkpoint, whose readers know of no stand-ins."""
    header_only: bool = False
    """Of a safetensors file that the URL names, the header and the single numbers will do."""


class _Copy(RunFolder):
    def __init__(self, path: Path, stored: Stored) -> None:
        super().__init__(path)
        self._stored = stored

    def is_live(self) -> bool:
        return self._stored.is_live()


@contextmanager
def local_copy(given: Given, needs: Needs = Needs()) -> Iterator[Path]:
    """A path as it is. For a URL, a place that reads like it while the block lasts."""
    with local_run(given, needs) as folder:
        yield folder.path


@contextmanager
def local_run(given: Given, needs: Needs) -> Iterator[RunFolder]:
    if isinstance(url := as_location(given), Path):
        yield RunFolder(url)
        return
    with Bucket(url) as bucket, temporary_scratch() as top:
        for retries in reversed(range(4)):
            stored = find(bucket, url)
            root, downloads = top / str(retries) / stored.url.name[:60], Downloads(bucket, stored)
            try:
                _fill(root, stored, downloads, stored.name_of(url), needs)
                break
            except Outdated:
                if not retries:
                    raise
        source = Source(downloads.replace, "state-*.safetensors" if needs.weights_only else None)
        with served_by(source, root), known_as(root, str(stored.url)):
            yield _Copy(root / stored.name_of(url), stored)


def _fill(root: Path, stored: Stored, downloads: Downloads, asked: str, needs: Needs) -> None:
    index = stored.index
    in_results = [name for name in index if name.startswith("results/")]
    own = [name for name in in_results if asked and f"{name}/".startswith(f"{asked}/")]
    unwanted = set() if needs.results else {*in_results} - {*own}
    downloads.lay_out(root, index.keys() - unwanted)
    if stored.seen is not None:  # It is a run from the moment that a job holds it.
        (root / "attempts").mkdir(parents=True, exist_ok=True)

    names = [name for name in index if _matches(name, (*_ALWAYS, *needs.files))]
    if asked in index and needs.header_only:
        _fetch_header(downloads, index[asked], root / asked)
    elif asked in index:
        names.append(asked)
    elif needs.foreign and MANIFEST not in index:
        inside = own if stored.is_run else index
        names += [name for name in inside if not (needs.weights_only and name == "optimizer.pt")]
    in_parallel(lambda name: downloads.fetch(index[name], root / name), [*{*names}])
    if needs.end_of_log and _LOG in index:
        downloads.fetch(_end_of(index[_LOG], needs.end_of_log), root / _LOG, salvage=True)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _end_of(entry: Entry, size: int) -> Entry:
    """The last pieces, enough for `size` bytes. A reader skips a torn first line."""
    pieces = [*entry.pieces]
    while pieces and sum(piece.size for piece in pieces[1:]) >= size:
        del pieces[0]
    return Entry(tuple(pieces))


def _fetch_header(downloads: Downloads, entry: Entry, path: Path) -> None:
    """The rest of the file is a hole. If it is no safetensors file, its reader says so."""
    with writing(path), path.open("wb") as file:
        file.truncate(entry.size)
        file.write(start := downloads.read(entry, 0, 8))
        if (size := int.from_bytes(start, "little")) > min(entry.size, MAX_HEADER_BYTES):
            return
        file.write(header := downloads.read(entry, 8, 8 + size))
        with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
            for name, tensor in json.loads(header).items():
                if is_record(name):
                    begin = file.seek(8 + size + tensor["data_offsets"][0])
                    file.write(downloads.read(entry, begin, begin + 8))


@contextmanager
def written_to(given: Given) -> Iterator[Path]:
    """A path as it is. For a URL, a place whose file becomes that one object after the block."""
    if isinstance(url := as_location(given), Path):
        yield url
        return
    if not url.parts:
        raise InputError(f"{url} is a bucket. Add the name of the file to write.")
    with Bucket(url) as bucket, temporary_scratch() as top:
        bucket.children(url.key)  # Wrong credentials fail before the work.
        yield top / "file"
        bucket.put_file(url.key, top / "file")
