"""Several optimizers on one loss, against a plain loop."""

import forked
import interruptions
import pytest
import ranks
import support
import torch
import toy
import yaml
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, StepLR
from yaml_job import job  # noqa: F401

from onward import Data, Trainer, TrainingConf, TrainState, setup
from onward.callbacks import CosineSchedule, LRSchedulerCallback
from onward.distributed.fsdp import shard
from onward.errors import InputError, NonFiniteError
from onward.weights import export


def parts(place=lambda model: model):
    torch.manual_seed(0)
    model = place(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)))
    muon = torch.optim.Muon([p for p in model.parameters() if p.dim() == 2], lr=0.05)
    adamw = torch.optim.AdamW([p for p in model.parameters() if p.dim() < 2], lr=0.01)
    schedulers = [StepLR(muon, 3, 0.5), ExponentialLR(adamw, 0.9)]
    return {"model": model, "optimizer": [muon, adamw], "scheduler": schedulers}


@pytest.mark.parametrize("given", ["in order", "reversed", "callbacks", "under a key"])
def test_they_share_one_backward_pass_and_one_clip(given, placement):
    x, calls = torch.randn(40, 4), []

    def loss_fn(model, batch):
        calls.append(1)
        return interruptions.squared_error(model, batch)

    model, optimizers, schedulers = parts().values()
    callbacks, losses, prefix = [], loss_fn, "train/"
    if given == "reversed":
        schedulers.reverse()
    elif given == "callbacks":
        callbacks, schedulers = (
            [LRSchedulerCallback(lambda _, s=schedulers[0]: s, optimizer=0)],
            schedulers[1],
        )
    elif given == "under a key":
        optimizers, schedulers, losses = ({"g": it} for it in (optimizers, schedulers, loss_fn))
        prefix = "train/g/"
    conf = TrainingConf(max_steps=10, batch_size=4, grad_clip_max_norm=0.1, device="cpu")
    state, data = TrainState(model, optimizers, scheduler=schedulers), Data(x, shuffle=False)
    metrics = Trainer(state, losses, data, conf, callbacks=callbacks).fit().metrics

    plain, optimizers, schedulers = parts().values()
    for batch in x.split(4):
        plain.zero_grad()
        interruptions.squared_error(plain, batch).backward()
        held = [p for optimizer in optimizers for p in optimizer.param_groups[0]["params"]]
        nn.utils.clip_grad_norm_(held, 0.1)
        rates = [optimizer.param_groups[0]["lr"] for optimizer in optimizers]
        for part in (*optimizers, *schedulers):
            part.step()
    support.assert_same_tensors(model.state_dict(), plain.state_dict())
    assert [metrics[f"{prefix}lr"], metrics[f"{prefix}lr_1"]] == rates and len(calls) == 10


def test_one_bad_gradient_keeps_all_from_their_update():
    model = nn.ModuleList([toy.Dial(), toy.Dial()])
    state = TrainState(model, [torch.optim.SGD(part.parameters(), lr=1) for part in model])
    trainer = Trainer(
        state, lambda m, x: m[0](x) + m[1].weight.sqrt(), torch.ones(1), TrainingConf(device="cpu")
    )
    with pytest.raises(NonFiniteError):
        trainer.fit()
    assert model[0].weight == 0


@pytest.mark.parametrize("cosine", [False, True])
def test_they_resume_exactly(tmp_path, cosine):
    def build():
        return parts() | ({"scheduler": None, "callbacks": [CosineSchedule()]} if cosine else {})

    interruptions.assert_resumes_exactly(tmp_path, build, amp=True, grad_clip_max_norm=1)
    first, *_, last = support.read_log(tmp_path / "straight")
    assert last["train/lr"] < first["train/lr"] and last["train/lr_1"] < first["train/lr_1"]
    settings = yaml.safe_load((tmp_path / "crash" / "config.yaml").read_text())[
        "optimizer_settings"
    ]
    assert [(it["kind"], it["lr"]) for it in settings.values()] == [("Muon", 0.05), ("AdamW", 0.01)]


@pytest.mark.parametrize("sharded", [False, True])
def test_two_ranks_agree_with_one_process_and_resume_exactly(tmp_path, sharded):
    settings = {"grad_agg_freq": 2, "grad_clip_max_norm": 0.1}

    def build():
        return parts(lambda model: shard(model, torch.device("cpu")) if sharded else model)

    def main(rank):
        setup(TrainingConf(device="cpu"))
        interruptions.job(tmp_path / "straight", build, **settings).fit()
        interruptions.interrupt(tmp_path / "resumed", build, "signal in a step", **settings)
        interruptions.job(tmp_path / "resumed", build, **settings).fit()

    ranks.results(2, main)
    support.assert_same_run(tmp_path / "resumed", tmp_path / "straight")
    interruptions.job(tmp_path / "single", parts, **settings).fit()
    for name in ("single", "straight"):
        export(tmp_path / name, tmp_path / f"{name}.safetensors")
    single, straight = map(support.load_file, sorted(tmp_path.glob("*.safetensors")))
    torch.testing.assert_close(straight, single, rtol=0, atol=5e-3)  # Muon iterates in bfloat16.


def test_what_cannot_share_a_loss_is_refused():
    model = nn.Linear(1, 1)
    weight, bias = (torch.optim.SGD([p]) for p in model.parameters())
    for optimizers, message in [
        ([weight, torch.optim.SGD(model.parameters())], "several would update weight"),
        ([weight, torch.optim.LBFGS([model.bias])], "LBFGS evaluates"),
        ({"a": weight, "b": bias}, "share one loss go in a list"),
    ]:
        with pytest.raises(InputError, match=message):
            Trainer(TrainState(model, optimizers), print, torch.ones(1), TrainingConf())
    with pytest.raises(InputError, match="must belong to an optimizer in the list"):
        TrainState(model, [weight], scheduler=[StepLR(bias, 1)])
    with pytest.raises(InputError, match="must be a torch optimizer"):
        TrainState(model, [])


SEVERAL = """
defaults: [bare]
optimizer:
  adamw: {_target_: torch.optim.AdamW, lr: 0.01}
  muon: {_target_: torch.optim.Muon, lr: 0.05, params: "*.weight"}
scheduler:
  muon: {_target_: torch.optim.lr_scheduler.ExponentialLR, gamma: 0.5}
"""


def test_yaml_shares_the_parameters_out_by_their_names(job):  # noqa: F811
    bare = yaml.safe_load(job.read_text())
    del bare["optimizer"]
    job.with_name("bare.yaml").write_text(yaml.dump(bare))
    job.write_text(SEVERAL)
    forked.onward("train", job, "run_dir=run")
    last = support.read_log("run")[-1]
    assert (last["train/lr"], last["train/lr_1"]) == (0.01, 0.05 / 2**5)
    assert "0.bias" in forked.onward("train", job, "optimizer.muon.params=head.*", code=1)
    assert "No optimizer has" in forked.onward(
        "train", job, "+optimizer.adamw.params=0.bias", code=1
    )
    assert "ended at step 6" in forked.onward("train", "run")
