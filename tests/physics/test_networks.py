import pytest
import torch
from torch import nn
from torch.testing import assert_close

from onward.errors import InputError
from onward.physics import MLP, Box, FourierFeatures, PeriodicFeatures, PirateNet, hessian

X = Box([-1, 0], [1, 1]).grid(9)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_an_mlp_is_torchs_layers_in_a_row():
    model = MLP(2, 3, width=7, depth=2, activation=torch.sin).double()
    first, second = model.hidden
    assert_close(model(X), model.last(second(first(X).sin()).sin()))
    assert sum(map(torch.numel, model.parameters())) == 3 * 7 + 8 * 7 + 8 * 3
    assert MLP(100, 1, 300).hidden[0].weight.var().item() == pytest.approx(2 / 400, rel=0.05)


@pytest.mark.parametrize("network", [MLP, PirateNet])
def test_periodic_features_make_a_network_periodic_to_the_last_digits(network):
    model = network(FourierFeatures(PeriodicFeatures([0.7, None], harmonics=3), 8), 1).double()
    x = X.clone().requires_grad_()
    shifted = x + x.new([7, 0])
    assert_close(model(shifted), model(x), rtol=0, atol=1e-12)
    assert_close(hessian(model(shifted), x), hessian(model(x), x), rtol=0, atol=1e-8)
    for other in ([0.35, 0], [0, 0.7]):
        assert (model(x + x.new(other)) - model(x)).abs().max() > 1e-2


def test_fourier_features_have_their_scales_and_are_saved():
    features = FourierFeatures(2, 5000, scale=[1, 10])
    assert features.frequencies.std(1).tolist() == pytest.approx([1, 10], rel=0.05)
    # The mean of cos(ω·x) over Gaussian frequencies is a Gaussian kernel.
    cosines = features(torch.tensor([[1.0, 0.1]]))[0, 5000:]
    assert cosines.mean().item() == pytest.approx(torch.e**-1, abs=0.03)
    other = FourierFeatures(2, 5000)
    other.load_state_dict(features.state_dict())
    assert torch.equal(other(X.float()), features(X.float()))


def test_a_piratenet_starts_linear_in_its_features_and_then_follows_the_papers_formula():
    model = PirateNet(FourierFeatures(2, 3), 2, width=5, blocks=2).double()
    x = model.features(X)
    assert_close(model(X), x @ model.last.weight.T)

    u, v = (gate(x).tanh() for gate in model.gates)
    for block, alpha in zip(model.blocks, (0.3, 0.8), strict=True):
        nn.init.constant_(block.share, alpha)
        f = block.gated[0](x).tanh()
        g = block.gated[1](f * u + (1 - f) * v).tanh()
        x = alpha * block.last(g * u + (1 - g) * v).tanh() + (1 - alpha) * x
    assert_close(model(X), x @ model.last.weight.T)


def test_a_piratenet_can_start_from_the_initial_condition():
    model = PirateNet(FourierFeatures(2, 32, 2.0), 1)
    model.start_from(X, X[:, 0].sin())
    assert (model(X.float())[:, 0] - X[:, 0].sin()).abs().max() < 1e-2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MLP(2, 1, depth=0), "depth"),
        (lambda: MLP(2, 1, activation=nn.Tanh), "function such as torch.tanh"),
        (lambda: MLP(nn.Linear(2, 3), 1), "attribute `size`"),
        (lambda: FourierFeatures(2, 4, [1, 2, 3]), "each of the 2 columns"),
        (lambda: PeriodicFeatures(2.0), "a list"),
        (lambda: PeriodicFeatures([2.0])(X), "1 periods, for 2 columns"),
        (lambda: PirateNet(2, 1).start_from(X, X), r"\[81, 1\]"),
    ],
)
def test_bad_sizes_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()
