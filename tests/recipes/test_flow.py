import itertools
import math
import random
from collections import Counter

import pytest
import support
import torch
from text_support import SMALL, build, results, texts, train_straight_and_resumed, write_text

from onward.errors import InputError
from onward.generation import Request, stream
from onward.recipes.flow.path import MixturePath
from onward.recipes.language.sampling import Draft

SOURCES = pytest.mark.parametrize("source", ["mask", "uniform"])
# Two tokens that depend on each other: drawing each from its marginal is 0.5 away.
JOINT = torch.tensor([[0.40, 0.05, 0.00], [0.00, 0.05, 0.25], [0.05, 0.20, 0.00]])
PAIRS = torch.cartesian_prod(torch.arange(3), torch.arange(3))


@pytest.fixture
def text(tmp_path):
    return write_text(tmp_path / "text.txt")


def chance(source, noisy, clean, kappa):
    """q(xₜ | x₁) for one token, from the definition."""
    from_source = float(noisy == 3) if source == "mask" else (noisy < 3) / 3
    return kappa * (noisy == clean) + (1 - kappa) * from_source


def exact_denoiser(path):
    def denoise(noisy, kappa):
        symbols = torch.arange(3)
        from_source = (
            (noisy == 3).float() if path.source == "mask" else torch.full_like(kappa, 1 / 3)
        )
        seen = (
            kappa[..., None] * (noisy[..., None] == symbols)
            + ((1 - kappa) * from_source)[..., None]
        )
        from_the_other = torch.stack([seen[:, 1] @ JOINT.T, seen[:, 0] @ JOINT], 1)
        return path.posterior((from_the_other + 1e-12).log(), noisy, kappa)

    return denoise


def distance(pairs):
    """The total variation between samples and JOINT."""
    counts = torch.bincount(pairs[:, 0] * 3 + pairs[:, 1], minlength=9)
    return (counts / len(pairs) - JOINT.flatten()).abs().sum().item() / 2


def draw_pairs(path, denoise, steps, count=1000):
    drafts = [Draft(Request(i, seed=i), []) for i in range(count)]
    blank = torch.zeros(count, 2, dtype=torch.long)
    return path.sample(denoise, drafts, blank, blank.bool(), steps)


@pytest.mark.parametrize("power", [1, 2, 3.5])
def test_the_rate_is_the_derivative_of_kappa_over_what_is_left(power):
    path, t = MixturePath(3, "mask", power), torch.tensor([0.1, 0.5, 0.9], requires_grad=True)
    (slope,) = torch.autograd.grad((t**power).sum(), t)
    torch.testing.assert_close(path.rate(t), slope / (1 - t**power))


@SOURCES
def test_corruption_follows_the_path(source):
    torch.manual_seed(0)
    path = MixturePath(3, source, 2)
    noisy = path.corrupt(torch.ones(40_000, dtype=torch.long), path.kappa(torch.tensor(0.6)))
    expected = [chance(source, token, 1, 0.36) for token in range(4)]
    assert (torch.bincount(noisy, minlength=4) / 40_000).tolist() == pytest.approx(
        expected, abs=0.01
    )


@SOURCES
def test_the_posterior_and_the_kl_equal_their_definitions(source):
    path, prior, t = MixturePath(3, source, 2), [0.5, 0.3, 0.2], 0.7
    for noisy, clean in itertools.product(range(4), range(3)):
        if not chance(source, noisy, clean, t**2):
            continue
        p = [prior[x] * chance(source, noisy, x, t**2) for x in range(3)]
        p = [value / sum(p) for value in p] + [0]
        # The generalised KL between the rates of leaving xₜ, given x₁ and by the model.
        rate = 2 * t / (1 - t**2)
        expected = sum(rate * p[x] for x in range(3) if x != noisy)
        if noisy != clean:
            expected += rate * math.log(rate / (rate * p[clean])) - rate
        x_t, x_1, time = torch.tensor([noisy]), torch.tensor([clean]), torch.tensor([t])
        log_p = path.posterior(torch.tensor([prior]).log(), x_t, path.kappa(time))
        assert log_p.exp()[0].tolist() == pytest.approx(p[:3], abs=1e-6)
        assert path.kl(log_p, x_t, x_1, time).item() == pytest.approx(expected, abs=1e-5)


@SOURCES
@pytest.mark.parametrize("power", [1, 2])
def test_the_mean_kl_bounds_the_entropy_and_meets_it_for_the_mask(source, power):
    torch.manual_seed(0)
    path, count = MixturePath(3, source, power), 200_000
    clean = PAIRS[torch.multinomial(JOINT.flatten(), count, replacement=True)]
    t = path.times(count, clean.device)
    kappa = path.kappa(t).expand(-1, 2)
    noisy = path.corrupt(clean, kappa)
    bound = path.kl(exact_denoiser(path)(noisy, kappa), noisy, clean, t).sum(1).mean().item()
    entropy = torch.special.entr(JOINT).sum().item()
    assert bound == pytest.approx(entropy, abs=0.03) if source == "mask" else bound > entropy


