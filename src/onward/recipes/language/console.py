"""Showing a model's text."""

import re
import sys

from onward.generation import Chunk, Request

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def opening(request: Request, first: Chunk) -> str:
    """What to show before a sample: its prompt, which has a line to itself before a reply."""
    return request.prompt + ("\n" if first.is_reply else "")


def printable(text: str) -> str:
    """`text`, with escapes for what standard output can't encode and what a terminal would obey."""
    if sys.stdout is not None and sys.stdout.isatty():
        text = _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
