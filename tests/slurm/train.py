"""`python train.py RUN_DIR`: the toy job. With WAIT set, its first start waits for a signal."""

import os
import signal
import sys
from pathlib import Path

import toy

arrived, notes = os.pipe()
os.set_blocking(notes, False)
signal.set_wakeup_fd(notes)


def wait(run):
    if "WAIT" in os.environ and "SLURM_RESTART_COUNT" not in os.environ:
        Path(f"{sys.argv[1]}.waits").touch()
        os.read(arrived, 1)


toy.job(sys.argv[1], callbacks=[toy.At(7, wait)]).fit()
