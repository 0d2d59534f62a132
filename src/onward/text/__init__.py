"""Reading text files as people save them."""

from onward.text.reading import decode_text, read_text

__all__ = ["decode_text", "read_text"]