@SOURCES
def test_the_sampler_recovers_a_distribution_from_its_exact_posterior(source):
    path = MixturePath(3, source, 2)
    assert distance(draw_pairs(path, exact_denoiser(path), steps=24)) < 0.07
    assert distance(draw_pairs(path, exact_denoiser(path), steps=1)) > 0.3


def test_tokens_jump_at_the_stated_rate_and_all_by_the_last_step():
    path, masked = MixturePath(3, "mask", 2), []

    def denoise(noisy, kappa):
        masked.append((noisy == 3).float().mean().item())
        return path.posterior(torch.zeros(*noisy.shape, 3), noisy, kappa)

    blank = torch.zeros(1, 40_000, dtype=torch.long)
    final = path.sample(denoise, [Draft(Request(0), [])], blank, blank.bool(), 4)
    rates = [2 * t / (1 - t**2) for t in (0, 0.25, 0.5)]
    assert masked == pytest.approx([math.exp(-sum(rates[:n]) / 4) for n in range(4)], abs=0.01)
    assert final.max() == 2


@pytest.mark.parametrize(("source", "loss"), [("mask", "cross_entropy"), ("uniform", "kl")])
def test_training_recovers_a_known_distribution(tmp_path, source, loss):
    # A Markov chain: each character is followed by one of these, drawn evenly.
    moves = {"a": "aab", "b": "c", "c": "ab"}
    choose, chain = random.Random(0).choice, "a"
    while len(chain) < 20_000:
        chain += choose(moves[chain[-1]])
    (tmp_path / "chain.txt").write_text(chain)
    job, trainer = build(
        "flow",
        *SMALL,
        *("model.context=3", "training.batch_size=128", "training.max_steps=400"),
        *(f"flow.source={source}", f"flow.loss={loss}", "flow.steps=24", "data.prompted=0"),
        *(
            f"data.path={tmp_path / 'chain.txt'}",
            "data.held_out=0",
            "training.best_metric=null",
            "optimizer.lr=1e-2",
        ),
    )
    trainer.fit()
    found = Counter(texts(job, [Request(i, max_tokens=3, seed=i) for i in range(1000)], 1000))
    stationary = {"a": 3 / 7, "b": 2 / 7, "c": 2 / 7}
    gap = 0
    for word in map("".join, itertools.product("abc", repeat=3)):
        steps = (moves[x].count(y) / len(moves[x]) for x, y in itertools.pairwise(word))
        gap += abs(found[word] / 1000 - stationary[word[0]] * math.prod(steps)) / 2
    assert gap < 0.1  # Independent characters are 0.7 away.


@pytest.mark.parametrize(
    ("source", "expected"), [("mask", math.log(4)), ("uniform", 3 / 4 * (math.log(4) + 1))]
)
def test_a_model_that_knows_nothing_has_the_bound_that_the_integral_gives(
    tmp_path, source, expected
):
    (tmp_path / "noise.txt").write_text("".join(random.Random(0).choices("abcd", k=100_001)))
    options = [f"flow.source={source}", "data.held_out=0.9", "training.batch_size=512"]
    job, trainer = build("flow", *SMALL, *options, f"data.path={tmp_path / 'noise.txt'}")
    for weight in job.state.model.head.parameters():
        torch.nn.init.zeros_(weight)
    assert trainer.validate()["validation/bound"] == pytest.approx(expected, rel=0.03)
    assert sum(int((~job.validation[i][1]).sum()) for i in range(len(job.validation))) == 90_001


@SOURCES
def test_it_goes_on_from_a_prompt_a_window_at_a_time(tmp_path, source):
    (tmp_path / "cycle.txt").write_text("abcde" * 200)
    options = [f"flow.source={source}", "flow.steps=50", "data.prompted=0.5", "optimizer.lr=1e-2"]
    options += ["model.context=6", "training.batch_size=64"]
    job, trainer = build(
        "flow", *SMALL, *options, "training.max_steps=200", f"data.path={tmp_path / 'cycle.txt'}"
    )
    trainer.fit()
    chunks = list(stream(job, [Request(0, "bc", max_tokens=15, temperature=0)]))
    assert [len(chunk.text) for chunk in chunks] == [4, 3, 3, 3, 2]
    assert "".join(chunk.text for chunk in chunks) == "deabc" * 3


@pytest.mark.parametrize("options", [[], ["flow.source=uniform", "flow.loss=kl", "flow.power=2"]])
def test_a_resumed_run_equals_a_straight_one(text, tmp_path, options):
    straight, resumed = train_straight_and_resumed(
        tmp_path, "flow", *SMALL, f"data.path={text}", "flow.steps=4", *options
    )
    support.assert_same_run(resumed, straight)
    assert results(resumed) == results(straight)
    last = support.read_log(straight)[-1]
    assert (last["validation/loss"] == last["validation/bound"]) == bool(options)


@pytest.mark.parametrize(
    "override", ["flow.source=noise", "flow.loss=mse", "flow.power=0.5", "flow.steps=0"]
)
def test_a_bad_setting_is_named(text, override):
    with pytest.raises(InputError, match=f"{override.partition('=')[0]} must be"):
        build("flow", f"data.path={text}", override)
