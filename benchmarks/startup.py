"""The time until something happens."""

import subprocess
import sys
import time
from statistics import median

import torch
from torch import nn

from benchmarks.measure import in_fresh_process, megabytes, quietly
from onward import Trainer, TrainingConf, TrainState


def time_to_first_batch(step, device):
    marks = []

    def loss_fn(model, batch):
        marks.append((time.perf_counter(), megabytes("VmHWM")))
        return model.weight.sum()

    def fit(length, step):
        model = nn.Linear(1, 1)
        state = TrainState(model, torch.optim.SGD(model.parameters()), step)
        marks[:] = [(time.perf_counter(), megabytes("VmHWM"))]
        with quietly():
            conf = TrainingConf(max_steps=step + 1, device=device)
            Trainer(state, loss_fn, range(length), conf).fit()

    fit(10, 0)  # loads whatever torch loads late
    fit(10**9, step)
    return marks[1][0] - marks[0][0], marks[1][1] - marks[0][1]


def first_batch(options):
    for step in (0, 10**7):
        seconds, memory = in_fresh_process(time_to_first_batch, step, options.device)
        print(f"at step {step:10,} of 10^9 examples  {1e3 * seconds:6.1f} ms  {memory:5.1f} MB")


def imports(options):
    def printed(code):
        return float(subprocess.check_output([sys.executable, "-c", code]))

    def help_time():
        started = time.perf_counter()
        subprocess.check_output([sys.executable, "-m", "onward", "--help"])
        return time.perf_counter() - started

    timed = "import time, torch; t = time.perf_counter(); {}; print(time.perf_counter() - t)"
    for statement in (
        "import onward",
        "from onward import Trainer, TrainingConf, TrainState, setup",
    ):
        seconds = median(printed(timed.format(statement)) for _ in range(5))
        print(f"{statement:60} {seconds:.3f} s after torch")
    print(f"{'onward --help':60} {median(help_time() for _ in range(options.rounds)):.3f} s")
