"""Real components through real signals, against the same run, never interrupted.

Each row says how it ends: exact and without a warning, or with a warning that names the cause.
"""

import multiprocessing
import os
import re
import signal
import warnings

import pytest
import pytorch_optimizer as third
import schedulefree
import support
import torch
import torch._dynamo  # Any optimizer imports it, so every fork would.
import torch.export._trace  # Likewise, for FX.
import torchmetrics as tm
import toy
import transformers as hf
from interruptions import TerminateInValidation, job, squared_error, terminate
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx
from torch.nn.utils import parametrizations, prune
from torch.optim import swa_utils

from onward import Callback
from onward.errors import OnwardWarning

EXACT = None


def net(*middle):
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 4))


def layer(make):
    return lambda: {"model": net(make())}


def wrapped(wrap):
    return layer(lambda: wrap(nn.Linear(8, 8)))


class Sequence(nn.Module):
    """Gives a layer the features as two positions."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        y = self.inner(x.view(-1, 2, 4))
        return (y[0] if isinstance(y, tuple) else y).flatten(1)


class Every(Callback):
    def __init__(self, action):
        self.on_step_end = action


def lazy():
    model = net(nn.LazyLinear(8), nn.LazyBatchNorm1d())
    model(torch.randn(2, 4))
    return {"model": model}


def quantized(fx):
    def freeze(run):
        if run.step == 3:
            model.apply(torch.ao.nn.intrinsic.qat.freeze_bn_stats)
        if run.step == 8:
            model.apply(quantization.disable_observer)

    parts = nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.ReLU()
    model = nn.Sequential(quantization.QuantStub(), *parts, nn.Flatten(), nn.Linear(8, 4))
    if fx:
        mapping = quantization.get_default_qat_qconfig_mapping()
        model = quantize_fx.prepare_qat_fx(model[1:], mapping, (torch.ones(2, 4),))
    else:
        model.qconfig = quantization.get_default_qat_qconfig()
        model = quantization.prepare_qat(quantization.fuse_modules_qat(model, ["2", "3", "4"]))
    return {"model": model, "callbacks": [Every(freeze)]}


def averaged(declared):
    model = net(nn.BatchNorm1d(8))
    teacher = swa_utils.AveragedModel(model, use_buffers=True).eval()

    def loss_fn(model, x):
        return squared_error(model, x) + (model(x) - teacher(x).detach()).square().mean()

    return {
        "model": model,
        "loss_fn": loss_fn,
        "extras": {"teacher": teacher} if declared else {},
        "callbacks": [Every(lambda run: teacher.update_parameters(model))],
    }


def tokens(model, x):
    """Sequences whose length varies from batch to batch, as a padded batch's does."""
    ids = (x.abs() * 50).long().remainder(15).add(1).repeat(1, 3)
    ids = ids[:, : 3 + ids[0, 0] % 10].contiguous()
    return model(input_ids=ids, labels=ids).loss


def sound(model, x):
    return model(x.repeat(1, 16).cumsum(1).sin(), labels=torch.ones(len(x), 2).long()).loss


SMALL = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
WIDE = SMALL | {"intermediate_size": 8, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = WIDE | {"num_key_value_heads": 1}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}


def transformer(kind, loss_fn=tokens, checkpointing=False, **config):
    def build():
        model = kind(kind.config_class(**config))
        if checkpointing:
            model.gradient_checkpointing_enable()
        return {"model": model, "loss_fn": loss_fn}

    return build


def optimizer(make):
    def build():
        model = net()
        return {"model": model, "optimizer": make([*model.parameters()])}

    return build


def around_adam(wrapper, **options):
    return optimizer(lambda p: wrapper(torch.optim.AdamW(p, lr=0.01), **options))


def muon(p):
    groups = [{"params": p[::2], "use_muon": True}, {"params": p[1::2], "use_muon": False}]
    return third.Muon(groups)


