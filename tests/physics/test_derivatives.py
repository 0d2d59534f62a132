import pytest
import torch
from torch.testing import assert_close

from onward.errors import InputError
from onward.physics import divergence, gradient, hessian, laplacian


@pytest.fixture
def x():
    generator = torch.Generator().manual_seed(0)
    return torch.rand(7, 3, dtype=torch.float64, generator=generator).requires_grad_()


def test_derivatives_match_those_worked_out_on_paper(x):
    a, b, t = x.unbind(1)
    u = a**2 * b.sin() + t**3
    zero = torch.zeros_like(a)
    assert_close(gradient(u, x), torch.stack([2 * a * b.sin(), a**2 * b.cos(), 3 * t**2], 1))
    assert_close(gradient(u[:, None], x), gradient(u, x))
    assert_close(laplacian(u, x), (2 - a**2) * b.sin() + 6 * t)
    assert_close(laplacian(u, x, dims=[0, 1]), (2 - a**2) * b.sin())
    assert_close(laplacian(u, x, dims=[2]), 6 * t)
    assert_close(hessian(u, x)[:, 0], torch.stack([2 * b.sin(), 2 * a * b.cos(), zero], 1))
    assert_close(hessian(u, x)[:, 2], torch.stack([zero, zero, 6 * t], 1))
    flow = torch.stack([a * b * t, b**2], 1)
    assert_close(divergence(flow, x), b * t + 2 * b)
    assert_close(divergence(flow, x, dims=[2, 0]), a * b)


def test_a_linear_field_has_no_curvature(x):
    assert not laplacian(torch.nn.Linear(3, 1).double()(x), x).any()
    assert not hessian(x.sum(1), x).any()


def test_a_second_derivative_can_be_trained_through(x):
    weight = torch.tensor([0.3, -1.2, 0.7], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda w: laplacian((x @ w).tanh(), x), [weight])


def test_slips_are_refused_rather_than_answered_with_zeros(x):
    u = x.square().sum(1)
    with pytest.raises(InputError, match="slice afterwards"):
        gradient(u, x[:, :1])
    with pytest.raises(InputError, match="not computed from this x"):
        laplacian(u, x.detach().requires_grad_())
    with pytest.raises(InputError, match="all the points"):
        gradient(u, x[:, 0])
    with pytest.raises(InputError, match="requires_grad_"):
        gradient(u, x.detach())
    with pytest.raises(InputError, match="enable_grad"), torch.no_grad():
        gradient(x.sum(1), x)
    with pytest.raises(InputError, match="one component"):
        gradient(x * 2, x)
    with pytest.raises(InputError, match="4 components"):
        divergence(x[:, [0, 1, 2, 0]], x)


def test_mixed_precision_is_refused_unless_it_leaves_the_numbers_alone(x):
    single = x.detach().float().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        with pytest.raises(InputError, match="rounding noise"):
            gradient(single.sum(1), single)
        assert_close(gradient(x.square() @ x.new_ones(3), x), 2 * x)
