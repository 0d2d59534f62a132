"""`onward evaluate`."""

import json
import shutil
import sys

import forked
import pytest
import support
import torch
from safetensors.torch import load_file

from onward import Trainer, TrainingConf, TrainState
from onward.cli.commands.evaluate import evaluate
from onward.cli.commands.export import Weights
from onward.errors import CheckpointError, InputError, OnwardWarning
from onward.yaml_jobs.build import build_job, make_trainer
from onward.yaml_jobs.compose import compose

TIMED = "performance/inference/"
CODE = """
import torch
from onward import Job, TrainState

SIZES = []

def points(count, kind="list"):
    print("Loading points")
    pairs = [(torch.tensor([i / count]), torch.tensor([2.0 * i / count])) for i in range(count)]
    return {"list": pairs, "iterator": iter(pairs), "stream": Stream(pairs)}[kind]

class Stream:
    def __init__(self, pairs):
        self.pairs = pairs

    def __iter__(self):
        return iter(self.pairs)

def loss(model, batch):
    SIZES.append(len(batch[0]))
    return (model(batch[0]) - batch[1]).square().mean()

def with_extras(config, place):
    model, head = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=0.1)
    state = TrainState(model, optimizer, extras={"head": head})

    def stepped(model, batch):
        return loss(lambda x: head(model(x)), batch) + state.step

    return Job(state, stepped, points(16), validation=points(5))
"""
JOB = """
model: {_target_: torch.nn.Linear, in_features: 1, out_features: 1}
optimizer: {_target_: torch.optim.SGD, lr: 0.1}
loss: evaluated_line.loss
data: {_target_: evaluated_line.points, count: 16}
validation: {_target_: evaluated_line.points, count: 10, kind: list}
training:
  {max_steps: 6, batch_size: 4, rec_results_freq: 2, best_metric: validation/loss, best_mode: max}
"""


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "evaluated_line.py").write_text(CODE)
    (tmp_path / "job.yaml").write_text(JOB)

    def train(*overrides, recipe=tmp_path / "job.yaml"):
        config = compose(str(recipe), [f"run_dir={tmp_path / 'run'}", *overrides])
        make_trainer(build_job(config), config).fit()
        return tmp_path / "run"

    yield train
    sys.modules.pop("evaluated_line", None)


@pytest.fixture
def figures(capsys):
    def figures(run, *overrides, **options):
        capsys.readouterr()
        evaluate(run, [*overrides], as_json=True, **options)
        return json.loads(capsys.readouterr().out)

    return figures


def by_hand(run, step, count=10):
    weights, x = (
        load_file(support.checkpoint_path(run, step) / "model.safetensors"),
        torch.arange(count),
    )
    errors = (weights["weight"] - 2) * x / count + weights["bias"]
    return pytest.approx(errors.square().mean().item(), rel=1e-5)


def snapshot(folder):
    paths = [folder, *folder.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


def test_the_command_repeats_the_logged_score_and_writes_nothing(train, tmp_path):
    moved = shutil.move(train("loggers=[csv]"), tmp_path / "moved [1]")
    before = snapshot(moved)
    lines = forked.onward("evaluate", moved, "--batches", 20).splitlines()
    printed = dict(line.split() for line in lines if line.startswith(("validation/", TIMED)))
    logged = support.read_log(moved)[-1]["validation/loss"]
    assert printed.pop("validation/loss") == f"{logged:.6g}"
    timings = {key.removeprefix(TIMED): float(value) for key, value in printed.items()}
    latencies = [timings[f"latency_p{percent}_ms"] for percent in (50, 90, 95, 99)]
    assert latencies[0] > 0 and latencies == sorted(latencies)
    assert timings["examples_per_s"] * timings["total_time_s"] == pytest.approx(80, rel=1e-4)
    assert snapshot(moved) == before
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("kind", ["list", "stream", "iterator"])
@pytest.mark.parametrize(
    ("count", "scored", "size"), [(1, [1], 1), (3, [3], 3), (10, [4, 4, 2], 4), (60, [4] * 15, 4)]
)
def test_any_validation_set_is_scored_once_and_timed_after_a_warm_up(
    train, figures, kind, count, scored, size
):
    run, sizes = train(), sys.modules["evaluated_line"].SIZES
    sizes.clear()
    found = figures(
        run, f"validation.count={count}", f"validation.kind={kind}", warmup=3, batches=7
    )
    assert found["validation/loss"] == by_hand(run, 6, count)
    assert sizes == scored + [size] * (3 + 7)
    assert found[TIMED + "examples_per_s"] * found[TIMED + "total_time_s"] == pytest.approx(
        7 * size
    )
    assert found["timed_batches"] == 7


def test_the_choice_of_weights(train, figures):
    run = train("training.save_network_freq=2")
    for path, weights, step in [
        (run, Weights.newest, 6),
        (run, Weights.best, 2),
        (support.checkpoint_path(run, 4), Weights.newest, 4),
    ]:
        found = figures(path, weights=weights)
        assert (found["step"], found["validation/loss"]) == (step, by_hand(run, step))
    with pytest.raises(CheckpointError, match="no averaged weights"):
        figures(run, weights=Weights.average)


def test_a_run_that_validates_its_average(train, figures):
    run = train("ema_decay=0.9")
    logged = support.read_log(run)[-1]["validation/loss"]
    assert figures(run, weights=Weights.average)["validation/loss"] == logged
    with pytest.warns(OnwardWarning, match="--weights average"):
        assert figures(run)["validation/loss"] == by_hand(run, 6) != logged


def test_a_loss_that_needs_the_extras_and_the_step(train, figures, tmp_path):
    (tmp_path / "own.yaml").write_text("build: evaluated_line.with_extras")
    run = train("training.max_steps=4", recipe=tmp_path / "own.yaml")
    assert figures(run)["validation/loss"] == support.read_log(run)[-1]["validation/loss"]


@pytest.mark.parametrize("recipe", ["digits", "burgers", "gpt"])
def test_bundled_recipes(train, figures, tmp_path, recipe):
    (tmp_path / "text.txt").write_text("Now is the winter of our discontent. " * 30)
    data = [f"data.path={tmp_path / 'text.txt'}"] if recipe == "gpt" else []
    run = train("training.max_steps=2", *data, recipe=recipe)
    before, found = snapshot(run), figures(run, warmup=1, batches=2)
    logged = {k: v for k, v in support.read_log(run)[-1].items() if k.startswith("validation/")}
    assert logged and {key: found[key] for key in logged} == logged
    assert (TIMED + "tokens_per_s" in found) == (recipe == "gpt")
    assert snapshot(run) == before


def test_a_run_without_validation_data(train, figures):
    run = train("validation=null", "training.best_metric=null")
    with pytest.raises(InputError, match="no validation data"):
        figures(run)
    found = figures(run, "validation={_target_: evaluated_line.points, count: 10}")
    assert found["validation/loss"] == by_hand(run, 6)


def test_folders_that_cannot_be_scored(train, figures, tmp_path):
    model = torch.nn.Linear(1, 1)
    state = TrainState(model, torch.optim.SGD(model.parameters()))
    data, conf = [torch.ones(1)], TrainingConf(max_steps=1)
    Trainer(state, lambda m, x: m(x).sum(), data, conf, run_dir=tmp_path / "script").fit()
    with pytest.raises(InputError, match="A Python script made"):
        figures(tmp_path / "script")
    shutil.rmtree(train() / "checkpoints")
    for name, message in {"absent": "doesn't exist", ".": "no run", "run": "no checkpoint"}.items():
        with pytest.raises(CheckpointError, match=message):
            figures(tmp_path / name)
