import math
import re

import pdes
import pytest
import support
import torch
from scipy.io import loadmat
from torch.testing import assert_close

from onward.physics import Box, Interval, gradient, laplacian
from onward.recipes import burgers, poisson, wave
from onward.yaml_jobs.build import build_job, make_trainer
from onward.yaml_jobs.compose import compose

ERROR = "validation/l2_relative_error"
SHORT = {
    # Killed during Adam, during L-BFGS, and between two refreshes of the NTK weights.
    "burgers": "data.points=512 optimizer.adam_steps=60 training.max_steps=68 "
    "training.save_network_freq=10 training.rec_monitor_freq=3",
    "poisson": "optimizer.adam_steps=4 optimizer.history=30 training.max_steps=14 "
    "training.save_network_freq=6",
    "wave": "data.interior_points=32 data.edge_points=8 training.ntk.run_freq=20 "
    "training.max_steps=70 training.save_network_freq=25",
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


@pytest.mark.parametrize(("recipe", "module"), [("burgers", burgers), ("wave", wave)])
def test_training_never_sees_the_reference(monkeypatch, recipe, module):
    weights = []
    for reference in (module.reference, lambda points: torch.ones(len(points))):
        monkeypatch.setattr(module, "reference", reference)
        run = trainer(recipe, "null", "training.max_steps=2")
        run.fit()
        weights.append(run.state.model.state_dict())
    support.assert_same_tensors(*weights)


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
    page = (support.ROOT / "docs/physics.md").read_text(encoding="utf-8")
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
