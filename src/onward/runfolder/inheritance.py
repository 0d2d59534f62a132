"""Giving a fork its parent's log and results, as they were at the step where it branches off."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from onward.checkpoint.naming import STEP_NAME
from onward.files import flush_to_disk, remove, replace_file, writing
from onward.runfolder.folder import RunFolder
from onward.runfolder.table import Table
from onward.stand_ins import bring

_BLOCK_BYTES = 2**20


def copy_history(parent: RunFolder | None, child: RunFolder, step: int) -> None:
    """This replaces whatever an earlier try has left. The parent may be live, as it only adds."""
    for path in (child.log, child.results, *child.attempt_paths()):
        remove(path)
    for path in child.store.checkpoints().values():
        remove(path)
    if parent is None:
        return
    # The step's own line comes with its checkpoint.
    if size := parent.log_file.find_cut(step).end:
        replace_file(child.log, _head(parent.log, size))
    results = parent.path / "results"
    for path in _results_up_to(results, step):
        copy = child.results / path.relative_to(results)
        bring(path)
        with writing(copy):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        if copy.suffix == ".csv" and not STEP_NAME.search(str(path.relative_to(results))):
            _cut_table(Table(copy), step)
        flush_to_disk(copy)


def _head(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        for start in range(0, size, _BLOCK_BYTES):
            yield file.read(min(_BLOCK_BYTES, size - start))


def _results_up_to(results: Path, step: int) -> Iterator[Path]:
    def belongs(name: str) -> bool:
        match = STEP_NAME.search(name)
        return not name.startswith(".") and (match is None or int(match[1]) <= step)

    for parent, folders, files in os.walk(results):
        folders[:] = filter(belongs, folders)
        yield from (
            path for name in filter(belongs, files) if (path := Path(parent, name)).is_file()
        )


def _cut_table(table: Table, step: int) -> None:
    if table.read_header() and not (cut := table.find_cut(step + 1)).foreign:
        table.rewind(cut)
