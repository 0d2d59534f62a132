"""The option `--ranks`."""

import os
import sys


def relaunch_on(ranks: int, *arguments: str) -> None:
    """Become `onward ARGUMENTS` on that many ranks, unless this is one of them or one will do."""
    if ranks > 1 and "RANK" not in os.environ:
        # The launcher takes this process's place, so that signals reach it directly.
        os.execv(
            sys.executable, [sys.executable, "-m", "onward.cli.launch", str(ranks), *arguments]
        )
