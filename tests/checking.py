"""A script with a place for a fault, for `onward check` to find."""

from pathlib import Path
from textwrap import dedent

from onward import audit

SCRIPT = """
import random, sys, time
from pathlib import Path
import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import *
from onward import *
from onward.callbacks import *

class Points:
    def __len__(self):
        return 400
    def noise(self):
        return np.random.randn() + random.random()
    def __getitem__(self, index):
        x = torch.tensor([index / 400, self.noise()], dtype=torch.float32)
        return x, x.sum(0, keepdim=True)

def loss_fn(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])

conf = TrainingConf(max_steps=100_000, batch_size=4, device="cpu")
{seed}
model = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.1), nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
data, validation = Points(), torch.utils.data.Subset(Points(), range(6))
callbacks, loggers, parts = [], [], dict()
{change}
state = TrainState(model, optimizer, **parts)
try:
    Trainer(
        state, loss_fn, data, conf, run_dir="real run", validation=validation,
        callbacks=callbacks, loggers=loggers,
    ).fit()
finally:
    Path("final.txt").write_text("the script went on")
"""


def script(change="", seed="setup(conf)"):
    path = Path("my träin.py")
    path.write_text(SCRIPT.format(change=dedent(change), seed=seed), encoding="utf-8")
    return path


def difference(*args, **kwargs):
    report = audit.check(script(*args, **kwargs))
    assert not report.ok
    return report.difference


def where(found):
    return found.run, found.step, found.kind, found.name
