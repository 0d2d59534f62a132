"""The one job that all contenders train: dropout, shuffling, augmentation and a schedule."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from signal import Signals

import torch
import torch.nn.functional as F
from torch import nn

BATCH, STEPS_AN_EPOCH, EPOCHS = 8, 20, 4
STEPS = EPOCHS * STEPS_AN_EPOCH
SAVE_EVERY = 8
SIGNALLED_STEP = 53
"""In the middle of the third epoch, and between the checkpoints of steps 48 and 56."""
GRACE_SECONDS = 3.5
"""How long the signalled step lasts. transformers' Trainer answers a SIGTERM only after 3 s."""

calls = 0
"""The loose variable: it is in no checkpoint, so it starts at 0 again in each process."""


@dataclass(frozen=True)
class Job:
    folder: Path
    augments: bool = True
    workers: int = 0
    ranks: int | None = None
    """Set only where the numbers of ranks are compared."""
    has_loose_state: bool = False
    signal: Signals | None = None
    extra_code: bool = False
    """Whether the script adds code of its own where its library has no option."""

    def loss(self, model, batch):
        global calls
        calls += 1
        if self._count_step() == SIGNALLED_STEP and self.signal:
            os.kill(os.getpid(), self.signal)
            time.sleep(GRACE_SECONDS)
        smoothing = 1 / calls if self.has_loose_state else 0.0
        return F.cross_entropy(model(batch[0]), batch[1], label_smoothing=smoothing)

    def _count_step(self):
        """The count goes on over all starts, so the same command gets its signal only once."""
        with (self.folder / "steps").open("ab") as file:
            file.write(b".")
            return file.tell()

    @property
    def steps_computed(self):
        return (self.folder / "steps").stat().st_size


class Examples:
    def __init__(self, job):
        self.noise = 0.1 if job.augments else 0

    def __len__(self):
        return BATCH * STEPS_AN_EPOCH

    def __getitem__(self, index):
        features = torch.arange(16.0).mul(index).sin()
        if self.noise:
            features += self.noise * torch.randn(16, generator=self.generator(index))
        return features, index % 10

    def generator(self, index):
        """The global one, which torchvision's transforms use too."""
        return torch.default_generator


class ExamplesSeededByEpoch(Examples):
    """Extra code: the noise is a function of the index and of `epoch`, which the script sets."""

    epoch = 0

    def generator(self, index):
        return torch.Generator().manual_seed(self.epoch * len(self) + index)


def make_model():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 10))


def make_optimizer_and_scheduler(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
