"""The option `--ranks`."""

import os
import sys

from onward.errors import warn


def relaunch_on(ranks: int, *arguments: str) -> None:
    """Become `onward ARGUMENTS` on that many ranks, unless this is one of them or one will do."""
    if ranks > 1 and "RANK" not in os.environ:
        if is_srun_task() and os.environ["SLURM_PROCID"] == "0":
            warn(
                f"Each of srun's tasks starts a job of its own, with {ranks} ranks. For one job, "
                "leave --ranks out and have srun start a task for each rank. If they are meant to "
                "be apart, ONWARD_SRUN=apart silences this."
            )
        # The launcher takes this process's place, so that signals reach it directly.
        os.execv(
            sys.executable, [sys.executable, "-m", "onward.cli.launch", str(ranks), *arguments]
        )


def is_srun_task() -> bool:
    """Whether this process would form one job with others that srun has started."""
    if os.environ.get("SLURM_STEP_NUM_TASKS", "1") == "1" or os.getenv("ONWARD_SRUN") == "apart":
        return False
    from onward.distributed.srun import this_task  # Its package loads torch.

    return this_task() is not None
