"""Small files that hold the place of files in object storage, until somebody reads them.

With these, the code that lists, renames and prunes a run's files serves a stored run too. Code that
reads a file which may be one calls `bring` first.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from onward.files import write_file, writing

_MARK = b"Onward's stand-in for a file in object storage. `onward download` fetches a whole run.\n"


@dataclass(frozen=True)
class Source:
    fetch: Callable[[Path], None]
    """Puts the real file in a stand-in's place."""
    can_wait: str | None = None
    """A pattern for a checkpoint's files that stay unfetched, and so unchecked, until opened."""


# Stand-ins count only in folders that this process has made. A stranger's can ask for nothing.
_sources: dict[Path, Source] = {}


@contextmanager
def served_by(source: Source, folder: Path) -> Iterator[None]:
    _sources[folder] = source
    try:
        yield
    finally:
        del _sources[folder]


def write_stand_in(path: Path, note: bytes = b"") -> None:
    """The `note` tells the Source where the file is. Without one, another rank has written it."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, [_MARK, note], flush=False)


def note_in(path: Path) -> bytes | None:
    """None for a real file."""
    with path.open("rb") as file:
        return file.read() if file.read(len(_MARK)) == _MARK else None


def bring(path: Path) -> None:
    """If `path` is a stand-in, fetch its file."""
    if source := _source_of(path):
        source.fetch(path)


def can_wait(path: Path) -> bool:
    source = _source_of(path)
    return source is not None and source.can_wait is not None and path.match(source.can_wait)


def is_stand_in(path: Path) -> bool:
    return _source_of(path) is not None


def _source_of(path: Path) -> Source | None:
    for folder, source in [*_sources.items()]:
        if path.is_relative_to(folder) and path.is_file() and note_in(path) is not None:
            return source
    return None
