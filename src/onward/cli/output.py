"""What all commands have in common as they print."""

import io
import sys


def escape_what_stdout_cannot_encode() -> None:
    """As Python does on standard error. In an ASCII locale, a run's name would raise an error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def print_error(error: BaseException) -> None:
    print("Error:", error, *getattr(error, "__notes__", ()), file=sys.stderr)
