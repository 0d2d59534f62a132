"""A mixture's shares, passes and stages, and what a resume or a fork makes of them."""

import tracemalloc
from collections import Counter
from fractions import Fraction

import feeding
import numpy as np
import pytest
import support
import toy
from feeding import flat, steps
from hypothesis import given
from hypothesis import strategies as st

from onward import Data, StopCriterionConf
from onward.data import Mixture
from onward.errors import CheckpointError, InputError

WEB, CODE, MATH = range(23), range(100, 107), range(200, 203)
WEIGHTS = st.lists(st.floats(0, 100) | st.integers(0, 9), min_size=1, max_size=20).filter(any)


def three(**weights):
    return Mixture(
        {"web": WEB, "code": CODE, "math": MATH}, weights or {"web": 5, "code": 2, "math": 1}
    )


def of(source, examples):
    return [example for example in examples if example in source]


def assert_whole_passes(source, examples):
    own = of(source, examples)
    passes = [own[at : at + len(source)] for at in range(0, len(own), len(source))]
    assert len(passes) > 1 and all(len(set(each)) == len(each) for each in passes)


def named(weights):
    return {f"s{number}": weight for number, weight in enumerate(weights)}


@given(WEIGHTS, st.integers(0, 2**60), st.integers(1, 500))
def test_shares_hold_over_any_stretch(weights, start, length):
    mixture = Mixture(dict.fromkeys(named(weights), range(10)), named(weights))
    counts = Counter(mixture.locate(start + at)[0] for at in range(length))
    total, levels = sum(map(Fraction, weights)), (len(weights) - 1).bit_length()
    for name, weight in named(weights).items():
        assert abs(counts[name] - length * Fraction(weight) / total) <= levels
        assert weight or not counts[name]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(0, 2**64), st.data())
def test_each_pass_has_every_example_once_through_any_stages(lengths, seed, data):
    stage = st.lists(st.integers(0, 7), min_size=len(lengths), max_size=len(lengths)).filter(any)
    starts = {0, *data.draw(st.lists(st.integers(1, 150), max_size=6))}
    stages = {start: data.draw(stage) for start in starts}
    mixture = Mixture(named(map(range, lengths)), {at: named(w) for at, w in stages.items()})
    found = [mixture.locate(position, seed) for position in range(200)]
    for number, length in enumerate(lengths):
        own = [index for name, index in found if name == f"s{number}"]
        for at in range(0, len(own), length):
            assert len(set(own[at : at + length])) == len(own[at : at + length])
        now = [stages[max(at for at in starts if at <= position)] for position in range(200)]
        assert abs(len(own) - sum(w[number] / sum(w) for w in now)) <= 1.001
        assert all(
            w[number] for w, (name, _) in zip(now, found, strict=True) if name == f"s{number}"
        )


def test_a_tiny_weight_gets_its_share_even_through_short_stages():
    sources = {"common": range(10), "rare": range(10)}
    on_and_off = {at: {"common": 1, "rare": at % 200 and 2e-4} for at in range(0, 50_000, 100)}
    for weights in ({"common": 1, "rare": 1e-4}, on_and_off):
        mixture = Mixture(sources, weights)
        assert sum(mixture.locate(position)[0] == "rare" for position in range(50_000)) == 5


def test_a_run_gets_what_locate_says_and_each_pass_is_shuffled_anew():
    examples = flat(steps(three(), max_steps=20, batch_size=4, grad_agg_freq=2, seed=3))
    places = [three().locate(position, seed=3) for position in range(160)]
    assert examples == [three().sources[name][index] for name, index in places]
    web = of(WEB, examples)
    assert len({tuple(web[at : at + 23]) for at in range(0, 92, 23)} | {tuple(WEB)}) == 5
    assert examples != flat(steps(three(), max_steps=5)) == [three()[at] for at in range(160)]


