"""init_from, given the files that Lightning, transformers and peft write."""

import argparse
import collections
import copy
import enum
import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import elsewhere
import forked
import numpy as np
import peft
import pytest
import support
import torch
import torchmetrics
import transformers
import yaml_job
from elsewhere import SAVED_AT, Lit, fit_lightning, fit_transformers, gpt2, net
from omegaconf import OmegaConf
from safetensors.torch import load_file, save_file
from torch import nn

from onward import Trainer, TrainingConf, TrainState
from onward.errors import CheckpointError, InputError, OnwardWarning
from onward.weights import describe, export, load_weights
from onward.weights.foreign import is_foreign


def saved_by_lightning(folder, **parts):
    """The module's weights are those of the checkpoint."""
    return fit_lightning(Lit(**parts), folder, max_steps=SAVED_AT)


def assert_same(model, expected):
    support.assert_same_tensors(model.state_dict(), expected.state_dict())


def assert_refused(model, path, message):
    before = copy.deepcopy(model)
    with pytest.raises(CheckpointError, match=message):
        load_weights(model, path)
    assert_same(model, before)


def holding(**parts):
    module = nn.Module()
    for name, part in parts.items():
        module.add_module(name, part)
    return module


def weighted_loss():
    return nn.CrossEntropyLoss(torch.rand(2))


def test_a_run_starts_from_the_module_inside_a_lightning_checkpoint(tmp_path):
    metric = torchmetrics.MeanMetric()
    metric.persistent(True)
    parts = {"criterion": weighted_loss(), "net": (trained := net()), "metric": metric}
    path = saved_by_lightning(tmp_path, trained="net", **parts)
    before, model = elsewhere.fingerprint(path), net(1)
    state = TrainState(model, torch.optim.SGD(model.parameters(), lr=0))
    conf = TrainingConf(device="cpu", max_steps=2)
    assert Trainer(state, elsewhere.squared_error, elsewhere.POINTS, conf, init_from=path).fit()
    assert_same(model, trained)
    assert (state.step, state.record.iterations) == (2, SAVED_AT + 2)
    assert elsewhere.fingerprint(path) == before


def test_a_yaml_job_starts_from_a_lightning_checkpoint(tmp_path):
    trained = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    path, run = saved_by_lightning(tmp_path, model=trained), tmp_path / "run"
    (tmp_path / "mine.py").write_text(yaml_job.CODE)
    (job := tmp_path / "job.yaml").write_text(yaml_job.JOB)
    overrides = [f"init_from='{path}'", f"run_dir={run}", "optimizer.lr=0", "training.max_steps=2"]
    forked.onward("train", job, *overrides)
    saved = load_file(support.checkpoint_path(run) / "model.safetensors")
    support.assert_same_tensors(saved, trained.state_dict())
    assert describe(run).stats.iterations == SAVED_AT + 2


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: Lit(model=model),
        lambda model: Lit(net=model, criterion=weighted_loss()),
        lambda model: holding(backbone=torch.compile(model, backend="eager")),
    ],
)
def test_either_side_may_wrap_or_compile_the_model(tmp_path, wrap):
    path = saved_by_lightning(tmp_path, model=torch.compile(trained := net(), backend="eager"))
    load_weights(wrap(model := net(1)), path)
    assert_same(model, trained)


def test_what_a_module_with_its_own_layers_lacks_is_named_or_refused(tmp_path):
    def optimizer(_):
        return torch.optim.Adam([*trained.parameters(), *head.parameters()])

    class Headed(Lit):
        def training_step(self, batch, index):
            return elsewhere.squared_error(lambda x: head(trained(x)), batch)

    trained, head = net(), nn.Linear(2, 2)
    module = Headed(optimizer, model=trained, head=head, criterion=weighted_loss())
    path = fit_lightning(module, tmp_path, max_steps=SAVED_AT)
    with pytest.warns(OnwardWarning, match="also has criterion.weight"):
        load_weights(plain := holding(model=net(1), head=nn.Linear(2, 2)), path)
    assert_same(plain, holding(model=trained, head=head))
    assert_refused(holding(model=net(1)), path, "head.weight was saved but is not in the model")


