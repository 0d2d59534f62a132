"""`python -m onward.cli.launch RANKS ARGS...`: run `onward ARGS...` under torchrun, locally."""

import logging
import os
import sys

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import main as torchrun

from onward.cli.restarts import die_with_supervisor
from onward.torchutil import private


def launch(ranks: str, *arguments: str) -> int:
    """The exit code that a single process would have given, without torchrun's traceback."""
    die_with_supervisor()
    options = ["--nnodes=1", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
    options += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options += ["--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1"]
    # By default torchrun kills the ranks 30 s after a signal, whether or not they have saved.
    private.let_ranks_save(int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 600)))
    logging.disable(logging.WARNING)  # It narrates each signal that it passes on.
    try:
        torchrun([*options, "-m", "onward", *arguments])
    except SignalException as error:
        return 128 + int(error.sigval)
    except ChildFailedError as error:
        code = int(error.get_first_failure()[1].exitcode)
        return code if code > 0 else 128 - code
    return 0


if __name__ == "__main__":
    sys.exit(launch(*sys.argv[1:]))
