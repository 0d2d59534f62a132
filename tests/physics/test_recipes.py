import json
import math
import re
import runpy
import shutil
import sys

import forked
import numpy as np
import pdes
import pytest
import support
import torch
from scipy.io import loadmat
from torch.testing import assert_close

from onward.physics import Box, Interval, gradient, laplacian
from onward.recipes import allen_cahn, burgers, cavity, poisson, wave
from onward.yaml_jobs.build import build_job, make_trainer
from onward.yaml_jobs.compose import compose

ERROR = "validation/l2_relative_error"
SHORT = {
    # Killed during Adam, L-BFGS and Gauss–Newton, and between two refreshes of the NTK weights.
    "burgers": "data.points=128 model.width=8 model.depth=3 data.resample_every=4 "
    "training.max_steps=40 training.save_network_freq=10 training.rec_monitor_freq=3",
    "poisson": "optimizer.adam_steps=4 optimizer.history=30 training.max_steps=14 "
    "training.save_network_freq=6",
    "wave": "data.interior_points=32 data.edge_points=8 model.width=8 training.ntk.run_freq=20 "
    "gauss_newton.adam_steps=50 training.max_steps=70 training.save_network_freq=25",
    "allen_cahn": "data.interior_points=128 model.width=8 model.depth=2 data.adapt={pool:2} "
    "data.causal={slabs:4,tolerance:0.1} training.max_steps=25 training.save_network_freq=6",
    "cavity": "data.interior_points=64 data.wall_points=64 model.width=8 model.depth=2 "
    "training.max_steps=20 training.save_network_freq=5",
}


def trainer(recipe, run_dir, *overrides):
    config = compose(recipe, [*overrides, f"run_dir={run_dir}"])
    return make_trainer(build_job(config), config)


def results(run_dir):
    files = (path for path in run_dir.glob("results/**/*.*") if not path.name.startswith("."))
    return {path.relative_to(run_dir): path.read_bytes() for path in files}


@pytest.mark.parametrize("recipe", SHORT)
def test_a_killed_recipe_ends_with_the_same_bits_log_and_results(tmp_path, recipe):
    overrides = [*SHORT[recipe].split(), "training.summary_freq=2"]
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    unbroken = trainer(recipe, whole, *overrides)
    before, metrics = unbroken.validate(), unbroken.fit().metrics
    assert metrics["validation/loss"] < before["validation/loss"] / 2
    assert unbroken.validate()[ERROR] == metrics[ERROR]

    support.kill_after_a_checkpoint(killed, recipe, *overrides)
    trainer(recipe, killed, *overrides).fit()
    support.assert_same_run(killed, whole)
    assert {path.suffix for path in results(whole)} >= {".npz", ".vtu", ".png"}
    assert results(killed) == results(whole)


@pytest.mark.parametrize(
    ("module", "name", "other"),
    [
        (burgers, "reference", lambda points: torch.ones(len(points))),
        (wave, "reference", lambda points: torch.ones(len(points))),
        (allen_cahn, "reference", lambda: torch.ones(len(allen_cahn.GRID))),
        (cavity, "CENTRELINE", [(0.5, 1.0)]),
    ],
)
def test_training_never_sees_the_reference(monkeypatch, module, name, other):
    weights = []
    for reference in (getattr(module, name), other):
        monkeypatch.setattr(module, name, reference)
        recipe = module.__name__.rpartition(".")[2]
        run = trainer(recipe, "null", "training.max_steps=2", "model.width=4")
        run.fit()
        weights.append(run.state.model.state_dict())
    support.assert_same_tensors(*weights)


@pytest.mark.parametrize(
    ("recipe", "own"),
    [
        ("burgers", "data.points=16 optimizer.adam_steps=2 optimizer.iterations=2"),
        ("wave", "data.interior_points=16 data.edge_points=4 model.features=2"),
    ],
)
def test_the_same_command_finishes_a_run_that_began_with_older_defaults(tmp_path, recipe, own):
    fixtures = support.ROOT / "tests/fixtures/format-1/recipes"
    run_dir = shutil.copytree(fixtures / recipe, tmp_path / "run")
    common = "training.max_steps=6 model.width=3 model.depth=1"
    printed = forked.onward("train", recipe, f"run_dir={run_dir}", *f"{common} {own}".split())
    assert "This run keeps those in" in printed and "Resuming at step 4" in printed
    assert "callback" not in printed
    last = support.read_log(run_dir)[-1]
    for key, value in json.loads((fixtures / f"{recipe}-last-line.json").read_text()).items():
        assert key == "train/lr" or last[key] == pytest.approx(value, rel=1e-4), key


