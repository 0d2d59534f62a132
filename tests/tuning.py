"""A small fine-tuning job, in the form that interruptions.py takes."""

import copy

import torch
from torch import nn

from onward import Callback

BASE = {"0.weight", "0.bias", "2.weight", "2.bias"}
HEAD = {"4.weight", "4.bias"}
BASE_BYTES = 4 * (4 * 128 + 128 + 128 * 128 + 128)


def network():
    """A frozen base and a head that trains."""
    layers = nn.Linear(4, 128), nn.Tanh(), nn.Linear(128, 128), nn.Dropout(0.1), nn.Linear(128, 4)
    model = nn.Sequential(*layers)
    model[:4].requires_grad_(False)
    return model


class Each(Callback):
    """Calls `action(run)` at the end of every step."""

    def __init__(self, action):
        self.action = action

    def on_step_end(self, run):
        self.action(run)


def plain():
    return {"model": network()}


def distilled(rate=0.1):
    """The teacher follows the student through `.data`, which no version counter sees."""
    model = network()
    teacher = copy.deepcopy(model).requires_grad_(False).eval()
    teacher[4].reset_parameters()

    def loss_fn(model, x):
        return (model(x) - x.sin() - teacher(x)).square().mean()

    def follow(run):
        teacher[4].weight.data.lerp_(model[4].weight.data, rate)

    extras = {"teacher": teacher}
    return {"model": model, "extras": extras, "loss_fn": loss_fn, "callbacks": [Each(follow)]}


def state_of(trainer):
    """A copy of the live modules' tensors, by module."""
    modules = {"model": trainer.state.model, **trainer.state.extras}
    return {name: copy.deepcopy(module.state_dict()) for name, module in modules.items()}


def nudge(tensor):
    """The smallest change there is: the last bit of one number, past torch."""
    tensor.data.view(torch.int32).numpy().reshape(-1)[77] ^= 1


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def frozen_files(run_dir):
    return sorted(run_dir.glob("frozen/*"))
