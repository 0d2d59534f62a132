"""What was scored is what is exported."""

import copy

import pytest
import support
import torch
import toy
from interruptions import assert_resumes_exactly, job, squared_error
from safetensors.torch import load_file
from schedulefree import AdamWScheduleFree
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from onward import Callback, WeightAverage
from onward.weights import export, load_weights


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 4))


def averaged(model=network, **options):
    model = model()
    return {"model": model, "average": WeightAverage(model, 0.7, **options)}


def schedule_free():
    model = network()
    return {"model": model, "optimizer": AdamWScheduleFree(model.parameters(), lr=0.1)}


HELD_OUT = torch.arange(16.0).view(4, 4).cos()


@pytest.mark.parametrize("build", [averaged, lambda: averaged(validate=False), schedule_free])
def test_the_best_weights_have_the_best_score(tmp_path, build):
    trainer = job(
        tmp_path, lambda: build() | {"validation": HELD_OUT}, best_metric="validation/loss"
    )
    best = trainer.fit().best
    export(tmp_path, tmp_path / "best", "best")
    (model := network()).load_state_dict(load_file(tmp_path / "best"))
    assert squared_error(model.eval(), HELD_OUT).item() == best


@pytest.mark.parametrize("build", [averaged, schedule_free])
def test_it_resumes(tmp_path, build):
    assert_resumes_exactly(tmp_path, build)


def test_the_average_equals_torchs_with_buffers_and_parts_that_train_later(tmp_path):
    class Follow(Callback):
        def on_fit_start(self, run):
            rule = get_ema_multi_avg_fn(0.7)
            self.reference = AveragedModel(run.state.model, multi_avg_fn=rule, use_buffers=True)
            self.on_step_end(run)

        def on_step_end(self, run):
            self.reference.update_parameters(run.state.model)

    def build():
        parts = averaged()
        parts["model"][0].requires_grad_(False)
        return parts | {"callbacks": [toy.At(5, lambda run: run.state.model.requires_grad_(True))]}

    job(tmp_path / "run", build, follow := Follow()).fit()
    load_weights(model := network(), tmp_path / "run", "average")
    model[1].num_batches_tracked.copy_(follow.reference.module[1].num_batches_tracked)
    torch.testing.assert_close(model.state_dict(), follow.reference.module.state_dict())
    assert_resumes_exactly(tmp_path, build)


def test_only_what_changes_is_averaged(tmp_path):
    def with_a_backbone():
        model = nn.Linear(4, 4)
        model.backbone = nn.Parameter(torch.ones(1000), requires_grad=False)
        model.register_buffer("table", torch.rand(1000))
        model.register_buffer("mask", torch.tensor([0, -torch.inf]))
        return model

    job(tmp_path, lambda: averaged(with_a_backbone)).fit()
    saved = [name.partition(":average/")[2] for name in support.saved_tensors(tmp_path)]
    assert sorted(filter(None, saved)) == ["bias", "weight"]
    export(tmp_path, tmp_path / "mean", "average")
    assert load_file(tmp_path / "mean")["mask"].tolist() == [0, -torch.inf]


def test_a_checkpoint_wrapper_leaves_no_mark_on_the_keys(tmp_path):
    trainer = job(
        tmp_path, lambda: averaged(lambda: nn.Sequential(checkpoint_wrapper(nn.Linear(4, 4))))
    )
    trainer.fit()
    export(tmp_path, tmp_path / "mean", "average")
    assert load_file(tmp_path / "mean").keys() == {"0.weight", "0.bias"}
    support.assert_same_tensors(load_file(tmp_path / "mean"), trainer.state.average.state_dict())


def test_an_eval_mode_is_exported_and_never_changes_training(tmp_path):
    quiet = job(None, lambda: schedule_free() | {"validation": None})
    busy = job(tmp_path, schedule_free, rec_validation_freq=1, save_network_freq=1)
    quiet.fit(), busy.fit()
    support.assert_same_tensors(busy.state.model.state_dict(), quiet.state.model.state_dict())

    quiet.state.optimizer.eval()
    expected = copy.deepcopy(quiet.state.model.state_dict())
    load_weights(model := network(), tmp_path)
    support.assert_same_tensors(model.state_dict(), expected)
    assert quiet.validate(HELD_OUT) == busy.validate(HELD_OUT)
    support.assert_same_tensors(quiet.state.model.state_dict(), expected)
