"""Logged images, texts and histograms, and their files in `results/`."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from onward.checkpoint.naming import STEP_NAME, step_name
from onward.errors import InputError

Kind = Literal["image", "text", "histogram"]
SUFFIXES: dict[Kind, str] = {"image": ".png", "text": ".txt", "histogram": ".json"}
MAX_NAME_BYTES = 200  # Some tools make a file's name of it, and add to that.


@dataclass(frozen=True)
class Media:
    """What a callback gave to `run.log_image`, `run.log_text` or `run.log_histogram`."""

    kind: Kind
    name: str
    content: bytes
    """That of its file: PNG, UTF-8 or JSON."""


class MediaFile(NamedTuple):
    step: int
    kind: Kind
    name: str


def check_name(kind: Kind, name: object) -> None:
    """A name is a path, from which a logger that is added later must get the same name back."""
    if not isinstance(name, str):
        raise InputError(f"run.log_{kind} takes a name first, not {type(name).__name__}.")
    if {"", ".", ".."} & {*name.split("/")} or "\\" in name or not name.isprintable():
        problem = 'is no path inside results/. Use a name such as "samples" or "weights/0.bias"'
    elif len(name.encode()) > MAX_NAME_BYTES:
        problem = f"has more than {MAX_NAME_BYTES} bytes, the limit"
    elif STEP_NAME.search(name):
        problem = "holds a step. Leave that out: Onward adds the step"
    else:
        return
    raise InputError(f"The {kind}'s name {name[:MAX_NAME_BYTES]!r} {problem}.")


def folder_of(kind: Kind) -> str:
    return f"{kind}s"


def media_path(results: Path, step: int, kind: Kind, name: str) -> Path:
    """The image "a/b.c" goes to results/images/a/b.c/step-N.png."""
    return results / folder_of(kind) / name / (step_name(step) + SUFFIXES[kind])


def list_media(results: Path) -> list[MediaFile]:
    """In the order of their steps."""
    found = []
    for kind, suffix in SUFFIXES.items():
        root = results / folder_of(kind)
        for parent, _, files in os.walk(root):
            name = Path(parent).relative_to(root).as_posix()
            stems = (file.removesuffix(suffix) for file in files if file.endswith(suffix))
            for match in filter(None, map(STEP_NAME.fullmatch, stems)):
                found.append(MediaFile(int(match[1]), kind, name))
    return sorted(file for file in found if file.name != ".")


def read_media(results: Path, files: Iterable[MediaFile]) -> Iterator[Media]:
    for file in files:
        with suppress(FileNotFoundError):  # People delete old pictures to make room.
            yield Media(file.kind, file.name, media_path(results, *file).read_bytes())
