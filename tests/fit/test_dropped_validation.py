"""A validation that a signal cuts short leaves no trace in what is saved."""

import pytest
import support
import torch
from interruptions import assert_resumes_exactly, interrupt
from torch import nn

from onward import Callback


class Swapping(Callback):
    """Validates other weights, as people do with SWA."""

    def on_validation_start(self, run):
        self.kept = run.state.model.weight.detach().clone()
        run.state.model.weight.detach().mul_(0.5)

    def on_validation_end(self, run, metrics):
        run.state.model.weight.detach().copy_(self.kept)


class Counting(Callback):
    batches = 0

    def on_validation_step(self, run, batch, outputs):
        self.batches += 1
        run.log(batches=self.batches)
        run.state.optimizer.param_groups[0]["lr"] *= 0.99
        run.state.optimizer.state[run.state.model.bias]["exp_avg"].mul_(0.9)

    def on_checkpoint_save(self, run, checkpoint):
        checkpoint["batches"] = self.batches

    def on_checkpoint_load(self, run, checkpoint):
        self.batches = checkpoint["batches"]


def observing():
    return {"model": nn.Sequential(nn.Linear(4, 4), torch.ao.quantization.FakeQuantize())}


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize(
    "build", [lambda: {"callbacks": [Swapping()]}, lambda: {"callbacks": [Counting()]}, observing]
)
def test_whatever_it_changed(tmp_path, build, background):
    assert_resumes_exactly(tmp_path, build, save_in_background=background)


@pytest.mark.parametrize(("elements", "validated"), [(1, False), (2**26 + 1, True)])
def test_a_large_state_that_may_not_be_copied_finishes_its_validation(
    tmp_path, elements, validated
):
    def build():
        model = nn.Linear(4, 4)
        model.register_buffer("table", torch.zeros(elements, dtype=torch.int32))
        return {"model": model}

    settings = {"save_in_background": False, "rec_validation_freq": 6, "save_network_freq": 99}
    interrupt(tmp_path, build, "signal in a validation", **settings)
    assert support.checkpoint_steps(tmp_path) == [6]
    assert ("validation/loss" in support.read_log(tmp_path)[-1]) == validated


def test_a_callback_that_has_no_state_before_a_validation_finishes_it(tmp_path):
    class Last(Callback):
        def on_validation_end(self, run, metrics):
            self.losses[run.step] = metrics["validation/loss"]

        def on_fit_start(self, run):
            self.losses = {0: None}

        def on_checkpoint_save(self, run, checkpoint):
            checkpoint["loss"] = self.losses[run.step - run.step % 3]

        def on_checkpoint_load(self, run, checkpoint):
            self.losses[run.step - run.step % 3] = checkpoint["loss"]

    assert_resumes_exactly(tmp_path, lambda: {"callbacks": [Last()]})
