"""A job of 20 steps that logs each and saves every tenth. As a script, it has all four loggers,
and kills itself in step 14. With the further argument "media", it logs those too."""

import os
import signal
import sys

import torch

from onward import Callback, Trainer, TrainingConf, TrainState, setup
from onward.loggers import NAMES


class EachStep(Callback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, run):
        self.action(run)


def log_media(run):
    if (step := run.step) % 2 == 0:
        run.log_image("samples/a.b", torch.full((2, 5), step))
        run.log_text("note", f"# <b>{step}</b>\n```\n*é*")
        run.log_histogram("weights", torch.randn(step))


def train(run_dir, loggers, each_step=lambda run: None, lr=0.1, **options):
    options = {"max_steps": 20, "summary_freq": 1, "rec_validation_freq": 4} | options
    conf = TrainingConf(batch_size=4, save_network_freq=10, save_in_background=False, **options)
    setup(conf)
    model, data = torch.nn.Linear(2, 1), torch.randn(16, 2)
    return Trainer(
        TrainState(model, torch.optim.SGD(model.parameters(), lr)),
        lambda model, batch: model(batch).square().mean(),
        data,
        conf,
        run_dir=run_dir,
        validation=data,
        callbacks=[EachStep(each_step)],
        loggers=loggers,
    ).fit()


def until_killed(run):
    if run.step == 14:
        os.kill(os.getpid(), signal.SIGKILL)
    if "media" in sys.argv[2:]:
        log_media(run)


if __name__ == "__main__":
    train(sys.argv[1], [logger() for logger in NAMES.values()], until_killed)