def metric(make, place):
    """It takes in every batch, also the validation's, and is read only at the end."""

    def build():
        model, measure = net(), make()
        if place == "model":
            model[1].measure = measure
        if isinstance(measure, tm.wrappers.MetricTracker):
            measure.increment()

        def loss_fn(model, x):
            measure(model(x).detach().flatten(), x.sin().flatten())
            return squared_error(model, x)

        def advance(run):
            if isinstance(measure, tm.wrappers.MetricTracker) and run.step % 5 == 2:
                measure.increment()
            if run.step == run.max_steps:
                value = getattr(measure, "compute_all", measure.compute)()
                values = value if isinstance(value, dict) else {"value": value}
                run.log({f"final/{key}": v.sum().item() for key, v in values.items()})

        extras = {"measure": measure} if place == "extras" else {}
        return {"model": model, "loss_fn": loss_fn, "extras": extras, "callbacks": [Every(advance)]}

    return build


def collection():
    """The first two share their state, which the collection finds out at the first update."""
    return tm.MetricCollection(
        {"mse": tm.MeanSquaredError(), "rmse": tm.MeanSquaredError(False), "r2": tm.R2Score()}
    )


MAE = tm.MeanAbsoluteError
GALORE = {"rank": 2, "update_proj_gap": 5, "scale": 1.0, "projection_type": "std"}
COMPONENTS = {
    "BatchNorm": (layer(lambda: nn.BatchNorm1d(8, momentum=None)), EXACT),
    "LSTM": (layer(lambda: Sequence(nn.LSTM(4, 4, 2, batch_first=True, dropout=0.2))), EXACT),
    "GRU with weight_norm": (
        layer(lambda: Sequence(nn.utils.weight_norm(nn.GRU(4, 4), "weight_hh_l0"))),
        EXACT,
    ),
    "TransformerEncoderLayer": (
        layer(lambda: Sequence(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True))),
        EXACT,
    ),
    "lazy modules": (lazy, EXACT),
    "spectral_norm": (wrapped(parametrizations.spectral_norm), EXACT),
    "old spectral_norm": (wrapped(nn.utils.spectral_norm), EXACT),
    "weight_norm": (wrapped(parametrizations.weight_norm), EXACT),
    "old weight_norm": (wrapped(nn.utils.weight_norm), EXACT),
    "orthogonal": (wrapped(parametrizations.orthogonal), EXACT),
    "pruning": (wrapped(lambda m: prune.l1_unstructured(m, "weight", 0.5)), EXACT),
    "eager QAT": (lambda: quantized(fx=False), EXACT),
    "HistogramObserver": (layer(quantization.HistogramObserver), EXACT),
    "FX QAT": (lambda: quantized(fx=True), EXACT),
    "AveragedModel in the extras": (lambda: averaged(declared=True), EXACT),
    "AveragedModel in the loss": (lambda: averaged(declared=False), EXACT),
    "GPT-2": (transformer(hf.GPT2LMHeadModel, **SMALL, n_positions=16), EXACT),
    "Llama with dynamic rope": (
        transformer(
            hf.LlamaForCausalLM, **GROUPED, max_position_embeddings=4, rope_parameters=DYNAMIC
        ),
        EXACT,
    ),
    "Llama with checkpointing": (
        transformer(hf.LlamaForCausalLM, checkpointing=True, **GROUPED, attention_dropout=0.1),
        EXACT,
    ),
    "BERT": (transformer(hf.BertForMaskedLM, **WIDE), EXACT),
    "T5": (
        transformer(
            hf.T5ForConditionalGeneration, **SMALL, d_kv=4, d_ff=8, decoder_start_token_id=0
        ),
        EXACT,
    ),
    "Mixtral": (
        transformer(
            hf.MixtralForCausalLM,
            **GROUPED,
            num_local_experts=3,
            router_jitter_noise=0.1,
            output_router_logits=True,
        ),
        EXACT,
    ),
    "wav2vec2": (
        transformer(
            hf.Wav2Vec2ForCTC,
            sound,
            **WIDE,
            conv_dim=(4,),
            conv_stride=(4,),
            conv_kernel=(4,),
            num_conv_pos_embeddings=4,
            num_conv_pos_embedding_groups=2,
            mask_time_length=2,
        ),
        EXACT,
    ),
    "L-BFGS": (optimizer(lambda p: torch.optim.LBFGS(p, lr=0.1, max_iter=2)), EXACT),
    "SOAP": (optimizer(lambda p: third.SOAP(p, precondition_frequency=3)), EXACT),
    "Ranger21": (optimizer(lambda p: third.Ranger21(p, num_iterations=12)), EXACT),
    "GaLore": (optimizer(lambda p: third.GaLore(p, **GALORE)), EXACT),
    "Shampoo": (optimizer(lambda p: third.ScalableShampoo(p, start_preconditioning_step=2)), EXACT),
    "SPlus": (optimizer(third.SPlus), EXACT),
    "Muon": (optimizer(muon), EXACT),
    "Prodigy": (optimizer(third.Prodigy), EXACT),
    "Lookahead": (around_adam(third.Lookahead), EXACT),
    "TRAC": (around_adam(third.TRAC), EXACT),
    "Magma": (around_adam(third.Magma), EXACT),
    "schedule-free AdamW": (optimizer(schedulefree.AdamWScheduleFree), EXACT),
    "schedule-free wrapper": (
        optimizer(lambda p: schedulefree.ScheduleFreeWrapper(torch.optim.SGD(p, 0.1))),
        EXACT,
    ),
    "a metric in the model": (metric(tm.PearsonCorrCoef, "model"), EXACT),
    "a metric of lists in the extras": (metric(tm.SpearmanCorrCoef, "extras"), EXACT),
    "a collection in the model": (metric(collection, "model"), EXACT),
    "a collection in the loss": (metric(collection, "loss"), EXACT),
    "a sum of metrics": (metric(lambda: MAE() + tm.MeanSquaredError(), "extras"), EXACT),
    "MinMaxMetric": (metric(lambda: tm.MinMaxMetric(MAE()), "loss"), EXACT),
    "BootStrapper": (metric(lambda: tm.BootStrapper(MAE(), 3), "extras"), EXACT),
    "Running": (metric(lambda: tm.wrappers.Running(MAE(), 10), "model"), EXACT),
    "MetricTracker": (
        metric(lambda: tm.MetricTracker(MAE()), "extras"),
        "had added extras/measure.*on_fit_start",
    ),
}

