"""Data(batches=...), against going through the same sampler in a plain loop."""

import itertools
import random
import re
from collections import defaultdict

import feeding
import numpy as np
import pytest
import ranks
import torch
import toy
from feeding import Steps, batches, flat
from torch.utils.data import BatchSampler, RandomSampler, SubsetRandomSampler

from onward import Data, TrainingConf, setup
from onward.callbacks import CosineSchedule
from onward.errors import CheckpointError, DivergenceWarning, InputError

EXAMPLES = range(30)


def within_budget(order, budget=40):
    """An example has as many tokens as its index says."""
    found = [[]]
    for index in order:
        if found[-1] and sum(found[-1]) + index > budget:
            found.append([])
        found[-1].append(int(index))
    return found


class ByEpoch:
    def __init__(self, budget=40):
        self.epoch, self.budget = 0, budget

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(within_budget(np.random.default_rng(self.epoch).permutation(30), self.budget))


class Counting:
    passes = 0

    def __iter__(self):
        self.passes += 1
        yield from within_budget(np.random.default_rng(self.passes).permutation(30))


class InPlace:
    def __init__(self):
        self.order, self.random = [*EXAMPLES], random.Random(0)

    def __iter__(self):
        self.random.shuffle(self.order)
        return iter(within_budget(self.order))


def torchs():
    return BatchSampler(
        RandomSampler(EXAMPLES, generator=torch.Generator().manual_seed(0)), 4, False
    )


class Buckets:
    """Its parts share a generator, and lie in containers."""

    def __init__(self):
        generator, self.parts = torch.Generator().manual_seed(0), defaultdict(list)
        for start in (0, 10, 20):
            self.parts["all"].append(SubsetRandomSampler(range(start, start + 10), generator))
        self.records = [(f"{index}.png", index) for index in EXAMPLES]
        self.tools = {"name": "buckets", "random": np.random.RandomState(0)}

    def batches(self, epoch=None):
        self.tools["random"].shuffle(self.records)
        order = [self.records[at][1] for part in self.parts["all"] for at in part]
        return [[0], *within_budget(order)]

    def __iter__(self):
        return iter(self.batches())


def closure():
    generator, order, calls = np.random.default_rng(0), np.arange(30), 0

    def sampler(epoch):
        nonlocal calls
        calls += 1
        generator.shuffle(order)
        return within_budget(order, 40 + calls)

    return sampler


SAMPLERS = [ByEpoch, Counting, InPlace, torchs, Buckets, lambda: Buckets().batches, closure]
SAMPLERS += [lambda: within_budget(EXAMPLES)]


def plain_loop(sampler, epochs, per_step):
    found = []
    for epoch in range(epochs):
        getattr(sampler, "set_epoch", int)(epoch)
        whole = list(sampler(epoch) if callable(sampler) else sampler)
        found += [whole[at : at + per_step] for at in range(0, len(whole), per_step)]
    return found


@pytest.mark.parametrize("make", SAMPLERS)
def test_the_batches_are_a_plain_loops_through_restarts_and_workers(tmp_path, make):
    expected, settings = plain_loop(make(), 4, 3), {"max_epochs": 4, "grad_agg_freq": 3}
    trainer = feeding.trainer(
        Data(EXAMPLES, batches=make()), watcher := Steps(), CosineSchedule(), **settings
    )
    assert trainer.fit().reason == "max_epochs"
    assert [*watcher.batches.values()] == expected and len(watcher.epoch_ends) == 4

    def data():
        return Data(EXAMPLES, batches=make())

    assert feeding.interrupted(data, tmp_path, [3, 7, 9], (0, 2), **settings) == expected
    assert batches(data(), step=8, **settings) == expected[8:]


def test_the_global_generators_are_seeded_for_each_epoch(tmp_path):
    def make():
        return Data(EXAMPLES, batches=lambda epoch: within_budget(torch.randperm(30)))

    straight = batches(make(), max_steps=50)
    assert sorted(flat(flat(straight))[30:60]) == [*EXAMPLES] != flat(flat(straight))[30:60]
    assert flat(flat(straight))[:30] != flat(flat(straight))[30:60]
    assert feeding.interrupted(make, tmp_path, [20, 30, 41], max_steps=50) == straight


def test_a_resume_reads_no_earlier_epoch_of_a_sampler_without_memory(tmp_path, capsys):
    def sampler(epoch):
        print(f"<{epoch}>")
        return [[0], [1, 2]]

    for last in (100, 101):
        capsys.readouterr()
        batches(Data(EXAMPLES, batches=sampler), max_steps=last, options={"run_dir": tmp_path})
    assert re.findall(r"<(\d+)>", capsys.readouterr().out) == ["0", "50"]


