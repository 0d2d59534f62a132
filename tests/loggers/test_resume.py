"""What every logger promises: one run, with every step once, however the job was cut up."""

import math
import random
import signal
import sys
from pathlib import Path

import forked
import pytest
import support

from onward.errors import InputError, MissingExtraError, OnwardWarning
from onward.loggers import NAMES, CSVLogger, Logger
from onward.yaml_jobs.build import build_job, make_trainer
from onward.yaml_jobs.compose import compose


def assert_copy_of_the_log(read, name, run_dir):
    copy, log = getattr(read, name)(run_dir), read.log(run_dir)
    assert copy.keys() == log.keys()
    for key, points in log.items():
        assert [step for step, _ in copy[key]] == [step for step, _ in points], (name, key)
        precision = {"tensorboard": 1e-7, "wandb": 1e-14}.get(name, 0)
        values = pytest.approx([value for _, value in points], rel=precision, abs=0)
        assert [value for _, value in copy[key]] == values, (name, key)


def test_saved_at_10_killed_at_14_finished_at_20(tmp_path, train, read):
    run_dir = tmp_path / "run"
    job = Path(__file__).with_name("toy_job.py")
    forked.python(job, run_dir, code=-signal.SIGKILL)
    assert support.read_log(run_dir)[-1]["step"] == 13

    train(run_dir, [logger() for logger in NAMES.values()])
    assert [step for step, _ in read.log(run_dir)["train/loss"]] == list(range(1, 21))
    for name in NAMES:
        assert_copy_of_the_log(read, name, run_dir)


@pytest.mark.parametrize("name", NAMES)
def test_a_late_arrival_a_failure_and_a_finished_run_started_again(
    name, tmp_path, train, crash, read
):
    run_dir, logger = tmp_path / "run", NAMES[name]()
    crash(run_dir, [], 12)
    crash(run_dir, [logger], 17)  # It gets steps 1 to 9 from the log, and 10 to 16 are redone.
    train(run_dir, [logger])
    train(run_dir, [logger])
    assert_copy_of_the_log(read, name, run_dir)


@pytest.mark.parametrize("name", ["csv", "tensorboard", "mlflow"])
def test_nan_arrives_as_nan_live_and_from_the_log(name, tmp_path, train, read):
    run_dir = tmp_path / "run"
    train(run_dir, [], lambda run: run.log(odd=math.nan), max_steps=2)
    train(run_dir, [NAMES[name]()], lambda run: run.log(odd=math.nan), max_steps=3)
    points = getattr(read, name)(run_dir)["odd"]
    assert [(step, math.isnan(value)) for step, value in points] == [(n, True) for n in (1, 2, 3)]


def test_loggers_change_no_bit(tmp_path, train):
    def draw(run):
        run.log(draw=random.random())

    train(tmp_path / "with", [logger() for logger in NAMES.values()], draw)
    train(tmp_path / "without", [], draw)
    support.assert_same_run(tmp_path / "with", tmp_path / "without")


@pytest.mark.parametrize("method", ["start", "log", "close"])
def test_a_failing_logger_warns_once_and_the_others_go_on(method, tmp_path, train, read):
    def fail(*_):
        raise ConnectionError("no route")

    broken = type("Broken", (Logger,), {method: fail})()
    with pytest.warns(OnwardWarning, match=f"Broken.{method} failed.*no route") as warnings:
        assert train(tmp_path / "run", [broken, CSVLogger()]).step == 20
    assert len(warnings) == 1
    assert_copy_of_the_log(read, "csv", tmp_path / "run")


@pytest.mark.parametrize("name", ["tensorboard", "mlflow", "wandb"])
def test_a_missing_extra_is_an_error_at_once(name, monkeypatch):
    for module in [name, *(module for module in sys.modules if module.startswith(f"{name}."))]:
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=rf"pip install .*\[{name}\]"):
        NAMES[name]()


def test_importing_the_loggers_imports_no_client():
    code = "import sys, onward.loggers; print(*sys.modules)"
    loaded = support.run(sys.executable, "-c", code).split()
    assert "onward.loggers.wandb" in loaded
    assert not {"tensorboard", "mlflow", "wandb", "torch"} & {*loaded}


def test_a_class_is_no_logger(train):
    with pytest.raises(InputError, match="pass an instance"):
        train(None, [CSVLogger])


def test_loggers_are_chosen_in_a_config_by_name_or_by_target(tmp_path, read):
    target = f"{{_target_:onward.loggers.TensorBoardLogger,path:'{tmp_path}/run/tensorboard'}}"
    config = compose("digits", [f"loggers=[csv,{target}]", "run_dir=run", "training.max_steps=2"])
    make_trainer(build_job(config), config).fit()
    assert_copy_of_the_log(read, "csv", tmp_path / "run")
    assert_copy_of_the_log(read, "tensorboard", tmp_path / "run")
