"""From text files to token files, with a Hugging Face tokenizer."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from onward.checks import whole_number
from onward.data.tokens.corpus import ENDINGS, Piece, Split, read_pieces
from onward.data.tokens.paths import PathLike, Paths, find_files
from onward.data.tokens.shard_writer import OWN_FILE, write_shards
from onward.errors import InputError, needs_extra, some, suggest
from onward.files import draft_of, remove, replace_folder, writing

_BATCH_CHARACTERS, _BATCH_PIECES = 2**20, 2**12


@dataclass(frozen=True)
class Written:
    """What `write_tokens` wrote."""

    tokens: int
    documents: int
    shards: int
    dtype: str
    end_token: int


def write_tokens(
    paths: Paths,
    folder: PathLike,
    tokenizer: Any,
    *,
    field: str = "text",
    split: Split = "file",
    end_token: int | None = None,
    shard_tokens: int = 2**28,
    overwrite: bool = False,
    on_progress: Callable[[int], object] | None = None,
) -> Written:
    """Tokenize text or JSON Lines into a folder of token files, for `Tokens` and `Documents`.

    The folder appears only when it is whole. The result has the numbers of `tokens`, `documents`
    and `shards` that were written, their `dtype`, and the `end_token`.

    Args:
        paths: a file, a folder, a glob, or a list of those. `.jsonl`, `.ndjson` and `.json` are
            JSON Lines, anything else is text, and either may end in `.gz`.
        folder: where to write.
        tokenizer: a tokenizer of transformers, or its name or folder.
        field: which field of a JSON line holds the document.
        split: what a document is in a text file: the "file", a "paragraph" or a "line".
        end_token: the id that follows each document; the tokenizer's `eos_token_id` by default.
        shard_tokens: a shard ends with the document that gives it this many tokens.
        overwrite: replace the token files that were written there before.
        on_progress: is called now and then with the number of tokens so far.
    """
    if split not in get_args(Split):
        raise InputError(f"split can't be {split!r}. {suggest(str(split), get_args(Split))}")
    shard_tokens = whole_number(shard_tokens, "shard_tokens")
    files, folder = find_files(paths, ENDINGS), Path(folder).expanduser().resolve()
    with _sole_writer(folder):
        _check_replaceable(folder, overwrite)
        encoder = _Encoder(_load(tokenizer), end_token)
        pieces = (piece for file in files for piece in read_pieces(file, field, split))
        with replace_folder(folder) as draft:
            encoded = encoder.encode(pieces, on_progress)
            counts = write_shards(draft, encoded, encoder.dtype, encoder.end_token, shard_tokens)
            if not counts:
                raise InputError(f"There is no text in {some(files)}.")
    return Written(
        sum(counts), encoder.documents, len(counts), encoder.dtype.name, encoder.end_token
    )


@contextmanager
def _sole_writer(folder: Path) -> Iterator[None]:
    """Two writers, such as the ranks of one script, would mix their shards in one draft."""
    lock = FileLock(folder.with_name(f".{folder.name}.lock"))
    with writing(folder):
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another process is writing {folder}.") from None
    try:
        yield
    finally:
        try:
            remove(draft_of(folder))
        finally:
            lock.release()


def _check_replaceable(folder: Path, overwrite: bool) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a new folder for the token files.")
    names = sorted(path.name for path in folder.iterdir())
    if others := [name for name in names if not OWN_FILE.fullmatch(name)]:
        raise InputError(f"{folder} holds {some(others)}. Token files need a folder of their own.")
    if names and not overwrite:
        raise InputError(
            f"{folder} has token files already. To replace them, use --overwrite or overwrite=True."
        )


def _load(tokenizer: Any) -> Any:
    if not isinstance(tokenizer, str | os.PathLike):
        if not hasattr(tokenizer, "eos_token_id"):
            raise InputError(
                "tokenizer must be one of transformers, or its name or folder, not a "
                f"{type(tokenizer).__name__}. PreTrainedTokenizerFast(tokenizer_object=...) wraps "
                "one of the tokenizers library."
            )
        return tokenizer
    return load_tokenizer(tokenizer)


def load_tokenizer(name: PathLike, *, option: str = "tokenizer") -> Any:
    """Load a tokenizer of transformers, without running any code that comes with it.

    `name` is its name on the Hugging Face Hub, or a folder. If loading fails, the `InputError`
    tells the user to check the setting called `option`.
    """
    with needs_extra("recipes"):
        from transformers import AutoTokenizer
    name = os.path.expanduser(name)  # noqa: PTH111  (Path would drop a leading "./".)
    try:
        loaded = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"Could not load the tokenizer {name!r}: {cause}. {option} is a name on the Hugging "
            "Face Hub, or a folder that save_pretrained() wrote."
        ) from None
    if len(loaded) <= len(loaded.all_special_ids):  # What is made up when the files are missing.
        raise InputError(f"{name} has no tokenizer. Save it there with save_pretrained().")
    return loaded


class _Encoder:
    def __init__(self, tokenizer: Any, end_token: int | None) -> None:
        self._tokenizer = tokenizer
        end_token = tokenizer.eos_token_id if end_token is None else end_token
        if end_token is None:
            raise InputError(
                "The tokenizer has no eos_token. Give the id that is to end each document, with "
                "--end-token or end_token=."
            )
        largest = max(tokenizer.get_vocab().values())  # Ids may have gaps, so len() won't do.
        self.end_token = whole_number(end_token, "end_token", 0, largest)
        self.dtype = np.dtype("<u2" if largest < 2**16 else "<u4")
        # A model whose tokenizer puts a token before every text was trained to expect it there.
        begin = tokenizer.bos_token_id
        is_added = tokenizer("")["input_ids"][:1] == [begin] and begin != self.end_token
        self._beginning = [begin] if is_added else []
        self.documents = 0

    def encode(
        self, pieces: Iterator[Piece], on_progress: Callable[[int], object] | None
    ) -> Iterator[NDArray[Any]]:
        tokens, is_first = 0, True
        for batch in _batches(pieces):
            encoded = self._tokenizer(
                [piece.text for piece in batch],
                add_special_tokens=False,
                return_attention_mask=False,
                return_token_type_ids=False,
                verbose=False,  # It would warn of every text that is longer than a model's context.
            )
            for piece, ids in zip(batch, encoded["input_ids"], strict=True):
                if is_first:
                    ids = [*self._beginning, *ids]
                if piece.is_last:
                    ids = [*ids, self.end_token]
                is_first = piece.is_last
                tokens += len(ids)
                self.documents += ids.count(self.end_token)
                if ids:
                    yield np.array(ids, self.dtype)
            if on_progress is not None:
                on_progress(tokens)


def _batches(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    batch, characters = [], 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= _BATCH_CHARACTERS or len(batch) == _BATCH_PIECES:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
