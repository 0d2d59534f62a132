"""From bytes to text."""

import codecs
from pathlib import Path

from onward.errors import InputError

# UTF-32's mark begins with UTF-16's, so it has to be tried first.
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def decode_text(data: bytes, name: object, *, errors: str = "strict") -> str:
    """Decode `data` as UTF-8, or as its byte-order mark says, with plain newlines as line endings.

    Bytes that can't be decoded raise an `InputError` with `name` and the line, unless `errors`,
    which is as for `bytes.decode`, says otherwise.
    """
    encoding = next((kind for marks, kind in _MARKS if data.startswith(marks)), "utf-8-sig")
    try:
        text = data.decode(encoding, errors)
    except UnicodeDecodeError as error:
        # The error counts from its own copy of the data, which lacks UTF-8's mark.
        before = _with_newlines(error.object[: error.start].decode(encoding, "replace"))
        line, expected = before.count("\n") + 1, encoding.removesuffix("-sig").upper()
        raise InputError(
            f"{name}, line {line}: this is not {expected}. Save it as UTF-8."
        ) from None
    return _with_newlines(text)


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, *, max_bytes: int) -> str:
    """Read a file of at most `max_bytes`, as `decode_text` does. Any problem raises an `InputError`
    that names the file."""
    try:
        if (size := path.stat().st_size) > max_bytes:
            raise InputError(f"{path} has {size:,} bytes; the limit is {max_bytes:,}.")
        return decode_text(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"Could not read {path}: {error.strerror}.") from None
