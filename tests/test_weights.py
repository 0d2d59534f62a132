"""Starting from, exporting and inspecting weights."""

import json
import os

import forked
import pytest
import support
import torch
import toy
from safetensors.torch import load_file, save_file, save_model
from torch import nn

from onward import WeightTrainingStat
from onward.errors import CheckpointError
from onward.weights import describe, export, load_weights


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    trainer = toy.job(tmp_path_factory.mktemp("run"), best_metric="train/draws", summary_freq=1)
    return trainer, trainer.fit()


def test_exports_of_the_newest_the_best_and_the_average(trained, tmp_path):
    trainer, result = trained
    best = support.checkpoint_path(trainer.run_dir, result.best_step) / "model.safetensors"
    assert result.best_step < result.step
    for which, expected, iterations in [
        ("newest", trainer.state.model.state_dict(), 18),
        ("best", load_file(best), result.best_step),
        ("average", trainer.state.average.state_dict(), 18),
    ]:
        export(trainer.run_dir, tmp_path / which, which)
        support.assert_same_tensors(load_file(tmp_path / which), expected)
        assert describe(tmp_path / which).stats.iterations == iterations


def test_the_commands(trained, tmp_path):
    run_dir, file = trained[0].run_dir, tmp_path / "new folder" / "weights.safetensors"
    forked.onward("export", run_dir, file)
    shown = forked.onward("inspect", file).split()
    assert shown[:2] == ["iterations", "18"] and "0.weight float32 [8, 4]" in " ".join(shown)
    described = json.loads(forked.onward("inspect", support.checkpoint_path(run_dir), "--json"))
    assert described["record"] == vars(describe(file).stats)
    assert described["tensors"]["3.bias"] == {"dtype": "float32", "shape": [1]}


@pytest.mark.parametrize("source", ["run", "checkpoint", "export", "foreign", "torch.save"])
def test_init_from(trained, tmp_path, source):
    run_dir, weights, path = trained[0].run_dir, trained[0].state.model.state_dict(), tmp_path / "w"
    if source == "export":
        export(run_dir, path)
    elif source == "foreign":
        save_file(weights, path)
    elif source == "torch.save":
        wrapped = {f"module._orig_mod.{name}": value for name, value in weights.items()}
        optimizer = trained[0].state.optimizer.state_dict()
        torch.save({"model": wrapped, "optimizer": optimizer, "step": 18}, path)
    else:
        path = run_dir if source == "run" else support.checkpoint_path(run_dir)

    def frozen(weights):
        return torch.optim.SGD(weights, lr=0)

    trainer = toy.job(tmp_path / "tuned", init_from=path, optimizer=frozen, seed=9, max_steps=2)
    assert trainer.fit().step == 2
    support.assert_same_tensors(trainer.state.model.state_dict(), weights)
    assert trainer.state.record.iterations == (2 if source == "foreign" else 20)
    gone = tmp_path / "gone"
    assert toy.job(tmp_path / "tuned", init_from=gone, optimizer=frozen, seed=9, max_steps=2).fit()


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"model": Maker()}, tmp_path / "weights.pt")
    with pytest.raises(CheckpointError, match="weights_only"):
        load_weights(toy.net(), tmp_path / "weights.pt")
    assert not (tmp_path / "made").exists()


def test_weights_that_do_not_fit_are_named_and_change_nothing(trained, tmp_path):
    model = toy.net(5)
    before = model[3].bias.clone()
    with pytest.raises(
        CheckpointError, match=r"0.weight was saved as \[8, 4\] but is now \[5, 4\]"
    ):
        load_weights(model, trained[0].run_dir)
    assert torch.equal(model[3].bias, before)
    for text in (b"", b"hello", b"\xff" * 8 + b"{"):
        (tmp_path / "odd").write_bytes(text)
        with pytest.raises(CheckpointError, match="odd"):
            load_weights(model, tmp_path / "odd")
    with pytest.raises(CheckpointError, match="doesn't exist"):
        load_weights(model, tmp_path / "absent")


def test_the_record_moves_between_buffers_and_metadata(tmp_path):
    class Recorded(WeightTrainingStat):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(()))

    toy.dial(torch.ones(1), max_steps=3, options={"run_dir": tmp_path / "plain"}).fit()
    load_weights(recorded := Recorded(), tmp_path / "plain")
    assert (recorded.weight, recorded.get_training_stats().iterations) == (-3, 3)
    save_file(recorded.state_dict(), tmp_path / "cosmos")
    assert load_weights(toy.Dial(), tmp_path / "cosmos").iterations == 3


def test_tied_weights_under_one_name_load(tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
        model[1].weight = model[0].weight
        return model

    save_model(source := tied(), tmp_path / "tied")
    load_weights(target := tied(), tmp_path / "tied")
    assert torch.equal(target[1].weight, source[0].weight)


def test_the_average_starts_from_the_weights_of_init_from(trained):
    trainer = toy.job(
        init_from=trained[0].run_dir, optimizer=lambda w: torch.optim.SGD(w, lr=0), max_steps=1
    )
    trainer.validate(), trainer.state.average.state_dict()
    trainer.fit()
    support.assert_same_tensors(
        trainer.state.average.state_dict(), trained[0].state.model.state_dict()
    )