def test_two_prefixes_that_fit_are_refused_until_one_is_named(tmp_path):
    path = saved_by_lightning(tmp_path, model=net(), teacher=(teacher := net(2)))
    assert_refused(net(1), path, "each of 'model.', 'teacher.'.*ModuleDict")
    with pytest.warns(OnwardWarning, match="also has model.0.weight"):
        load_weights(nn.ModuleDict({"teacher": (model := net(1))}), path)
    assert_same(model, teacher)


def test_one_module_under_two_names_is_no_rival(tmp_path):
    path = saved_by_lightning(tmp_path, model=(trained := net()), alias=trained)
    load_weights(model := net(1), path)
    assert_same(model, trained)


def test_a_lightning_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    path = saved_by_lightning(tmp_path / "checkpoints", model=net(), other=net(width=6))
    assert_refused(net(1, 7), path, r"0.weight was saved as \[5, 3\] but is now \[7, 3\]")
    assert_refused(net(1)[:5], path, "'model.'.*6.weight was saved but is not in the model")
    assert_refused(net(1)[:1], path, "2.weight was saved but is not in the model")
    assert_refused(net(1).append(nn.Linear(2, 2)), path, "7.weight is in the model but was not")
    assert_refused(holding(model=net(1, 6)), path, "don't fit")  # It is not the one in "other".
    tied = net(1)
    tied[4].weight = tied[2].weight
    assert_refused(tied, path, "ties 4.weight to 2.weight")
    assert_refused(net(1), tmp_path, "Give one of them: checkpoints/step=3.ckpt")
    path.write_bytes(path.read_bytes()[:-100])
    assert_refused(net(1), path, "is damaged")
    (tmp_path / "sharded.ckpt").mkdir()
    assert_refused(net(1), tmp_path / "sharded.ckpt", "consolidate_checkpoint")


class Settings(dict):
    class Mode(enum.Enum):
        FAST = 1


class Sizes(list):
    pass


class Slotted:
    __slots__ = ("size",)


@pytest.mark.parametrize("kind", [argparse.Namespace, OmegaConf.create, dict])
def test_hyperparameters_of_any_class_are_passed_over(tmp_path, kind):
    own, slotted = Settings(depth=2, width=3), Slotted()
    own.note, slotted.size = "an attribute too", 1
    values = {
        "arguments": argparse.Namespace(folder=Path("data")),
        "config": OmegaConf.create({"a": [1, {"b": "${c}"}], "c": 2}),
        "own": [own, Sizes([1, 2]), slotted, Settings.Mode.FAST, nn.GELU(), nn.GELU, net],
        "library": [np.arange(3), np.float64(1), collections.deque([1]), frozenset([1])],
        "counts": collections.defaultdict(list, a=[1]),
    }
    settings = values["config"] if kind is OmegaConf.create else kind(**values)
    path = saved_by_lightning(tmp_path, model=(trained := net()), settings=settings)
    assert torch.serialization.get_unsafe_globals_in_checkpoint(path)
    allowed = {*torch.serialization.get_safe_globals()}
    record = load_weights(model := net(1), path)
    assert record.iterations == SAVED_AT
    assert_same(model, trained)
    assert {*torch.serialization.get_safe_globals()} == allowed


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


class Restored:
    def __init__(self, path):
        self.path = path

    def __setstate__(self, state):
        state["path"].touch()


