"""Finding what a URL names: a run that a job has stored, or objects that another tool put there."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from onward.checkpoint.manifest import MANIFEST
from onward.errors import CheckpointError
from onward.location import Url
from onward.storage.bucket import Bucket, Listed, Missing, Refused
from onward.storage.head import HEAD, Seen, read_head
from onward.storage.index import MAX_INDEX_BYTES, Entry, Index, Piece, decode_index, writer_of

_MAX_FOLDERS = 10_000


@dataclass(frozen=True)
class Stored:
    """Files at one moment. Their names and keys are relative to `url`."""

    url: Url
    index: Index
    seen: Seen | None = None
    """None for plain objects."""

    def has(self, url: Url) -> bool:
        """Whether it is one of the files, or a folder with some."""
        name = self.name_of(url)
        return not name or name in self.index or any(f.startswith(f"{name}/") for f in self.index)

    def name_of(self, url: Url) -> str:
        return self.url.name_of(url.key)

    @property
    def is_run(self) -> bool:
        return self.seen is not None or _is_run(self.index)

    def is_live(self) -> bool:
        """By this machine's clock, since a reader can't ask the store for its time."""
        if self.seen is None or (holder := self.seen.head.holder) is None:
            return False
        return time.time() - self.seen.modified < holder.seconds + 1 and not holder.is_known_dead()


def read_run(bucket: Bucket, url: Url) -> Stored | None:
    """The run that a job has stored at just that URL."""
    seen = read_head(bucket, url)
    while seen is not None:
        with suppress(Missing):
            return Stored(url, read_index(bucket, url, seen.head.index), seen)
        before, seen = seen, read_head(bucket, url)  # Its job may have just replaced the index.
        if seen is not None and seen.head.index == before.head.index:
            raise lost_index(url, seen.head.index, "is missing")
    return None


def read_index(bucket: Bucket, url: Url, key: str | None) -> Index:
    """Before its first commit, a run consists of any run folder that was copied there."""
    if key is None:
        return _copied_run(bucket, url)
    try:
        return decode_index(bucket.get((url / key).key, MAX_INDEX_BYTES).content)
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        raise lost_index(url, key, "is damaged") from None


def lost_index(url: Url, key: str | None, problem: str) -> CheckpointError:
    return CheckpointError(
        f"The list of the files in {url}, {key!r}, {problem}, and nothing was changed. Restore "
        "it, or choose another run_dir."
    )


def find(bucket: Bucket, url: Url) -> Stored:
    """The run that `url` is or lies in. Otherwise its object, or those just below it."""
    if (run := _enclosing_run(bucket, url)) is not None and run.has(url):
        return run
    for root in _candidates(url):
        if (copied := Stored(root, _copied_run(bucket, root))).is_run and copied.has(url):
            return copied
    files = _plain(url, bucket.children(url.key)[1])
    if MANIFEST in files:  # A checkpoint that stands alone has its frozen files inside.
        files = _plain(url, bucket.below(url.key))
    if not files and url.parts:
        with suppress(Missing):
            return _single(bucket, url)
    return Stored(url, files)


def _single(bucket: Bucket, url: Url) -> Stored:
    return Stored(url.parent, _plain(url.parent, [bucket.describe(url.key)]))


def _enclosing_run(bucket: Bucket, url: Url) -> Stored | None:
    run = read_run(bucket, url)
    with suppress(Refused):  # The credentials may be good for the URL alone.
        while run is None and url.parts:
            run = read_run(bucket, url := url.parent)
    return run


def _candidates(url: Url) -> list[Url]:
    """Where the run folder would be."""
    ending = url.parts[-3:]
    if "checkpoints" in ending:
        inside = ending[::-1].index("checkpoints") + 1
        return [url, Url(url.scheme, url.bucket, url.parts[:-inside])]
    return [url, url.parent] if url.name == "config.yaml" else [url]


def _copied_run(bucket: Bucket, url: Url) -> Index:
    """Only a look at two folders comes first, since the URL may be that of a whole bucket."""
    signs = (it for name in ("attempts", "checkpoints") for it in bucket.below((url / name).key))
    return _plain(url, bucket.below(url.key)) if _is_run(_plain(url, signs)) else {}


def _is_run(files: Index) -> bool:
    return any(
        name.startswith("attempts/") or (name.startswith("checkpoints/") and MANIFEST in name)
        for name in files
    )


def _plain(url: Url, objects: Iterable[Listed]) -> Index:
    named = ((url.name_of(it.key), it.size) for it in objects)
    files = {name: size for name, size in named if name != HEAD and not writer_of(name)}
    # Some tools mark a folder with an empty object of its name.
    folders = {name[:at] for name in files for at, letter in enumerate(name) if letter == "/"}
    return {
        name: Entry((Piece(name, size, ""),))
        for name, size in files.items()
        if name and name not in folders and name != ".lock"
    }


def runs_below(bucket: Bucket, top: Url, max_depth: int) -> list[Url]:
    """`top` if it is a run, and otherwise those in the folders below it."""
    found, pending = [], [(top, 0)]
    for url, depth in pending:
        folders, objects = bucket.children(url.key)
        names = [key.rpartition("/")[2] for key in folders]
        if "attempts" in names or any(it.key == (url / HEAD).key for it in objects):
            found.append(url)
        elif depth < max_depth:
            pending += [(url / name, depth + 1) for name in names if not name.startswith(".")]
        if len(pending) > _MAX_FOLDERS:
            raise CheckpointError(
                f"{top} holds more than {_MAX_FOLDERS:,} folders. Name the runs, or a folder "
                "nearer to them."
            )
    return found
