"""How the processes of a job end."""

import os
import signal
import threading
import time

SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)
)
HANG_EXIT_CODE = 124  # as the command `timeout` has it


def die_with_parent(parent: int) -> None:
    """End this process when that parent is gone, so a kill leaves no part of a job running."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
