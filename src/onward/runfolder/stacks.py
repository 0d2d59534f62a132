"""`stacks/`: where each rank of a stalled job stood, in the words of Python's faulthandler."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple

from onward.files import remove

_MAX_BYTES = 2**20
_MOST_FRAMES = 100
"""faulthandler cuts a stack off there. Only the training is likely to go that deep."""
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_LIBRARY = re.compile(r"^<frozen|/(site|dist)-packages/|/lib/python3|/src/onward/")
_ROOTS = {("trainer.py", "fit"), ("worker.py", "_worker_loop")}
_ACTIVITIES = {
    "onward/distributed/": "waiting for other ranks",
    "onward/step/reduction.py": "waiting for other ranks",
    "onward/step/": "in a step",
    "onward/data/": "waiting for data",
    "onward/checkpoint/": "reading or writing a checkpoint",
    "onward/loggers/": "in a logger",
    "onward/fit/evaluation.py": "validating",
}


class _Frame(NamedTuple):
    file: str
    line: str
    function: str


def stacks_folder(run_dir: Path, start: int) -> Path:
    return run_dir / "stacks" / f"{start:06d}"


def stacks_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank:05d}.txt"


def stalled_starts(run_dir: Path) -> dict[int, Path]:
    """The folders with stacks, by the number of their start. Empty files mean nothing."""
    found = {}
    for folder in _folders(run_dir):
        with suppress(FileNotFoundError):  # Its job has just ended.
            if any(file.stat().st_size for file in _files(folder)):
                found[int(folder.name)] = folder
    return found


def remove_unused(run_dir: Path) -> None:
    """A kill leaves the files that were opened for a stall."""
    for folder in {*_folders(run_dir)} - {*stalled_starts(run_dir).values()}:
        remove(folder)


def _folders(run_dir: Path) -> list[Path]:
    return [*run_dir.glob("stacks/" + "[0-9]" * 6)]


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("rank-?????.txt") if path.stem[5:].isdecimal())


def where_it_stalled(folder: Path) -> str:
    """The job's own code is the likeliest cause, so a rank that is in some comes first."""
    in_own_code, waiting, silent = [], [], []
    for path in _files(folder):
        rank = f"rank {int(path.stem[5:])}"
        with path.open("rb") as file:
            text = file.read(_MAX_BYTES).decode(errors="replace")
        if not text:
            silent.append(f"{rank} didn't answer")
        for whose, frames in _threads(text):
            if own := next((it for it in frames if not _LIBRARY.search(it.file)), None):
                place = f"{own.function} ({PurePath(own.file).name}:{own.line})"
                in_own_code.append(f"{whose}{rank} in {place}")
            elif not whose:
                waiting.append(f"{rank} {_activity(frames)}")
    return "; ".join([*dict.fromkeys([*silent, *in_own_code] or waiting)][:3]) or "no progress"


def _threads(text: str) -> Iterator[tuple[str, list[_Frame]]]:
    """The threads that train or load, each with its frames inside that, the innermost first."""
    for number, process in enumerate(re.split(r"^Process [0-9]+:$", text, flags=re.MULTILINE)):
        whose = "a data worker of " if number else ""
        for thread in re.split(r"^(?:Current t|T)hread 0x", process, flags=re.MULTILINE):
            frames = [_Frame(*match) for match in _FRAME.findall(thread)]
            depth = next((at for at, frame in enumerate(frames) if _is_root(frame)), None)
            if depth is not None or len(frames) >= _MOST_FRAMES:
                yield whose, frames[:depth]


def _is_root(frame: _Frame) -> bool:
    is_named_so = (PurePath(frame.file).name, frame.function) in _ROOTS
    return is_named_so and _LIBRARY.search(frame.file) is not None


def _activity(frames: list[_Frame]) -> str:
    found = (what for it in frames for part, what in _ACTIVITIES.items() if part in it.file)
    return next(found, "in the loop")
