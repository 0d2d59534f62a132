"""Exports of what was trained, and of extras."""

import shutil

import interruptions
import pytest
import ranks
import support
import torch
import tuning
from interruptions import job
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from tuning import HEAD, Each

from onward import TrainingConf, TrainState, WeightAverage, setup
from onward.errors import CheckpointError, InputError, OnwardWarning
from onward.weights import export, load_weights


@pytest.fixture
def exported(tmp_path):
    def read(source, which="newest", **options):
        export(source, tmp_path / "exported", which, **options)
        return {name: t.clone() for name, t in load_file(tmp_path / "exported").items()}

    return read


def eventful():
    """Layer 0 trains for two steps, the frozen norm counts, and one bit of layer 2 flips."""
    model = tuning.network()
    model.append(nn.BatchNorm1d(4).requires_grad_(False))
    model.register_buffer("mask", torch.ones(9))

    def steer(run):
        model[0].weight.requires_grad_(run.step in (1, 2))
        if run.step == 2:
            tuning.nudge(model[2].weight)

    return {"model": model, "average": WeightAverage(model, 0.5), "callbacks": [Each(steer)]}


def as_built(build):
    setup(TrainingConf(device="cpu"))
    torch.randn(30, 4)  # The job draws its data first.
    return build()["model"]


@pytest.mark.parametrize("once", [False, True])
def test_what_was_trained_and_the_base_make_the_whole_model(tmp_path, exported, once):
    settings = {"save_frozen_once": once, "best_metric": "validation/loss", "best_mode": "max"}
    interruptions.interrupt(run_dir := tmp_path / "run", eventful, **settings)
    job(run_dir, eventful, **settings).fit()
    statistics = {"5.running_mean", "5.running_var", "5.num_batches_tracked"}
    for which in ("newest", "best", "average"):
        whole, part = exported(run_dir, which), exported(run_dir, which, trainable=True)
        assert part.keys() == HEAD | statistics | {"0.weight", "2.weight"}
        support.assert_same_tensors(as_built(eventful).state_dict() | part, whole)


def test_it_loads_over_the_base_model_and_says_if_that_is_another(tmp_path):
    (trainer := job(tmp_path / "run", tuning.plain, save_frozen_once=True)).fit()
    trained = trainer.state.model.state_dict()
    export(tmp_path / "run", file := tmp_path / "head", trainable=True)
    model = as_built(tuning.plain)
    assert load_weights(model, file).iterations == 12
    support.assert_same_tensors(model.state_dict(), trained)

    (second := job(None, lambda: tuning.plain() | {"init_from": file}, max_steps=1)).fit()
    assert second.state.record.iterations == 13

    export(file, again := tmp_path / "again")
    model[2].reset_parameters()
    with pytest.warns(OnwardWarning, match=r"differs from that run's base in 2\.bias, 2\.weight\."):
        load_weights(model, again)
    with pytest.raises(CheckpointError, match=r"base model had 2\.bias, 2\.weight"):
        load_weights(model[:2], file)
    with pytest.raises(CheckpointError, match=r"5\.weight is in the model but was not saved"):
        load_weights(as_built(tuning.plain).append(nn.Linear(4, 4)), file)

    own_file = support.checkpoint_path(tmp_path / "run") / "model.safetensors"
    load_weights(model := tuning.network(), own_file)
    support.assert_same_tensors(model.state_dict(), trained)

    def main(rank):
        load_weights(model := fully_shard(as_built(tuning.plain)), file)
        return {name: part.full_tensor() for name, part in model.state_dict().items()}

    support.assert_same_tensors(ranks.results(2, main)[1], trained)


class Tally:
    def __init__(self, state):
        self.state_dict, self.load_state_dict = lambda: state, lambda _: None


def test_extras_are_exported_by_name(tmp_path, exported):
    def build():
        parts = tuning.distilled()
        others = {"judge": nn.Linear(2, 2), "tally": Tally({"n": torch.ones(2)}), "odd": Tally([])}
        return parts | {"extras": parts["extras"] | others}

    (trainer := job(run_dir := tmp_path / "run", build)).fit()
    teacher = trainer.state.extras["teacher"].state_dict()
    support.assert_same_tensors(exported(run_dir, extra="teacher"), teacher)
    assert exported(run_dir, extra="teacher", trainable=True).keys() == {"4.weight"}
    assert exported(run_dir, extra="tally")["n"].tolist() == [1, 1]
    with pytest.raises(InputError, match="'teacher', 'judge', 'tally', 'odd'"):
        exported(run_dir, extra="techer")
    with pytest.raises(InputError, match="no dict"):
        exported(run_dir, extra="odd")
    with pytest.raises(InputError, match="Only the model is averaged"):
        exported(run_dir, "average", extra="teacher")
    with pytest.raises(CheckpointError, match="Nothing of the extras/judge"):
        exported(run_dir, extra="judge", trainable=True)
    with pytest.raises(InputError, match="one set of weights"):
        exported(tmp_path / "exported", trainable=True)


def test_the_best_extra_is_the_one_of_the_best_step(tmp_path, exported):
    seen = {}

    def score(run):
        seen[run.step] = run.state.extras["teacher"][4].weight.clone()
        run.log(score=abs(run.step - 5))

    job(tmp_path / "run", tuning.distilled, Each(score), best_metric="score").fit()
    assert torch.equal(exported(tmp_path / "run", "best", extra="teacher")["4.weight"], seen[5])


def test_a_state_saved_by_hand_gives_what_trains_and_all_buffers(tmp_path, exported):
    model = tuning.network()
    model.register_buffer("mask", torch.ones(9))
    TrainState(model, torch.optim.SGD(model.parameters())).save_checkpoint(tmp_path / "saved")
    with pytest.warns(OnwardWarning, match="doesn't record what its run began with"):
        assert exported(tmp_path / "saved", trainable=True).keys() == HEAD | {"mask"}


@pytest.mark.parametrize(
    ("name", "alone", "expected"),
    [
        ("adam", False, {"1.weight", "1.bias"}),
        ("adam", True, {"1.weight", "1.bias", "0.bias"}),  # The biases have one shape.
        ("sgd", False, {"1.weight", "1.bias"}),
        ("sgd", True, None),
    ],
)
def test_format_1_tells_by_its_optimizer_and_its_other_checkpoints(
    tmp_path, exported, name, alone, expected
):
    """The fixtures are two steps of Sequential(Linear(2, 3), Linear(3, 3)), the first frozen."""
    source = support.ROOT / "tests" / "fixtures" / "format-1" / f"frozen-{name}"
    if alone:
        source = shutil.copytree(support.checkpoint_path(source), tmp_path / "alone")
    if expected is None:
        with pytest.raises(CheckpointError, match="doesn't tell what was trained"):
            exported(source, trainable=True)
        return
    with pytest.warns(OnwardWarning, match="doesn't record what its run began with"):
        part = exported(source, trainable=True)
    whole = exported(source)
    support.assert_same_tensors(part, {key: whole[key] for key in expected})
