"""From what a user names (files, folders and globs) to a list of files."""

import glob
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from onward.errors import InputError, some

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]

_NUMBERED = re.compile(r"(.*?)(\d+)-of-(\d+)(\..*)")


def find_files(paths: Paths, endings: tuple[str, ...]) -> list[Path]:
    """Absolute paths, in the order given. A folder or a glob adds its files with one of the
    `endings`, sorted by name."""
    entries = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not isinstance(entries, list | tuple):
        raise InputError(
            f"paths must be a file, a folder, a glob or a list of them, not {paths!r}. "
            "Use sorted() on what has no fixed order."
        )
    if not entries:
        raise InputError("The list of paths is empty.")
    files = [file for entry in entries for file in _files_of(entry, endings)]
    if repeated := [file for file, count in Counter(files).items() if count > 1]:
        raise InputError(f"The paths name {some(repeated)} more than once.")
    return files


def _files_of(entry: PathLike, endings: tuple[str, ...]) -> list[Path]:
    if not isinstance(entry, str | os.PathLike) or entry == "":
        raise InputError(f"{entry!r} is not a path.")
    # Links stay as they are, since in a download cache only the link has a telling name.
    path = Path(entry).expanduser()
    if path.is_file():
        return [path.absolute()]
    if path.is_dir():
        names = sorted(name for name in os.listdir(path) if not name.startswith("."))  # noqa: PTH208
        names = [name for name in names if name.lower().endswith(endings)]
        if not names:
            raise InputError(
                f"The folder {path} has no file that ends in {', '.join(endings)}. "
                "For its subfolders, use a glob with **."
            )
        _check_none_is_missing(path, names)
        folder = path.absolute()
        return [folder / name for name in names]
    if not any(sign in str(path) for sign in "*?["):
        raise InputError(f"There is no file or folder {path}.")
    matches = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
    # A glob that matches none of the usual kinds spells out an ending of its own.
    usual = [match for match in matches if match.lower().endswith(endings)]
    if not (chosen := usual or [match for match in matches if Path(match).is_file()]):
        raise InputError(f"No file matches {path}.")
    return [Path(match).absolute() for match in chosen]


def _check_none_is_missing(folder: Path, names: list[str]) -> None:
    """Names such as 00002-of-00016.npy say how many files belong together."""
    series: dict[tuple[str, str, str], set[int]] = {}
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        series.setdefault((match[1], match[3], match[4]), set()).add(int(match[2]))
    for (prefix, total, ending), numbers in series.items():
        if len(numbers) < int(total):
            first = int(max(numbers) == int(total))  # Some tools count from 1.
            missing = next(n for n in range(first, int(total) + 1) if n not in numbers)
            raise InputError(
                f"{folder} has only {len(numbers)} of its {int(total)} files: "
                f"{prefix}{missing:0{len(total)}}-of-{total}{ending} is missing. "
                "To read a part on purpose, name it with a glob."
            )


def short_names(files: list[Path]) -> list[str]:
    """Each file's name, with as many of its folders as tell it from the others."""
    names: dict[Path, str] = {}
    waiting, depth = files, 1
    while waiting:
        tails = ["/".join(file.parts[-depth:]) for file in waiting]
        counts = Counter(tails)
        names |= {f: tail for f, tail in zip(waiting, tails, strict=True) if counts[tail] == 1}
        waiting, depth = [file for file in waiting if file not in names], depth + 1
    return [names[file] for file in files]