def test_a_sampler_that_keeps_an_iterator_is_read_in_order_only(tmp_path):
    def make():
        endless = itertools.cycle(range(7))
        return Data(EXAMPLES, batches=lambda epoch: [[next(endless)] for _ in range(3)])

    found = feeding.interrupted(make, tmp_path, [4, 8], max_epochs=5)
    assert flat(flat(found)) == [step % 7 for step in range(15)]


def test_a_sampler_that_does_not_repeat_itself_is_reported(tmp_path):
    def fit(last):
        data = Data(EXAMPLES, batches=[[0], [1], [last]])
        batches(data, max_steps=last, options={"run_dir": tmp_path})

    fit(1)
    with pytest.warns(DivergenceWarning, match="other batches for epoch 0"):
        fit(3)


def test_every_validation_has_the_same_batches():
    trainer, data = toy.dial(EXAMPLES), Data(EXAMPLES, batches=Buckets())
    for _ in range(2):
        assert [x.tolist() for x in trainer.predict(data, lambda model, x: x)] == list(Buckets())


def test_ranks_with_other_batches_are_refused():
    def main(rank):
        setup(TrainingConf(device="cpu"))
        batches(Data(EXAMPLES, batches=[[rank, 2]]))

    assert all("each rank other batches" in str(error) for error in ranks.outcomes(2, main))


def test_a_second_fit_and_a_replay_meet_the_same_batches(tmp_path):
    options = {"run_dir": tmp_path}
    trainer = feeding.trainer(
        Data(EXAMPLES, batches=Buckets()), watcher := Steps(), options=options, save_network_freq=10
    )
    for trainer.conf.max_steps in (20, 35):
        trainer.fit()
    expected = plain_loop(Buckets(), 3, 1)[:35]
    assert [*watcher.batches.values()] == expected
    replay = trainer.replay(24)
    assert replay.matches and [replay.indices] == expected[23]


def test_a_ramp_counts_batches_and_drop_last_leaves_out_a_short_step():
    data = Data(EXAMPLES, batches=[[n, n] for n in range(8)], drop_last=True)
    found = batches(data, max_epochs=2, grad_agg_schedule={1: 3})
    assert [[batch[0] for batch in step] for step in found] == [
        [0],
        [1, 2, 3],
        [4, 5, 6],
        [0, 1, 2],
        [3, 4, 5],
    ]


@pytest.mark.parametrize("per_step", [1, 2])
def test_ranks_divide_the_same_steps(per_step):
    found = feeding.on_ranks(
        2, lambda: Data(EXAMPLES, batches=ByEpoch()), max_epochs=2, grad_agg_freq=per_step
    )
    assert found == [sorted(flat(step)) for step in plain_loop(ByEpoch(), 2, per_step)]


def test_validation_and_prediction_take_the_samplers_batches():
    data = Data(torch.arange(30.0), batches=ByEpoch())
    trainer = toy.dial(EXAMPLES, lambda model, x: x.mean())
    assert trainer.validate(data) == {"validation/loss": pytest.approx(14.5)}
    assert [x.tolist() for x in trainer.predict(data, lambda model, x: x)] == list(ByEpoch())


def test_another_budget_needs_a_fork_which_repeats_no_example(tmp_path):
    before = batches(Data(EXAMPLES, batches=ByEpoch()), max_steps=4, options={"run_dir": tmp_path})
    other = Data(EXAMPLES, batches=ByEpoch(budget=1))
    with pytest.raises(CheckpointError, match="number of batches in the first epoch"):
        batches(other, options={"run_dir": tmp_path})
    after = batches(other, max_epochs=1, options={"fork_from": tmp_path})
    assert sorted(flat(flat(before + after))) == [*EXAMPLES]


class Endless:
    def __iter__(self):
        return itertools.repeat(np.zeros(2**16, int))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": [0, 1]}, "batch 0 of epoch 0 is 0"),
        ({"batches": [[0], []]}, r"batch 1 of epoch 0 is \[\]"),
        ({"batches": [[0.5]]}, "integer indices"),
        ({"batches": [[30]]}, "dataset has 30"),
        ({"batches": []}, "no batch for epoch 0"),
        ({"batches": 8}, "must be a batch sampler"),
        ({"batches": iter([[0]])}, "iterator"),
        ({"batches": Endless()}, "endless"),
        ({"batches": [[0]], "shuffle": True}, "leave out shuffle"),
        ({"batches": [[0]], "drop_last": True}, "leaves nothing"),
    ],
)
def test_bad_batches_are_explained(options, message):
    with pytest.raises(InputError, match=message):
        batches(Data(EXAMPLES, **options), grad_agg_freq=2)