def test_a_long_source_has_whole_passes_too():
    mixture = Mixture({"long": range(40_000)})
    first, second = np.array([mixture[at] for at in range(80_000)]).reshape(2, -1)
    assert sorted(first) == sorted(second) == [*range(40_000)] and (first != second).any()


def test_the_mixture_never_changes():
    """A run that resumes in a later release must meet the examples that it would have met."""
    assert [three().locate(10**12 + at, seed=1) for at in range(4)] == [
        ("web", 3),
        ("code", 2),
        ("web", 19),
        ("math", 1),
    ]


def test_units_order_and_other_sources_change_nothing():
    examples = [three()[at] for at in range(99)]
    other = Mixture(
        {"math": MATH, "code": CODE, "web": WEB}, {"code": 0.2, "web": 0.5, "math": 0.1}
    )
    assert [other[at] for at in range(99)] == examples
    alone = Mixture({"web": WEB})
    assert [alone[at] for at in range(40)] == of(WEB, examples)[:40]


def test_sources_may_keep_their_own_order():
    assert of(CODE, flat(steps(Data(three(), shuffle=False), max_steps=2))) == [
        *CODE,
        *CODE,
        100,
        101,
    ]


def test_mixtures_nest_and_the_log_counts_what_was_seen(tmp_path):
    inner = Mixture({"code": CODE, "math": MATH}, {0: {"code": 1}, 10: {"code": 1, "math": 2}})
    mixture = Mixture({"web": WEB, "rest": inner}, {"web": 3, "rest": 1})
    settings = {"max_steps": 20, "batch_size": 8, "summary_freq": 5}
    seen = steps(mixture, options={"run_dir": tmp_path}, **settings)
    for source, count in ((WEB, 120), (CODE, 20), (MATH, 20)):
        assert len(of(source, flat(seen))) == count
        assert_whole_passes(source, flat(seen))
    for line in support.read_log(tmp_path):
        examples = flat(seen[: line["step"]])
        assert line["data/examples"] == len(examples)
        assert line["data/rest/examples"] == len(examples) - len(of(WEB, examples))
        assert line["data/rest/math/examples"] == len(of(MATH, examples))
        assert line["data/web/passes"] == len(of(WEB, examples)) / 23
    quiet = feeding.trainer(Mixture({"web": WEB}, log=False), max_steps=1).fit()
    assert not [key for key in quiet.metrics if key.startswith("data/")]


def test_steps_depend_on_neither_workers_ranks_nor_restarts(tmp_path):
    def make():
        stages = {0: {"web": 1}, 30: {"web": 1, "code": 2, "math": 0.3}}
        return Data(Mixture(three().sources, stages), transform=feeding.jitter)

    settings = {"max_steps": 16, "batch_size": 3, "grad_agg_schedule": {5: 2, 9: 3}}
    straight = feeding.batches(make(), **settings)
    assert feeding.interrupted(make, tmp_path, [3, 7, 11], (2, 0, 1), **settings) == straight
    assert feeding.on_ranks(2, make, **settings) == [sorted(flat(step)) for step in straight]


