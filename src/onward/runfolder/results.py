"""`results/`: files that belong to a step by their name."""

import os
from collections.abc import Iterator
from pathlib import Path

from onward.checkpoint.naming import STEP_NAME, step_name
from onward.errors import InputError


def result_path(results: Path, name: str, step: int) -> Path:
    """Where a step's result goes: "samples.txt" becomes results/samples/step-N.txt."""
    given = Path(name)
    if given.is_absolute() or ".." in given.parts or not given.stem:
        raise InputError(
            f'A result\'s name is a path inside results/, such as "samples.txt", not {name!r}.'
        )
    return results / given.with_suffix("") / (step_name(step) + given.suffix)


def results_after(results: Path, step: int) -> dict[Path, int]:
    """The files and folders of later steps, with their steps. A folder stands for its content."""
    found = {}
    for parent, folders, files in os.walk(results):
        for name in [*folders, *files]:
            if (match := STEP_NAME.search(name)) and int(match[1]) > step:
                found[Path(parent, name)] = int(match[1])
        folders[:] = [name for name in folders if Path(parent, name) not in found]
    return found


def results_of_no_step(results: Path) -> Iterator[Path]:
    """The files that a run rewrites as it goes, such as a monitor's table."""
    for path in results.rglob("*"):
        if path.is_file() and not STEP_NAME.search(str(path.relative_to(results))):
            yield path
