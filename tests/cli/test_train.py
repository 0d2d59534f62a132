"""`onward train` on a user's own YAML, and a user's own `@hydra.main` script."""

import csv
import re
import runpy
from dataclasses import asdict
from pathlib import Path

import pytest
import support
import torch
import yaml
from forked import onward, python

from onward import StopCriterionConf, VariationalTraining


def test_a_yaml_job_equals_a_plain_loop(job):
    whole = ("training.batch_size=40", "optimizer.lr=5e-2")
    schedule = "scheduler={_target_: torch.optim.lr_scheduler.ExponentialLR, gamma: 0.5}"
    onward("train", job, *whole, schedule, "loss={_target_: mine.loss_fn, scale: 2}")

    mine = runpy.run_path(str(job.with_name("mine.py")))
    torch.manual_seed(0)
    model, batch = mine["Net"](8), mine["points"](40).tensors
    for step in range(6):
        model.zero_grad()
        mine["loss_fn"](model, batch, 2).backward()
        torch.optim.SGD(model.parameters(), lr=0.05 * 0.5**step).step()
    saved = support.saved_tensors("runs/job")
    for name, weight in model.state_dict().items():
        torch.testing.assert_close(saved[f"model.safetensors:{name}"], weight)


def test_every_kind_of_section(job):
    with job.open("a") as file:
        file.write(
            "validation:\n  _target_: onward.Data\n  batch_size: 3\n"
            "  dataset: {_target_: mine.points, count: 7, seed: 1}\n"
            "ema_decay: 0.9\n"
            "callbacks:\n  tag: {_target_: mine.Tag, value: 1}\n"
        )
    run = Path("mes runs/été, n°1")
    more = ["+model.activation._target_=torch.nn.ReLU", "callbacks.tag.value=4"]
    more += ["loss={_target_: mine.make_loss, scale: 3}", "loggers=[csv,tensorboard]"]
    onward("train", job, f"run_dir={run}", *more)

    last = support.read_log(run)[-1]
    assert (last["step"], last["tag"]) == (6, 4)
    assert last["validation/loss"] > 0
    assert any("average" in name for name in support.saved_tensors(run))
    [table] = run.rglob("*.csv")
    *_, row = csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines())
    assert float(row["train/loss"]) == last["train/loss"]
    assert [*run.rglob("*tfevents*")]


def test_a_saved_config_is_a_job_for_its_own_run_wherever_that_has_moved(job, tmp_path):
    onward("train", job, "run_dir=straight", "training.max_steps=10")
    onward("train", job, "run_dir=first")
    moved = Path("first").rename(tmp_path / "moved")
    assert yaml.safe_load((moved / "config.yaml").read_bytes())["optimizer"]["lr"] == 0.001

    more = ("training.max_steps=10", "training.rec_results_freq=5")
    assert "Resuming at step 6" in onward("train", moved / "config.yaml", *more)
    support.assert_same_run(moved, "straight")
    assert not Path("first").exists()
    saved = yaml.safe_load((moved / "config.yaml").read_bytes())
    assert saved["training"]["rec_validation_freq"] == 5

    onward("train", moved, "run_dir=again")
    support.assert_same_run("again", "straight")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.summary_freq=-5", "summary_freq must be a whole number"),
        ("model._target_=mine.Nett", "there is no 'mine.Nett'. Did you mean 'Net'?"),
        ("model._target_=mien.Net", "Put it beside the YAML file"),
        ("model._target_=Net", "as module.name"),
        ("model._target_=mine.RATE", "is a float, not a function"),
        ("+model.activation._target_=torch.nn.Relu", "model.activation: there is no"),
        ("+optimizer.momentun=0.9", "no key 'momentun'. Did you mean 'momentum'?"),
        ("~model.width", "missing a required argument: 'width'"),
        ("optimizer.lr=-1", "refuses its arguments: Invalid learning rate"),
        ("loss=torch.nn.MSELoss", "function of (model, batch)"),
        ("loss=mine.unreduced", "The loss must be"),
        ("data.count=0", "is empty"),
        ("loggers=[csv,tensorbord]", "Did you mean 'tensorboard'?"),
        ("callbacks=[mine.Tag]", "callbacks.0 needs `_target_"),
    ],
)
def test_bad_input_gets_a_message_and_no_traceback(job, override, message):
    printed = onward("train", job, override, code=1)
    assert message in printed.splitlines()[-1]
    assert "Traceback" not in printed


@pytest.mark.parametrize(
    ("target", "error"),
    [("mine.broken", "ZeroDivisionError"), ("lacking.Net", "ModuleNotFoundError")],
)
def test_an_error_in_the_users_code_keeps_its_traceback(job, target, error):
    printed = onward("train", job, f"model._target_={target}", code=1)
    assert f'{target.partition(".")[0]}.py", line' in printed
    assert printed.splitlines()[-1].startswith(error)


HYDRA_SCRIPT = """
import hydra, torch
from mine import Net, loss_fn, points
from onward import Trainer, TrainState, register_training_configs, setup

register_training_configs()

@hydra.main(version_base="1.3", config_path=".", config_name="conf")
def main(config):
    setup(config.training)
    model = Net(8)
    state = TrainState(model, torch.optim.SGD(model.parameters(), lr=config.lr))
    Trainer(
        state, loss_fn, points(40), config.training,
        stop=config.stop_criterion, run_dir=f"runs/{config.lr}",
    ).fit()

main()
"""

HYDRA_CONFIG = """
defaults:
  - training: default_training
  - stop_criterion: default_stop_criterion
  - _self_
lr: 1e-3
training: {max_steps: 6, batch_size: 8, summary_freq: 2, device: cpu}
"""


def test_a_users_hydra_script_with_multirun(job):
    script = job.with_name("train.py")
    script.write_text(HYDRA_SCRIPT)
    job.with_name("conf.yaml").write_text(HYDRA_CONFIG)
    python(script, "--multirun", "lr=1e-2,1e-3")
    onward("train", job)
    support.assert_same_run("runs/0.001", "runs/job")  # The first job left nothing behind.
    assert support.read_log("runs/0.01")[-1]["train/lr"] == 0.01

    stop = ["stop_criterion.metric=train/lr", "stop_criterion.freq=2", "stop_criterion.patience=4"]
    printed = python(script, "lr=1e-2", "training.max_steps=100", *stop)
    assert "Resuming at step 6" in printed
    assert support.checkpoint_steps("runs/0.01")[-1] == 12


def test_the_files_in_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual = (support.ROOT / "docs/reference/config.md").read_text(encoding="utf-8")
    for name, text in re.findall(r"```\w+\n# (\w+\.\w+)\n(.*?)```", manual, re.DOTALL):
        Path(name).write_text(text)
    onward("train", "job.yaml")
    onward("train", "built.yaml")
    python("train.py", "--multirun", "lr=1e-3,1e-2")
    for run in ("job", "built", "lr-0.001", "lr-0.01"):
        assert support.checkpoint_steps(f"runs/{run}") == [200]
    assert onward("check", "train.py", "lr=0.1").splitlines()[-1].startswith("Passed")
    assert not Path("runs/lr-0.1").exists()

    keys = {*asdict(VariationalTraining(test_function="legendre")), *asdict(StopCriterionConf())}
    assert keys - {*re.findall(r"^\| `(\w+)", manual, re.MULTILINE)} == set()