def test_nothing_that_a_file_names_is_run_or_imported(tmp_path, monkeypatch):
    path, made = saved_by_lightning(tmp_path, model=(trained := net())), tmp_path / "made"
    saved, code = torch.load(path), f"open({str(made)!r}, 'w').close()"
    (tmp_path / "planted.py").write_text("def function(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    rebuild = torch._tensor._rebuild_from_type_v2  # torch allows it, and it calls its argument.
    payloads = [
        (Call(exec, code), True),
        (Call(Path.touch, made), True),
        (Restored(made), True),
        (Call(__import__("planted").function), True),
        (Call(rebuild, exec, torch.Tensor, (code,), {}), False),
        (Call(os.mkdir, str(made)), False),
    ]
    for index, (payload, _) in enumerate(payloads):
        torch.save(saved | {"hyper_parameters": payload}, tmp_path / f"{index}.ckpt")
    del sys.modules["planted"]
    for index, (_, loads) in enumerate(payloads):
        if loads:
            load_weights(model := net(1), tmp_path / f"{index}.ckpt")
            assert_same(model, trained)
        else:
            assert_refused(net(1), tmp_path / f"{index}.ckpt", "weights_only")
    saved["state_dict"]["model.0.bias"] = Call(exec, code)
    torch.save(saved, path)
    assert_refused(net(1), path, "0.bias was saved as no tensor")
    torch.save(trained, path)
    assert_refused(net(1), path, "weights_only")
    assert not made.exists() and "planted" not in sys.modules


def test_a_checkpoint_that_was_stripped_and_compressed(tmp_path):
    path = saved_by_lightning(tmp_path, model=(trained := net()))
    torch.save({"state_dict": torch.load(path)["state_dict"]}, path)
    packed = tmp_path / "packed.pt"
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    load_weights(model := net(1), packed)
    assert_same(model, trained)


def as_bin(folder):
    """transformers 5 no longer writes this form, so the files of its shards are converted."""
    for file in folder.glob("model*"):
        name = f"pytorch_{file.name}".replace(".safetensors", ".bin")
        if file.suffix == ".json":
            text = file.read_text().replace('"model-', '"pytorch_model-')
            (folder / name).write_text(text.replace(".safetensors", ".bin"))
        else:
            torch.save(load_file(file), folder / name)
        file.unlink()


@pytest.mark.parametrize("shard", ["1GB", "2KB"])
@pytest.mark.parametrize("form", ["safetensors", "bin"])
def test_a_pretrained_folder_with_tied_weights(tmp_path, shard, form):
    (saved := gpt2()).save_pretrained(tmp_path, max_shard_size=shard)
    if form == "bin":
        as_bin(tmp_path)
    assert bool([*tmp_path.glob("*.index.json")]) == (shard == "2KB")
    record = load_weights(model := gpt2(1), tmp_path)
    assert record.iterations == 0
    assert_same(model, saved)
    assert_refused(gpt2(1, n_layer=1), tmp_path, "h.1.* was saved but is not in the model")
    assert_refused(gpt2(1, tie_word_embeddings=False), tmp_path, "lm_head.weight is in the model")


def vit(seed, kind=transformers.ViTForImageClassification, **options):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 4, "patch_size": 2}
    config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    return kind(config, **options)


@pytest.mark.parametrize("build", [elsewhere.mixtral, vit])
def test_what_transformers_renames_and_splits_on_saving(tmp_path, build):
    (saved := build(0)).save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() != saved.state_dict().keys()
    load_weights(model := build(1), tmp_path)
    assert_same(model, saved)
    load_weights(Lit(model=(model := build(2))), tmp_path)
    assert_same(model, saved)
    load_weights(base := build(3).base_model, tmp_path)
    assert_same(base, saved.base_model)


def test_a_base_model_and_a_head(tmp_path):
    (base := gpt2(kind=transformers.GPT2Model)).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)}, file)  # As of old.
    load_weights(model := gpt2(1), tmp_path)
    assert_same(model, transformers.GPT2LMHeadModel.from_pretrained(tmp_path))
    classifier = gpt2(1, transformers.GPT2ForSequenceClassification)
    assert_refused(classifier, tmp_path, r"score.weight is in the model.*model\.transformer")
    load_weights(classifier.transformer, tmp_path)
    assert_same(classifier.transformer, base)


