"""Showing a text anew every few seconds, until Ctrl-C."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from rich.console import Console
from rich.live import Live
from rich.text import Text

from onward.errors import OnwardError
from onward.text.formatting import printable


def keep_showing(read: Callable[[], str], seconds: float, *, for_a_program: bool) -> None:
    """A terminal shows the newest text in place of the last. Anything else gets each in turn."""
    console = Console()
    with suppress(KeyboardInterrupt):
        texts = _texts(read, seconds, forgiving=not for_a_program)
        if for_a_program or not console.is_terminal or console.is_dumb_terminal:
            for text in texts:
                print(text, end="\n" if for_a_program else "\n\n", flush=True)
        else:
            with Live(console=console, auto_refresh=False) as live:
                for text in texts:
                    live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)


def _texts(read: Callable[[], str], seconds: float, *, forgiving: bool) -> Iterator[str]:
    """An error at first is the user's mistake. A later one may pass, as a network's outage does."""
    yield read()
    while True:
        time.sleep(seconds)
        try:
            yield read()
        except OnwardError as error:
            if not forgiving:
                raise
            yield printable(f"Error: {error}")
