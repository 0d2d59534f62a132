"""Several runs at once: finding them, naming them, and telling their settings apart."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from onward.errors import InputError
from onward.location import Given, Location, Url, as_location
from onward.runfolder.folder import RunFolder
from onward.storage.bucket import Bucket
from onward.storage.stored_run import runs_below

MAX_DEPTH, MAX_FOLDERS = 4, 100_000
_DESCRIBED = "optimizer_settings."


def _is_run(path: Path) -> bool:
    """A folder that can't be looked into counts, so that it is reported and not passed over."""
    try:
        return path.is_dir() and RunFolder(path).exists()
    except OSError:
        return True


def holds_runs(given: Given) -> bool:
    """Whether it is no run itself, but has some below it, as a sweep's folder does."""
    place = as_location(given)
    return next(_runs_at(place), place) != place


def find_runs(places: Iterable[Given]) -> list[Location]:
    """Each place, or the runs below it, once. One without any stays, for its reader to refuse."""
    found: dict[str, Location] = {}
    for place in map(as_location, places):
        top = place if isinstance(place, Url) else Path(os.path.abspath(place))  # noqa: PTH100
        for run in sorted(_runs_at(top), key=in_natural_order) or [top]:
            found.setdefault(str(run) if isinstance(run, Url) else os.path.realpath(run), run)
    return [*found.values()]


def _runs_at(top: Location) -> Iterator[Location]:
    if isinstance(top, Path):
        return _runs_below(top)
    with Bucket(top) as bucket:
        return iter(runs_below(bucket, top, MAX_DEPTH))


def _runs_below(top: Path) -> Iterator[Path]:
    pending = [(top, 0)]
    for path, depth in pending:
        if _is_run(path):
            yield path
        elif depth < MAX_DEPTH:
            with suppress(OSError), os.scandir(path) as entries:
                inside = (e for e in entries if not e.name.startswith(".") and e.is_dir())
                pending += [(Path(entry), depth + 1) for entry in inside]
        if len(pending) > MAX_FOLDERS:
            raise InputError(
                f"{top} holds more than {MAX_FOLDERS:,} folders. Name the runs, or a folder "
                "nearer to them."
            )


def in_natural_order(name: object) -> list[Any]:
    """A key for sorting that puts "seed-2" before "seed-10"."""
    parts = re.split(r"([0-9]{1,18})", str(name))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def short_names(places: Sequence[Location]) -> list[str]:
    """The shortest endings of the paths that tell them apart."""
    paths, length = [Path(str(place)) for place in places], 1
    while len(names := {path.parts[-length:]: None for path in paths}) < len(paths):
        length += 1
    return [Path(*parts).as_posix() for parts in names]


def spell(value: Any) -> str:
    """As YAML would, so that the text "1" and the number 1 look as different as they are."""
    return json.dumps(value, ensure_ascii=False, default=str)


def differing_keys(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """The settings that not all runs have alike, but for the run folder."""
    keys = dict.fromkeys(key for run in settings for key in run if key != "run_dir")
    return [
        key
        for key in keys
        if len({spell(run[key]) if key in run else None for run in settings}) > 1
    ]


def without_repeats(keys: Sequence[str], settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """`keys`, less those of `optimizer_settings` that only repeat another of them in every run.

    A YAML job's `optimizer.lr` is there again. A script's rate is only there.
    """

    def column(key: str) -> tuple[str, list[Any]]:
        return key.rpartition(".")[2], [run.get(key) for run in settings]

    given = [column(key) for key in keys if not key.startswith(_DESCRIBED)]
    return [key for key in keys if not (key.startswith(_DESCRIBED) and column(key) in given)]
