"""Models that are built on the meta device, against the same ones built in the usual way."""

import warnings

import pytest
import ranks
import torch
import toy
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from onward import Trainer, TrainingConf, TrainState, WeightTrainingStat, setup
from onward.errors import InputError, OnwardWarning
from onward.weights import load_weights

LETTERS = torch.arange(16).view(8, 2) % 7


class Net(WeightTrainingStat):
    def __init__(self):
        super().__init__()
        self.letters = nn.Embedding(7, 6, padding_idx=5)
        self.up, self.down, self.norm = nn.Linear(6, 12), nn.Linear(12, 6), nn.LayerNorm(6)
        self.register_buffer("scales", torch.empty(6), persistent=False)
        self.register_buffer("kept", torch.empty(6, dtype=torch.bool), persistent=False)
        self.init_weights()

    def init_weights(self):
        nn.init.trunc_normal_(self.down.weight, std=0.1)
        self.scales = torch.linspace(1, 2, 6)
        self.kept.fill_(True)

    def forward(self, letters):
        hidden = self.letters(letters) * self.scales * self.kept
        return self.norm(self.down(self.up(hidden).tanh())).square()[..., 0].mean()


def built(make=Net, device="meta"):
    setup(TrainingConf(device="cpu"))
    with torch.device(device):
        return make()


def trainer_of(model, steps=2, **options):
    settings = {"batch_size": 2, "grad_agg_freq": 4, "max_steps": steps}
    return toy.dial(LETTERS, model=model, lr=0.1, options=options, **settings)


def weights_of(model):
    return {
        name: (weight.full_tensor() if isinstance(weight, DTensor) else weight).detach().clone()
        for name, weight in model.named_parameters()
    }


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_every_layout_starts_as_the_usual_model_does(tmp_path):
    first = weights_of(usual := built(device="cpu"))
    trainer_of(usual, run_dir=tmp_path / "usual").fit()

    def main(rank):
        warnings.simplefilter("error", OnwardWarning)
        setup(TrainingConf(device="cpu"))
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

        def in_parts(*, fsdp):
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            model = parallelize_module(built(), mesh["tp"], plan)
            return fully_shard(model, mesh=mesh["dp"]) if fsdp else model

        for model, data_mesh in [
            (built(), None),
            (fully_shard(built()), None),
            (in_parts(fsdp=False), mesh["dp"]),
            (in_parts(fsdp=True), mesh["dp"]),
        ]:
            trainer = trainer_of(model, data_mesh=data_mesh)
            assert_same(weights_of(model), first)
        trainer.fit()
        torch.testing.assert_close(weights_of(model), weights_of(usual))
        assert model.get_training_stats().iterations == 2

        for steps in (1, 2):
            resumed = in_parts(fsdp=True)
            trainer_of(resumed, steps, data_mesh=mesh["dp"], run_dir=tmp_path / "run").fit()
        assert_same(weights_of(resumed), weights_of(model))

        # torch's own way. With one seed the shards repeat, and with many the replicas differ.
        for seed, repeats in [(0, True), (rank, False)]:
            model = fully_shard(built(), mesh=mesh).to_empty(device="cpu")
            torch.manual_seed(seed)
            for module in (model.up, model.down, model.norm):
                module.reset_parameters()
            model.init_weights()
            nn.init.normal_(model.letters.weight)
            with warnings.catch_warnings(record=True) as said:
                warnings.simplefilter("always")
                trainer_of(model).fit()
            told = any("up.weight, down.weight start with the same" in str(w.message) for w in said)
            assert told == (repeats and rank == 0)
        return weights_of(model)

    found = ranks.results(4, main)
    assert_same(found, found[:1] * 4)


class Bare(nn.Module):
    """Nothing but its constructor gives `gain` a value."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(2))

    def forward(self, letters):
        return (self.gain * letters).mean()


def test_what_nothing_initialises_is_loaded_or_refused(tmp_path):
    trainer = trainer_of(built(Bare))
    for use in (trainer.fit, lambda: trainer.validate(LETTERS)):
        with pytest.raises(InputError, match=r"nothing has given gain a value.*reset_parameters"):
            use()

    save_file({"gain": torch.ones(2)}, file := tmp_path / "weights.safetensors")
    trainer_of(usual := Bare()).fit()
    trainer_of(built(Bare), 1, init_from=file, run_dir=tmp_path / "run").fit()
    trainer_of(resumed := built(Bare), run_dir=tmp_path / "run").fit()
    assert_same(resumed.gain, usual.gain)
    with pytest.raises(InputError, match=r"meta device.*init_from"):
        load_weights(built(Bare), file)

    with_mask, with_attribute, model = built(Bare), built(Bare), built(Bare)
    mask = torch.ones(2, dtype=torch.bool, device="meta")
    with_mask.register_buffer("mask", mask.clone(), persistent=False)
    with_attribute.mask = mask
    for unsaved in (with_mask, with_attribute):
        with pytest.raises(InputError, match="mask has no value, and no checkpoint holds it"):
            trainer_of(unsaved, init_from=file)
    state = TrainState(model, torch.optim.Adagrad(model.parameters()))
    with pytest.raises(InputError, match="optimizer has made its state on the meta device"):
        Trainer(state, print, LETTERS, TrainingConf(device="cpu"))


def test_ties_and_real_parts_are_kept():
    def tied():
        model = nn.Sequential(
            nn.Embedding(7, 8), nn.TransformerEncoderLayer(8, 2, 8), nn.Linear(8, 7)
        )
        model[2].weight = model[0].weight
        return model

    trainer_of(model := built(tied))
    assert model[2].weight is model[0].weight
    assert_same(weights_of(model[1]), weights_of(built(tied, "cpu")[1]))

    before = weights_of(model := built(device="cpu"))
    model.head = nn.Linear(6, 1, device="meta")
    with pytest.warns(OnwardWarning, match="Only a part of Net is on the meta device"):
        trainer_of(model)
    after = weights_of(model)
    assert_same({name: after[name] for name in before}, before)
    assert after["head.weight"].isfinite().all()


def test_each_init_weights_is_called_as_the_constructors_do():
    class Outer(nn.Sequential):
        def __init__(self):
            super().__init__(Net(), nn.Linear(2, 2))
            self.init_weights()

        def init_weights(self):
            nn.init.zeros_(self[1].weight)

    trainer_of(model := built(Outer))
    assert not model[1].weight.any() and torch.equal(model[0].scales, torch.linspace(1, 2, 6))


def test_a_copy_that_gets_other_weights_is_warned_of():
    model = built()
    state = TrainState(model, torch.optim.SGD(model.parameters()), extras={"teacher": built()})
    with pytest.warns(OnwardWarning, match="such as a teacher"):
        Trainer(state, lambda model, batch: model(batch), LETTERS, TrainingConf(device="cpu"))
