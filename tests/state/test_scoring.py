"""What was scored is what is exported."""

import copy
import dataclasses
from functools import partial

import pytest
import support
import torch
import toy
from interruptions import assert_resumes_exactly, interrupt, job, squared_error
from safetensors.torch import load_file
from schedulefree import AdamWScheduleFree
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn, update_bn

from onward import Callback, WeightAverage
from onward.checkpoint.reader import Checkpoint
from onward.errors import CheckpointError, OnwardWarning
from onward.weights import export, load_weights


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 4))


def averaged(model=network, **options):
    model = model()
    return {"model": model, "average": WeightAverage(model, 0.7, **options)}


def schedule_free():
    model = network()
    return {"model": model, "optimizer": AdamWScheduleFree(model.parameters(), lr=0.1)}


def averaged_in_part(part):
    model = network()
    return {"model": model, "average": WeightAverage(part(model), 0.7)}


def schedule_free_and_frozen_later():
    freeze = toy.At(2, lambda run: run.state.model[0].requires_grad_(False))
    return schedule_free() | {"callbacks": [freeze]}


OF_PARTS = [
    partial(averaged_in_part, lambda model: model[0]),
    # Its names are those of other layers of the model.
    partial(averaged_in_part, lambda model: nn.Sequential(model[3], model[0])),
    partial(averaged_in_part, lambda model: nn.ModuleList([model])),
    schedule_free_and_frozen_later,
]
HELD_OUT = torch.arange(16.0).view(4, 4).cos()


@pytest.mark.parametrize(
    "build", [averaged, lambda: averaged(validate=False), schedule_free, *OF_PARTS]
)
def test_the_best_weights_have_the_best_score(tmp_path, build):
    trainer = job(
        tmp_path, lambda: build() | {"validation": HELD_OUT}, best_metric="validation/loss"
    )
    best = trainer.fit().best
    export(tmp_path, tmp_path / "best", "best")
    (model := network()).load_state_dict(load_file(tmp_path / "best"))
    assert squared_error(model.eval(), HELD_OUT).item() == best


@pytest.mark.parametrize("build", [averaged, schedule_free, *OF_PARTS])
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


def test_the_averages_state_dict_loads_into_a_model_with_a_frozen_layer(tmp_path):
    def build():
        parts = averaged()
        parts["model"][0].requires_grad_(False)
        return parts

    (trainer := job(tmp_path, build)).fit()
    (model := network()).load_state_dict(trainer.state.average.state_dict())
    score = trainer.validate(HELD_OUT)["validation/loss"]
    assert squared_error(model.eval(), HELD_OUT).item() == score
    assert not any(":average/0." in name for name in support.saved_tensors(tmp_path))


def test_what_a_validation_changes_in_the_average_is_undone():
    class Recalibrate(Callback):
        def on_validation_start(self, run):
            update_bn([HELD_OUT], run.state.model)

    plain, recalibrated = job(None, averaged), job(None, averaged, Recalibrate())
    assert plain.fit().metrics["validation/loss"] != recalibrated.fit().metrics["validation/loss"]
    support.assert_same_tensors(
        recalibrated.state.average.state_dict(), plain.state.average.state_dict()
    )


@pytest.fixture
def as_format_1(monkeypatch):
    """Makes the checkpoints before step 8 pass for format 1's, as far as the average goes."""
    save, open_ = WeightAverage.thin_state_dict, Checkpoint.__init__

    def parameters_only(self):
        return {name: mean for name, mean in save(self).items() if "running" not in name}

    def opened(self, *arguments):
        open_(self, *arguments)
        if self.manifest.step < 8:
            self.manifest = dataclasses.replace(self.manifest, format=1)
            self._skeleton(0)["sections"].pop("average_names", None)

    def interrupted(run_dir, build):
        with monkeypatch.context() as patch:
            patch.setattr(WeightAverage, "thin_state_dict", parameters_only)
            interrupt(run_dir, build, "signal in a step")
        monkeypatch.setattr(Checkpoint, "__init__", opened)
        monkeypatch.setattr("onward.checkpoint.reader.migrate", lambda _, saved, __: saved)

    return interrupted


def test_a_run_of_format_1_is_told_once_that_its_buffers_are_now_averaged(tmp_path, as_format_1):
    as_format_1(tmp_path, averaged)
    job(tmp_path, averaged, max_steps=7).fit()  # A run that is over validates no more.
    with pytest.warns(OnwardWarning, match="covers 1.running_mean, 1.running_var, so") as caught:
        job(tmp_path, averaged).fit()
    assert len(caught) == 1
    job(tmp_path, averaged, max_steps=15).fit()


def test_format_1s_average_of_a_part_is_refused_until_it_is_saved_again(tmp_path, as_format_1):
    as_format_1(tmp_path, OF_PARTS[0])
    with pytest.raises(CheckpointError, match="which part of the model"):
        export(tmp_path, tmp_path / "mean", "average")
    (state := job(None, OF_PARTS[0]).state).restore_checkpoint(tmp_path)
    state.step = 8
    state.save_checkpoint(tmp_path / "again")
    load_weights(model := network(), tmp_path / "again", "average")
    support.assert_same_tensors(model[0].state_dict(), state.average.state_dict())