SIGNALS = {
    "SIGKILL": (toy.At(7, lambda run: os.kill(os.getpid(), signal.SIGKILL)), -signal.SIGKILL),
    "SIGTERM in a step": (toy.At(7, terminate), 128 + signal.SIGTERM),
    "SIGTERM in a validation": (TerminateInValidation(), 128 + signal.SIGTERM),
}


def fit(folder, build, *callbacks, code=0):
    """In a process of its own. Returns Onward's warnings in all of the folder's runs so far."""
    said = folder.with_suffix(".warnings")

    def main():
        with said.open("a", buffering=1) as file:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", OnwardWarning)
            warnings.showwarning = lambda message, *_: print(message, file=file)
            job(folder, build, *callbacks, save_in_background=False).fit()

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    process.join()
    assert process.exitcode == code
    return said.read_text()


@pytest.mark.parametrize("name", COMPONENTS)
def test_a_component_ends_exact_or_warns(tmp_path, name):
    build, warning = COMPONENTS[name]
    said = fit(tmp_path / "straight", build)
    assert warning is not EXACT or not said
    for how, (callback, code) in SIGNALS.items():
        fit(tmp_path / how, build, callback, code=code)
        said = fit(tmp_path / how, build)
        if warning is EXACT:
            assert not said, how
            support.assert_same_run(tmp_path / how, tmp_path / "straight")
        else:
            assert re.search(warning, said), how
