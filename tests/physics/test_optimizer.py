from functools import partial

import pytest
import support
import torch
from torch import nn
from torch.testing import assert_close

from onward import Callback, TrainingConf, TrainState, setup
from onward.errors import InputError
from onward.physics import AdamThenLBFGS, Constraint, Interval, Problem, laplacian


def rosenbrock(w):
    return (100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2).sum()


def minimise(function, make, steps, size=6, dtype=torch.float64):
    w = nn.Parameter(torch.zeros(size, dtype=dtype))
    optimizer, path = make([w]), [w.detach().clone()]

    def closure():
        optimizer.zero_grad()
        loss = function(w)
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
        path.append(w.detach().clone())
    return torch.stack(path)


def test_the_first_steps_are_torchs_adam():
    ours = minimise(rosenbrock, lambda w: AdamThenLBFGS(w, adam_steps=5, lr=0.1), 6)
    torchs = minimise(rosenbrock, lambda w: torch.optim.Adam(w, lr=0.1), 6)
    assert torch.equal(ours[:6], torchs[:6])
    assert rosenbrock(ours[6]) < rosenbrock(torchs[6]) / 2


def test_each_move_follows_the_textbook_bfgs_matrix_of_the_latest_pairs():
    make = partial(AdamThenLBFGS, adam_steps=0, iterations=1, history=3)
    path = minimise(rosenbrock, make, 12)
    gradients = torch.func.vmap(torch.func.grad(rosenbrock))(path)
    moves, changes, one = path.diff(dim=0), gradients.diff(dim=0), torch.eye(6).double()
    for n in range(1, 12):
        inverse = one * (moves[n - 1] @ changes[n - 1]) / (changes[n - 1] @ changes[n - 1])
        for s, y in zip(moves[:n][-3:], changes[:n][-3:], strict=True):
            left = one - s.outer(y) / (s @ y)
            inverse = left @ inverse @ left.T + s.outer(s) / (s @ y)
        direction = -inverse @ gradients[n]
        assert_close(moves[n] / moves[n].norm(), direction / direction.norm())


def test_without_a_limit_each_move_follows_the_textbook_self_scaled_matrix():
    path = minimise(
        rosenbrock, partial(AdamThenLBFGS, adam_steps=0, iterations=1, history=None), 12
    )
    gradients = torch.func.vmap(torch.func.grad(rosenbrock))(path)
    moves, changes, one = path.diff(dim=0), gradients.diff(dim=0), torch.eye(6).double()
    inverse = one * (moves[0] @ changes[0]) / (changes[0] @ changes[0])
    for n, (s, y) in enumerate(zip(moves[:-1], changes, strict=False), 1):
        growth = max(1, s @ inverse.inverse() @ s / (s @ y)) if n > 1 else 1
        left = one - s.outer(y) / (s @ y)
        inverse = growth * left @ inverse @ left.T + s.outer(s) / (s @ y)
        direction = -inverse @ gradients[n]
        assert_close(moves[n] / moves[n].norm(), direction / direction.norm())


@pytest.mark.parametrize("history", [100, None])
@pytest.mark.parametrize(
    ("scale", "dtype", "error"),
    [(1, torch.float64, 1e-9), (1e-12, torch.float64, 1e-9), (1, torch.float32, 1e-4)],
)
def test_it_converges_at_any_scale_of_loss_and_then_stays_put(scale, dtype, error, history):
    make = partial(AdamThenLBFGS, adam_steps=0, history=history)
    path = minimise(lambda w: scale * rosenbrock(w), make, 10, dtype=dtype)
    assert (path[-3:] - 1).abs().max() < error


class Crash(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, run):
        if run.step == self.step:
            raise ZeroDivisionError


def train(run_dir, history, crash=None):
    conf = TrainingConf(max_steps=8, save_network_freq=1, summary_freq=2)
    setup(conf)
    model = nn.Sequential(nn.Linear(1, 9), nn.Tanh(), nn.Linear(9, 1)).double()
    # The last bias gets no gradient from a loss of derivatives alone.
    pde = Constraint(
        lambda model, x: laplacian(model(x), x), Interval(0, 3).interior(), target=1, batch_size=9
    )
    optimizer = AdamThenLBFGS(model.parameters(), adam_steps=3, iterations=3, history=history)
    problem = Problem({"pde": pde}, conf, formats=())
    problem.trainer(TrainState(model, optimizer), [Crash(crash)], run_dir=run_dir).fit()


@pytest.mark.parametrize("history", [5, None])
def test_a_run_that_is_broken_off_at_every_step_of_both_phases_ends_the_same(tmp_path, history):
    train(tmp_path / "whole", history)
    for step in range(2, 9):
        with pytest.raises(ZeroDivisionError):
            train(tmp_path / "broken", history, step)
    train(tmp_path / "broken", history)
    support.assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_bad_settings_are_refused():
    with pytest.raises(InputError, match="history must be"):
        AdamThenLBFGS(nn.Linear(1, 1).parameters(), adam_steps=1, history=10**6)
    with pytest.raises(InputError, match="Give history a number"):
        AdamThenLBFGS(nn.Linear(200, 200).parameters(), adam_steps=1, history=None)