def test_the_heads_for_other_tasks_are_named_and_passed_over(tmp_path):
    sizes = {"vocab_size": 9, "hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    config = transformers.BertConfig(num_hidden_layers=1, **sizes)
    transformers.BertForPreTraining(config).save_pretrained(tmp_path)
    with pytest.warns(OnwardWarning, match="bert.pooler.dense.bias.*cls.seq_relationship"):
        load_weights(model := transformers.BertForMaskedLM(config), tmp_path)
    assert_same(model, transformers.BertForMaskedLM.from_pretrained(tmp_path))


def test_an_output_dir_means_its_newest_complete_checkpoint(tmp_path):
    fit_transformers(trained := gpt2(), tmp_path, max_steps=10)  # As text, 9 would be the last.
    trained.save_pretrained(tmp_path)
    record = load_weights(model := gpt2(1), tmp_path)
    assert record.iterations == 10
    assert_same(model, trained)
    assert export(tmp_path, tmp_path / "exported").iterations == 10
    with pytest.raises(InputError, match="no best weights"):
        load_weights(model, tmp_path, "best")
    (tmp_path / "checkpoint-10" / "trainer_state.json").unlink()
    with pytest.warns(OnwardWarning) as caught:
        assert load_weights(model, tmp_path).iterations == 9
    assert "checkpoint-10 is incomplete" in str(caught[0].message)
    assert "For the other weights" in str(caught[1].message)
    load_weights(model, tmp_path / "model.safetensors")
    assert_same(model, trained)
    for text, message in [("{", "not valid JSON"), ('{"global_step": -1}', "not a number of")]:
        (tmp_path / "checkpoint-3" / "trainer_state.json").write_text(text)
        assert_refused(model, tmp_path / "checkpoint-3", message)


def test_an_index_names_only_files_beside_it(tmp_path):
    folder = tmp_path / "saved"
    (saved := gpt2()).save_pretrained(folder, max_shard_size="2KB")
    index = folder / "model.safetensors.index.json"
    places = json.loads(text := index.read_text())["weight_map"]
    name, shard = next(iter(places.items()))
    shutil.move(folder / shard, tmp_path)
    assert_refused(gpt2(1), folder, f"lacks {shard}")
    for file in (f"../{shard}", str(tmp_path / shard), f"..\\{shard}", "..", "", None):
        index.write_text(text.replace(f'"{shard}"', json.dumps(file)))
        assert_refused(gpt2(1), folder, "isn't the name of a file beside it")
    (folder / shard).symlink_to(tmp_path / shard)  # As in the hub's cache.
    index.write_text(json.dumps({"weight_map": places | {name: max(places.values())}}))
    assert_refused(gpt2(1), folder, f"lacks {name}")
    index.write_text(text)
    load_weights(model := gpt2(1), folder)
    assert_same(model, saved)


@pytest.mark.parametrize("dora", [False, True])
def test_a_peft_adapter(tmp_path, dora):
    def adapted(seed, **settings):
        base = gpt2(kind=transformers.GPT2ForSequenceClassification)
        usual = {"r": 2, "target_modules": ["c_attn"], "fan_in_fan_out": True, "use_dora": dora}
        model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", **usual | settings))
        torch.manual_seed(seed)
        for parameter in model.parameters():
            if parameter.requires_grad:
                nn.init.normal_(parameter)
        return model

    (saved := adapted(1)).save_pretrained(tmp_path, save_embedding_layers=False)
    load_weights(model := adapted(2), tmp_path)
    assert_same(model, saved)
    load_weights(Lit(model=(model := adapted(3))), tmp_path)
    assert_same(model, saved)
    assert_refused(gpt2(), tmp_path, "holds a peft adapter")
    assert_refused(adapted(2, lora_alpha=3), tmp_path, "lora_alpha was 8 but is now 3")
    assert_refused(adapted(2, target_modules=["c_attn", "c_fc"]), tmp_path, "lacks .*c_fc")


def test_what_onward_and_plain_torch_write_is_not_foreign(tmp_path):
    state = TrainState(model := net(), elsewhere.adamw(model))
    conf, run = TrainingConf(device="cpu", max_steps=1), tmp_path / "run"
    Trainer(state, elsewhere.squared_error, elsewhere.POINTS, conf, run_dir=run).fit()
    export(run, run / "model.safetensors")
    torch.save({"model": model.state_dict(), "args": argparse.Namespace()}, tmp_path / "own.ckpt")
    checkpoint = support.checkpoint_path(run)
    for path in (run, checkpoint, checkpoint / "model.safetensors", tmp_path / "own.ckpt"):
        assert not is_foreign(path)
        load_weights(loaded := net(1), path)
        assert_same(loaded, model)
    assert not is_foreign(tmp_path / "absent")