def test_a_far_step_needs_no_memory():
    mixture = Mixture({f"s{n}": range(n * 10**10, (n + 1) * 10**10) for n in range(100)})
    steps(three(), max_steps=1)
    tracemalloc.start()
    (examples,) = steps(mixture, step=10**7, max_steps=10**7 + 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len({example // 10**10 for example in examples}) == 32 and peak < 10 * 2**20


def test_in_a_fork_each_source_goes_on_where_it_stood(tmp_path):
    def run(name, parent, mixture, **settings):
        options = {"run_dir": tmp_path / name, "fork_from": parent and tmp_path / parent}
        return flat(steps(mixture, options=options, **settings))

    examples = run("a", None, three(), max_steps=5, batch_size=3, grad_agg_schedule={2: 2})
    cooled = three(web=1, code=1, math=4)
    examples += run("b", "a", cooled, max_steps=8, batch_size=5)
    examples += (last := run("b", "a", cooled, max_steps=11, batch_size=5))
    assert len(of(MATH, last)) == 10
    new = range(300, 305)
    examples += run("c", "b", Mixture({"web": WEB, "math": MATH, "new": new}), max_steps=14)
    for name, source in {**three().sources, "new": new}.items():
        alone = Mixture({name: source})
        assert of(source, examples) == [alone[at] for at in range(len(of(source, examples)))]
    assert support.read_log(tmp_path / "c")[-1]["data/web/examples"] == len(of(WEB, examples))


def test_a_fork_that_adds_a_later_stage_or_begins_a_mixture(tmp_path):
    staged = Mixture(three().sources, {0: three().weights[0], 50: {"math": 1}})
    steps(three(), max_steps=3, batch_size=7, options={"run_dir": tmp_path / "a"})
    fork = {"fork_from": tmp_path / "a"}
    assert (
        steps(staged, max_steps=9, batch_size=7, options=fork)
        == steps(staged, max_steps=9, batch_size=7)[3:]
    )
    steps(WEB, max_steps=3, options={"run_dir": tmp_path / "b"})
    assert steps(staged, max_steps=5, options={"fork_from": tmp_path / "b"}) == steps(
        staged, max_steps=2
    )
    assert steps(WEB, max_steps=4, options=fork) == steps(WEB, max_steps=1)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (three(web=1, code=1, math=1), "weights of the mixture were {'web': 5"),
        (Mixture({"web": WEB, "code": CODE}), "the source 'math' is missing"),
        (Mixture({**three().sources, "code": CODE[1:]}), "'code' had 7 examples and now has 6"),
    ],
)
def test_a_resume_names_what_has_changed(tmp_path, other, message):
    steps(three(), max_steps=2, options={"run_dir": tmp_path})
    with pytest.raises(CheckpointError, match=message):
        steps(other, max_steps=3, options={"run_dir": tmp_path})


def test_an_error_names_the_source_and_its_index():
    class Broken(list):
        def __getitem__(self, index):
            return 1 / (index - 4)

    with pytest.raises(ZeroDivisionError) as error:
        steps(Mixture({"web": WEB, "bad": Broken(range(9))}), max_steps=1)
    assert "example 4 of the mixture's source 'bad'" in error.value.__notes__[0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: three(web=1, code=-1, math=1), "weight of 'code' must be .* not -1"),
        (lambda: three(web=1, code=float("nan"), math=1), "weight of 'code'"),
        (lambda: three(web=1, code="1", math=1), "weight of 'code'"),
        (lambda: three(web=0, code=0, math=0), "All weights are 0"),
        (lambda: three(web=1, code=1), "'math' has no weight"),
        (lambda: three(web=1, cod=1, math=1), "no source 'cod'. Did you mean 'code'"),
        (lambda: Mixture({"web": WEB}, {5: {"web": 1}}), "must begin at 0"),
        (lambda: Mixture({"web": WEB}, {0: {"web": 1}, 9: {"web": -2}}), "'web' from example 9"),
        (lambda: Mixture({"web": WEB}, [1]), "dict by the sources' names"),
        (lambda: Mixture({"web": WEB, "code": []}), "'code' is empty"),
        (lambda: Mixture({"web": toy.Stream()}), "'web' is a Stream"),
        (lambda: Mixture([WEB, CODE]), "by names"),
        (lambda: Data(three(), order=[0]), "its own order"),
        (lambda: toy.dial(three(), max_epochs=1), "max_epochs"),
        (lambda: toy.dial(three(), save_network_freq="epoch"), "save_network_freq"),
        (lambda: toy.dial(three(), options={"stop": StopCriterionConf(freq="epoch")}), "freq"),
        (lambda: toy.dial(WEB, options={"validation": three()}), "only be trained on"),
        (lambda: toy.dial(WEB).predict(three()), "only be trained on"),
    ],
)
def test_bad_mixtures_are_explained(make, message):
    with pytest.raises(InputError, match=message):
        make()
