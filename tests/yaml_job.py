"""A small YAML job with its code, as a fixture."""

from pathlib import Path

import pytest

CODE = """
import torch
from torch import nn
from onward import Callback

RATE = 0.1

class Net(nn.Sequential):
    def __init__(self, width, activation=None):
        super().__init__(nn.Linear(3, width), activation or nn.Tanh(), nn.Linear(width, 1))

def points(count, seed=0):
    x = torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))
    return torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))

def loss_fn(model, batch, scale=1.0):
    return scale * nn.functional.mse_loss(model(batch[0]), batch[1])

def make_loss(scale):
    return lambda model, batch: loss_fn(model, batch, scale)

def unreduced(model, batch):
    return model(batch[0])

def broken(width):
    return 1 / 0

class Tag(Callback):
    def __init__(self, value):
        self.value = value
    def on_step_end(self, run):
        run.log(tag=self.value)
"""

JOB = """\
# Régression
model:
  _target_: mine.Net
  width: 8
optimizer:
  _target_: torch.optim.SGD
  lr: 1e-3
loss: mine.loss_fn
data:
  _target_: mine.points
  count: 40
training:
  max_steps: 6
  batch_size: 8
  summary_freq: 2
  device: cpu
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A user's YAML job beside its code, seen from another, empty folder."""
    folder = tmp_path / "mon projet (été)"
    folder.mkdir()
    (folder / "mine.py").write_text(CODE)
    (folder / "lacking.py").write_text("import a_package_that_is_not_installed")
    (folder / "job.yaml").write_text(JOB, encoding="utf-8")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    return Path(folder / "job.yaml")
