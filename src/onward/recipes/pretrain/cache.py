"""Tokenizing a text once, into a folder that is named after all that its tokens depend on."""

import glob
import hashlib
import sys
import tempfile
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock

from onward.data import write_tokens
from onward.errors import InputError, some
from onward.files import cache_folder, replace_folder, writing
from onward.recipes.pretrain.vocabulary import Vocabulary


def cached(name: str, write: Callable[[Path], None]) -> Path:
    """A folder of the cache, which `write` fills if it is missing. It appears only when whole."""
    folder = cache_folder() / "pretrain" / name
    if not folder.is_dir():  # First without the lock, so that a full cache may be read-only.
        with writing(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            # One rank writes. The others wait here, and then find the folder.
            with FileLock(folder.with_name(f".{name}.lock")):
                if not folder.is_dir():
                    with replace_folder(folder) as draft:
                        write(draft)
    return folder


def tokenized(paths: Any, vocabulary: Vocabulary, **options: Any) -> Path:
    """The token files of the text in `paths`. `options` are those of `write_tokens`."""
    options["end_token"] = vocabulary.end_token
    texts = _digest(named_files(paths))
    with tempfile.TemporaryDirectory() as saved:
        vocabulary.tokenizer.save_pretrained(saved)
        tokenizer = _digest(named_files(saved))
    versions = [version("transformers"), version("tokenizers")]
    key = hashlib.sha256(repr([texts, tokenizer, options, versions]).encode()).hexdigest()

    def write(draft: Path) -> None:
        print(f"Tokenizing {some(named_files(paths), 3)}.", file=sys.stderr, flush=True)
        folder = draft / "tokens"
        write_tokens(paths, folder, vocabulary.tokenizer, **options)
        if _digest(named_files(paths)) != texts:
            raise InputError("Its text changed while it was being tokenized. Start again.")
        # A resume compares the files' names, but only samples of a large file's content.
        content = _digest(sorted(folder.glob("*.npy")))[:16]
        for file in sorted(folder.iterdir()):
            file.rename(folder / f"{content}.{file.name}")

    return cached(key[:32], write) / "tokens"


def named_files(paths: Any) -> list[Path]:
    """Every file that may be read for a file, a folder, a glob or a list of those."""
    files = []
    for entry in paths if isinstance(paths, list) else [paths]:
        if not isinstance(entry, str | Path) or entry == "":
            raise InputError(f"path must be a file, a folder, a glob or a list, not {entry!r}.")
        path = Path(entry).expanduser()
        if path.is_dir():
            found = [file for file in path.iterdir() if not file.name.startswith(".")]
        elif path.exists():
            found = [path]
        else:
            found = [*map(Path, glob.glob(str(path), recursive=True))]  # noqa: PTH207
        if not (found := [file for file in found if file.is_file()]):
            raise InputError(f"There is no file at {path}.")
        files += sorted(found, key=str)
    return files


def _digest(files: Iterable[Path]) -> str:
    """By content, since an edit can keep a file's size and time. Its ending says how it is read."""
    digest = hashlib.sha256()
    for path in files:
        try:
            with path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise InputError(f"Could not read {path}: {error.strerror}.") from None
        digest.update(repr([path.suffixes, content]).encode())
    return digest.hexdigest()