@pytest.mark.parametrize(
    ("recipe", "overrides", "optimizer"),
    [
        ("burgers", "optimizer.history=30 data.focus=4 data.resample_every=null", "AdamThenLBFGS"),
        ("burgers", "optimizer.iterations=2 data.adapt=null", "AdamThenLBFGS"),
        ("burgers", "optimizer.adam_steps=1 +optimizer.eps=1e-6", "AdamThenGaussNewton"),
        ("wave", "gauss_newton=null", "Adam"),
        ("wave", "model.width=128", "Adam"),
    ],
)
def test_the_config_chooses_the_optimizer(recipe, overrides, optimizer):
    run = trainer(recipe, "null", "training.max_steps=2", "model.width=4", *overrides.split())
    assert run.fit().step == 2 and type(run.state.optimizer).__name__ == optimizer


def test_allen_cahns_reference_is_the_published_one_with_more_modes():
    published = loadmat(support.shared_data("pinn/allen_cahn.mat"))
    x, t, u = (torch.tensor(published[name]).flatten() for name in ("x", "tt", "uu"))
    assert_close(allen_cahn.GRID, torch.cartesian_prod(x, t))
    assert (allen_cahn.reference(finer=1) - u).norm() / u.norm() < 1e-7
    assert (allen_cahn.reference() - u).norm() / u.norm() < 1.2e-5
    assert (allen_cahn.reference() - allen_cahn.reference(16, 10)).norm() / u.norm() < 3e-7


def test_the_cavitys_table_is_ghias():
    table = np.loadtxt(support.shared_data("pinn/cavity_re100.txt"))
    assert np.array_equal(table, cavity.CENTRELINE)


def test_the_cavitys_equations_hold_for_kovasznays_flow():
    rate = cavity.REYNOLDS / 2 - math.hypot(cavity.REYNOLDS / 2, 2 * math.pi)

    def flow(points):
        wake, angle = (rate * points[:, 0]).exp(), 2 * math.pi * points[:, 1]
        v = rate / (2 * math.pi) * wake * angle.sin()
        return torch.stack([1 - wake * angle.cos(), v, (1 - wake**2) / 2], dim=1)

    residuals = cavity.navier_stokes(flow, cavity.CAVITY.grid(7).requires_grad_())
    assert len(residuals) == 3 and all(r.abs().max() < 1e-12 for r in residuals.values())


@pytest.mark.parametrize(
    ("name", "data", "error"),
    [("plate_with_holes", "pinn/plate_with_holes.dat", 1e-2), ("solid_from_stl", None, 1e-3)],
)
def test_an_example_solves_its_problem(name, data, error, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, *([str(support.shared_data(data))] if data else [])])
    runpy.run_path(support.ROOT / "examples" / f"{name}.py", run_name="__main__")
    (run_dir,) = tmp_path.glob("runs/*")
    assert support.read_log(run_dir)[-1][ERROR] < error


def test_burgers_is_scored_on_the_published_grid():
    published = loadmat(support.shared_data("pinn/burgers_shock.mat"))
    x, t, u = (torch.tensor(published[name]).flatten() for name in ("x", "t", "usol"))
    run = trainer("burgers", "null")
    points = torch.cartesian_prod(x, t)
    assert_close(burgers.reference(points), u, atol=1e-10, rtol=0)
    error = (run.state.model(points) - u).norm() / u.norm()
    assert run.validate()[ERROR] == pytest.approx(error.item(), rel=1e-9)


def test_the_references_solve_their_problems():
    inside = Box([0.001, 0.01], [1, 1]).grid(12).requires_grad_()
    start = Interval(0, 1).during(0, 1).initial()(20).requires_grad_()
    assert burgers.residual(burgers.reference, inside).abs().max() < 1e-6
    assert_close(burgers.reference(start), -(math.pi * start[:, 0]).sin())
    assert wave.residual(wave.reference, inside).abs().max() < 1e-10
    assert_close(wave.reference(start), wave.initial_shape(start))
    assert not gradient(wave.reference(start), start)[:, 1].any()
    x = Interval(-1, 1).grid(301).requires_grad_()
    assert_close(-laplacian(poisson.reference(x), x), poisson.source(x)[:, 0])


def test_the_manuals_example_solves_its_equation(tmp_path, monkeypatch):
    page = (support.ROOT / "docs/reference/physics.md").read_text(encoding="utf-8")
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    brief, count = re.subn(r"max_steps=\d+", "max_steps=210", example)
    assert count == 1
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(brief, names)
    assert support.read_log("runs/fisher")[-1][ERROR] < 0.02
    assert (tmp_path / "runs/fisher/results/validators/default/step-000000210.png").exists()
    for later in re.findall(r"```python\n(.*?)```", page, re.DOTALL)[1:]:
        exec(later, names)
    flow = {name: names[name] for name in ("flow", "wraps", "inflow")}
    assert "train/loss_flow.momentum" in pdes.first_step(flow, sizes=(2, 3))[2]
    assert "causal/pde" in pdes.first_step({"pde": names["pde"]})[2]
