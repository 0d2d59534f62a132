"""Reading the documents of text files and JSON Lines, a bounded piece at a time."""

import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

from onward.errors import InputError, suggest

Split = Literal["file", "paragraph", "line"]

_JSON_LINES = (".jsonl", ".ndjson", ".json")
ENDINGS = tuple(ending + packed for ending in (".txt", *_JSON_LINES) for packed in ("", ".gz"))

_PIECE_CHARACTERS = 2**16
# Tokenizers begin a word with the space before it, so a cut there changes no token. Text that has
# no spaces is cut after a line.
_LAST_CUTS = [re.compile(rf".*{cut}", re.DOTALL) for cut in (r"\S(?= \S)", r"\S\n(?=\S)")]
_SURROGATE = re.compile("[\ud800-\udfff]")


class Piece(NamedTuple):
    text: str
    is_last: bool
    """Whether it ends its document."""


def read_pieces(path: Path, field: str, split: Split) -> Iterator[Piece]:
    """The documents of `path`, without the blank ones."""
    documents: Iterator[Iterable[str]]
    if path.name.lower().removesuffix(".gz").endswith(_JSON_LINES):
        documents = ([text] for text in _json_texts(path, field))
    else:
        documents = _text_documents(path, split)
    for document in documents:
        yield from _pieces(document)


def _lines(path: Path, most: int = -1) -> Iterator[tuple[int, str]]:
    """Each line with its number. One of more than `most` characters comes in several parts."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    number = 1
    try:
        # Strict decoding would fail a whole buffer ahead, where the line's number isn't known.
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            while line := file.readline(most):
                if not line.isascii() and _SURROGATE.search(line):
                    raise InputError(f"{path}, line {number}: this is not UTF-8. Save it as UTF-8.")
                if "\0" in line:
                    raise InputError(
                        f"{path}, line {number} has a NUL byte, as binary files and UTF-16 do. "
                        "Save it as UTF-8 text."
                    )
                yield number, line
                number += line.endswith("\n")
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Could not read {path}: {cause}.") from None


def _json_texts(path: Path, field: str) -> Iterator[str]:
    for number, line in _lines(path):
        # Joining files that begin with a byte-order mark leaves those inside.
        if not (line := line.removeprefix("\ufeff")).strip():
            continue
        place = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{place}: this is not JSON ({error.msg}: column {error.pos + 1}). "
                "Each line must be one whole object."
            ) from None
        if not isinstance(record, dict):
            raise InputError(f"{place}: each line must be one object, not {line.strip():.60}.")
        if field not in record:
            raise InputError(f"{place}: there is no field {field!r}. {suggest(field, record)}")
        if not isinstance(text := record[field], str):
            raise InputError(f"{place}: {field!r} must be text, not {json.dumps(text):.60}.")
        if not text.isascii() and _SURROGATE.search(text):
            raise InputError(f"{place}: {field!r} has half of a surrogate pair, which is no text.")
        yield text


def _text_documents(path: Path, split: Split) -> Iterator[Iterable[str]]:
    """Each document's text, in parts. A line or a paragraph lacks its last line break."""
    lines = _lines(path, _PIECE_CHARACTERS)
    if split == "file":
        yield (text for _, text in lines)
    elif split == "line":
        for _, parts in groupby(lines, key=lambda line: line[0]):
            yield (text.removesuffix("\n") for _, text in parts)
    else:
        for is_blank, parts in groupby(_marking_blanks(lines), key=lambda part: part[0]):
            if not is_blank:
                yield _without_last_break(text for _, text in parts)


def _marking_blanks(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[bool, str]]:
    previous = 0
    for number, text in lines:
        yield number != previous and text.isspace(), text  # Not the rest of a long line.
        previous = number


def _without_last_break(parts: Iterable[str]) -> Iterator[str]:
    held = ""
    for part in parts:
        yield held
        held = part
    yield held.removesuffix("\n")


def _pieces(parts: Iterable[str]) -> Iterator[Piece]:
    """One document. A tokenizer takes about a hundred times the memory of the text it is given."""
    text, is_begun = "", False
    for part in parts:
        text += part
        start = 0
        while len(text) - start > _PIECE_CHARACTERS:
            limit = start + _PIECE_CHARACTERS
            cuts = (cut.match(text, start, limit) for cut in _LAST_CUTS)
            stop = next((cut.end() for cut in cuts if cut), limit)
            yield Piece(text[start:stop], is_last=False)
            start, is_begun = stop, True
        text = text[start:]
    if is_begun or text.strip():
        yield Piece(text, is_last=True)
