"""The error for text that can't be decoded names the right line and encoding."""

import codecs

import pytest

from onward.errors import InputError
from onward.text import decode_text

LONE_SURROGATE = b"\x00\xd8a\x00"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a\nb\n\xe9", "line 3: this is not UTF-8"),
        (b"a\r\nb\r\xe9", "line 3: this is not UTF-8"),
        (codecs.BOM_UTF8 + b"a\nb\n\xe9", "line 3: this is not UTF-8"),
        # One byte of the first character is that of a newline.
        (
            codecs.BOM_UTF16_LE + "\u010a\n".encode("utf-16-le") + LONE_SURROGATE,
            "line 2: this is not UTF-16",
        ),
    ],
)
def test_the_error_names_the_line(data, message):
    with pytest.raises(InputError, match=f"notes.txt, {message}"):
        decode_text(data, "notes.txt")
