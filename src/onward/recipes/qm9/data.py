"""From `data.path`, or the publisher, to a training and a validation set."""

import lzma
import re
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from onward.checks import whole_number
from onward.errors import InputError, some, warn
from onward.recipes import download
from onward.recipes.qm9.formats import MAX_BYTES, read_csv, read_npz, read_sdf, read_xyz
from onward.recipes.qm9.molecules import Molecule, check_target
from onward.text import decode_text, read_text

ARCHIVE = (
    "https://ndownloader.figshare.com/files/3195389",
    "3a63848ac80691bdb8d41834b575afad345b9300d7a2db0c38adb7f6eaa8360c",
    "dsgdb9nsd.xyz.tar.bz2",
)
UNCHARACTERIZED = (
    "https://ndownloader.figshare.com/files/3195404",
    "3aa5115d540b356de94791d4a74c3bf1ed91c469ecf52a4f5d7cc0506fe02e24",
    "uncharacterized.txt",
)
_WANTED = "QM9's .tar.bz2 archive, a folder of .xyz files, an .sdf beside its .csv, or an .npz"


def load(conf: Any) -> tuple[list[Molecule], list[Molecule]]:
    """The config's `data` section says what to read and how to split it."""
    target, held_out, limit = check_target(conf.target), conf.held_out, conf.train_size
    if not isinstance(held_out, float) or not 0 < held_out < 1:
        raise InputError(f"data.held_out must be a fraction between 0 and 1, not {held_out!r}.")
    if limit is not None:
        limit = whole_number(limit, "data.train_size", hint=" or null")
    path = download.fetch(*ARCHIVE) if conf.path is None else Path(str(conf.path)).expanduser()
    molecules = read_molecules(path, target)
    left_out = _uncharacterized(conf, path)
    molecules = [molecule for molecule in molecules if molecule.id not in left_out]
    if len(molecules) < 2:
        raise InputError(f"{path} has {len(molecules)} usable molecules; a split needs two.")
    ids = [molecule.id for molecule in molecules]
    if ids == sorted(ids):  # The ids run from small molecules to large ones.
        # The split has a generator of its own, so that every seed is scored on the same molecules.
        molecules = [molecules[i] for i in np.random.RandomState(0).permutation(len(ids))]
    cut = min(max(round(len(ids) * held_out), 1), len(ids) - 1)
    return molecules[:-cut][:limit], molecules[-cut:]


def read_molecules(path: Path, target: str) -> list[Molecule]:
    """An .npz keeps its order. Everything else is sorted by id, however it was packed."""
    if not path.exists():
        raise InputError(f"data.path: {path} doesn't exist. Give {_WANTED}.")
    if _suffix(path) == ".npz":
        molecules = read_npz(path, target)
    else:
        molecules = sorted(_read_texts(path, target), key=lambda molecule: molecule.id)
    if not molecules:
        raise InputError(f"data.path: there are no molecules in {path}. Give {_WANTED}.")
    # A copy could end up on both sides of the split.
    if twice := [n for n, count in Counter(m.id for m in molecules).items() if count > 1]:
        raise InputError(f"{path} has these molecules more than once: {some(twice)}.")
    return molecules


def _read_texts(path: Path, target: str) -> Iterator[Molecule]:
    others: dict[str, dict[str, str]] = {".sdf": {}, ".csv": {}}
    for name, text in _texts(path):
        if _suffix(name) == ".xyz":
            yield from read_xyz(text, name, target)
        else:
            others[_suffix(name)][name] = text
    for name, text in others[".sdf"].items():
        tables = [table for table in others[".csv"] if _stem(table) == _stem(name)]
        if len(tables) != 1:
            raise InputError(f"{name} needs its properties in one {_stem(name)}.csv beside it.")
        yield from read_sdf(text, name, read_csv(others[".csv"][tables[0]], tables[0], target))


def _texts(path: Path) -> Iterator[tuple[str, str]]:
    """The name and the text of each file that `path` stands for."""
    try:
        if path.is_dir():
            files = sorted(path.iterdir())
        elif _suffix(path) in (".sdf", ".csv"):
            pair = (file for file in path.parent.iterdir() if _stem(file) == _stem(path))
            files = [path, *(file for file in pair if _suffix(file) not in (".xyz", _suffix(path)))]
        elif _suffix(path) == ".xyz":
            files = [path]
        else:
            yield from _unpacked(path)
            return
    except (OSError, EOFError, tarfile.TarError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or "it is damaged, or no tar archive"
        raise InputError(f"Could not read {path}: {cause}. Give {_WANTED}.") from None
    for file in filter(_is_data, files):
        yield str(file), read_text(file, max_bytes=MAX_BYTES)


def _unpacked(path: Path) -> Iterator[tuple[str, str]]:
    """In memory, so that no name in the archive decides where anything is written."""
    with tarfile.open(path) as archive:
        total = 0
        for member in archive:
            if (total := total + tarfile.BLOCKSIZE + member.size) > MAX_BYTES:
                raise InputError(f"{path} unpacks to more than {MAX_BYTES:,} bytes, the limit.")
            if member.isfile() and _is_data(member.name) and (file := archive.extractfile(member)):
                name = f"{path}/{member.name}"
                yield name, decode_text(file.read(), name)


def _suffix(name: str | Path) -> str:
    return PurePath(name).suffix.lower()


def _stem(name: str | Path) -> str:
    """The same for gdb9.sdf, gdb9.sdf.csv and gdb9.csv."""
    return re.sub(r"(?i)(\.sdf)?(\.csv)?$", "", PurePath(name).name)


def _is_data(name: str | Path) -> bool:
    # macOS leaves a hidden ._twin beside each file.
    return _suffix(name) in (".xyz", ".sdf", ".csv") and not PurePath(name).name.startswith(".")


def _uncharacterized(conf: Any, path: Path) -> set[int]:
    """The molecules whose relaxed geometry is another molecule's, which papers leave out."""
    url, _, filename = UNCHARACTERIZED
    if conf.uncharacterized is False:
        return set()
    if conf.uncharacterized is not None:
        file = Path(str(conf.uncharacterized)).expanduser()
    elif conf.path is None:
        file = download.fetch(*UNCHARACTERIZED, option="data.uncharacterized")
    else:
        folder = (path if path.is_dir() else path.parent).resolve()
        file = (folder if (folder / filename).is_file() else folder.parent) / filename
        if not file.is_file():
            if _suffix(path) != ".npz":  # Whoever made that has chosen its molecules.
                warn(
                    f"There is no {filename} beside {path}, so QM9's uncharacterised molecules "
                    f"stay in. Get it from {url} and pass it as data.uncharacterized=path/to/"
                    f"{filename}, or keep them with data.uncharacterized=false."
                )
            return set()
    text = read_text(file, max_bytes=MAX_BYTES)
    if not (ids := re.findall(r"^[ \t]*(\d{1,18})(?=[\s,;]|$)", text, re.M)):
        raise InputError(f"{file} lists no molecules: each line should begin with an id.")
    return set(map(int, ids))
