import csv
import math

import pytest
import support
import torch
from torch import nn

from onward import NTKConf, TrainingConf, TrainState, setup
from onward.errors import InputError, NonFiniteError
from onward.physics import (
    Constraint,
    Problem,
    gradient_norm_weights,
    laplacian,
    ntk_weights,
    plain_sum,
)


@pytest.mark.parametrize("sizes", [(1, 1), (3, 50)])
def test_traces_of_9_and_1_give_the_papers_weights_at_any_batch_size(sizes):
    w = torch.ones((), requires_grad=True)
    residuals = {"a": (3 * w).expand(sizes[0]), "b": w.expand(sizes[1])}
    assert ntk_weights(residuals, [w]) == pytest.approx({"a": 10 / 9, "b": 10})
    assert gradient_norm_weights(residuals, [w]) == pytest.approx({"a": 10 / 9, "b": 10})
    assert plain_sum(residuals, [w]) == {"a": 1, "b": 1}


@pytest.mark.parametrize("rule", [ntk_weights, gradient_norm_weights])
def test_a_term_that_nothing_moves_weighs_1(rule):
    w, other = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    dead = {"zero": 0 * w, "constant": torch.ones(2), "elsewhere": other * 2, "faint": 1e-25 * w}
    assert rule({"alive": 2 * w, **dead}, [w]) == dict.fromkeys(["alive", *dead], 1.0)
    assert rule({"zero": 0 * w}, [w]) == {"zero": 1.0}


def test_the_estimate_agrees_with_the_exact_trace():
    torch.manual_seed(0)
    x = torch.rand(200, 1, dtype=torch.float64, requires_grad=True)
    w = torch.randn(3, 10, dtype=torch.float64, requires_grad=True)

    def field(w):
        return (4 * x * w[0] + w[1]).sin() @ w[2]

    def curvature(w):
        return (-16 * w[0] ** 2 * (4 * x * w[0] + w[1]).sin()) @ w[2]

    traces = [torch.func.jacfwd(f)(w).square().sum().item() for f in (field, curvature)]
    exact = {"u": sum(traces) / traces[0], "pde": sum(traces) / traces[1]}
    residuals = {"u": field(w), "pde": laplacian(field(w), x)}
    assert ntk_weights(residuals, [w], probes=200) == pytest.approx(exact, rel=1e-10)
    estimates = torch.tensor([ntk_weights(residuals, [w])["u"] for _ in range(10)]) / exact["u"]
    assert estimates.mean() == pytest.approx(1, abs=0.1)
    assert 0 < estimates.std() < 0.25


def train(run_dir, steps, weighting=None, use_ntk=True, save_name="ntk", **settings):
    """u = w·x, so a point's kernel is x²: 9 and 1."""
    ntk = NTKConf(use_ntk=use_ntk, run_freq=3, save_name=save_name)
    conf = TrainingConf(max_steps=steps, summary_freq=1, ntk=ntk, **settings)
    setup(conf)
    model = nn.Linear(1, 1, bias=False).double()
    constraints = {"far": Constraint(None, [3.0] * 5, weight=2), "near": Constraint(None, [1.0])}
    problem = Problem(constraints, conf, weighting=weighting, formats=())
    state = TrainState(model, torch.optim.SGD(model.parameters(), lr=1e-3))
    problem.trainer(state, run_dir=run_dir).fit()
    return problem


def test_weights_start_at_1_and_are_refreshed_logged_used_and_written(tmp_path):
    assert train(tmp_path, 7).weights == pytest.approx({"far": 10 / 9, "near": 10})
    log = support.read_log(tmp_path)
    assert [line["weights/near"] for line in log] == [1, 1, 10, 10, 10, 10, 10]
    for line in log:
        far, near = (10 / 9, 10) if line["step"] > 3 else (1, 1)
        expected = 2 * far * line["train/loss_far"] + near * line["train/loss_near"]
        assert line["train/loss"] == pytest.approx(expected)
    last = log[-1]
    unadapted = 2 * last["validation/loss_far"] + last["validation/loss_near"]
    assert last["validation/loss"] == pytest.approx(unadapted)
    rows = list(csv.DictReader((tmp_path / "results/ntk.csv").read_text().splitlines()))
    assert rows == [{"step": step, "far": str(10 / 9), "near": "10.0"} for step in "36"]


@pytest.mark.parametrize("pause", [2, 4])
def test_an_extended_run_goes_on_with_the_weights_that_it_had(tmp_path, pause):
    train(tmp_path / "whole", 7)
    train(tmp_path / "parts", pause)
    table = tmp_path / "parts/results/ntk.csv"
    if table.exists():  # what an attempt that was killed later would have left
        table.write_text(table.read_text() + "6,1.0,1.0\n9,1.")
    train(tmp_path / "parts", 7)
    logs = [support.read_log(tmp_path / name) for name in ("whole", "parts")]
    assert logs[0][-1]["train/loss"] == logs[1][-1]["train/loss"]
    assert table.read_bytes() == (tmp_path / "whole/results/ntk.csv").read_bytes()


def test_turning_ntk_off_brings_back_the_plain_sum(tmp_path):
    train(tmp_path, 3)
    assert train(tmp_path, 6, use_ntk=False).weights == {"far": 1, "near": 1}
    assert "weights/far" not in support.read_log(tmp_path)[-1]


def test_another_rule_plugs_in():
    def by_size(residuals, parameters):
        return {name: len(residual) for name, residual in residuals.items()}

    assert train(None, 3, by_size, use_ntk=False).weights == {"far": 5, "near": 1}


def test_bad_rules_and_names_are_refused():
    def broken(residuals, parameters):
        return dict.fromkeys(residuals, math.nan)

    with pytest.raises(NonFiniteError, match="After step 3"):
        train(None, 3, broken)
    assert train(None, 3, broken, on_nonfinite="skip").weights == {"far": 1, "near": 1}
    with pytest.raises(InputError, match="with the keys"):
        train(None, 3, lambda residuals, parameters: {"far": 1})
    with pytest.raises(InputError, match="file name"):
        train(None, 3, save_name="../metrics.jsonl")
