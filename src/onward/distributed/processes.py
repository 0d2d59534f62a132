"""How the processes of a job end."""

import os
import signal
import threading
import time

SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)
)


def die_with_parent() -> None:
    """End this process when its parent is gone, so that a kill leaves no part of a job running."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()
