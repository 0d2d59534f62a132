"""Which examples each step gets."""

import tracemalloc

import numpy as np
import pytest
import support
import torch
import toy
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset, WeightedRandomSampler, random_split

from onward import Data
from onward.data.shuffle import BLOCK, permuted
from onward.errors import InputError

KEYS = st.integers(0, 2**64 - 1)


def batches(data, step=0, **settings):
    seen = []

    def loss_fn(model, batch):
        seen.append(batch[0] if isinstance(batch, list) else batch)
        return model(0)

    trainer = toy.dial(data, loss_fn, **settings)
    trainer.state.step = step
    trainer.fit()
    return [batch.tolist() for batch in seen]


@given(st.integers(1, 300) | st.integers(BLOCK - 2, 5 * BLOCK), KEYS, st.data())
def test_the_shuffle_is_a_permutation_that_can_be_entered_anywhere(length, key, data):
    whole = permuted(length, key, 0, length)
    assert np.array_equal(np.sort(whole), np.arange(length))
    start = data.draw(st.integers(0, length - 1))
    stop = data.draw(st.integers(start, length))
    assert np.array_equal(permuted(length, key, start, stop), whole[start:stop])


@pytest.mark.parametrize("length", [10, 10**5, 10**9])
def test_the_shuffle_is_even(length):
    pairs = np.array([permuted(length, key, 0, 2) for key in range(2000)]) * 10 // length
    for position in (0, 1):
        chi_squared = ((np.bincount(pairs[:, position], minlength=10) - 200) ** 2 / 200).sum()
        assert chi_squared < 27.9  # p = 0.001 at 9 degrees of freedom
    assert abs(np.corrcoef(pairs.T)[0, 1] + 1 / (length - 1)) < 0.08


def test_the_shuffle_never_changes():
    """A run that resumes in a later release must meet the examples that it would have met."""
    assert permuted(10, 1, 0, 10).tolist() == [8, 4, 3, 7, 0, 1, 5, 9, 6, 2]
    assert permuted(10**9, 1, 10**8, 10**8 + 3).tolist() == [103719757, 215668831, 228198336]


@given(st.integers(1, 30), st.integers(1, 7), st.integers(1, 3), st.integers(0, 2**40))
def test_every_example_counts_once_an_epoch(length, size, count, seed):
    seen = batches(
        torch.arange(length), max_epochs=2, batch_size=size, grad_agg_freq=count, seed=seed
    )
    flat = [index for batch in seen for index in batch]
    assert sorted(flat[:length]) == sorted(flat[length:]) == list(range(length))
    assert max(map(len, seen)) <= size


def test_seeds_and_epochs_never_share_a_shuffle():
    runs = [batches(torch.arange(20), max_epochs=3, seed=seed) for seed in (0, 1, 2**32)]
    assert len({tuple(epoch) for run in runs for epoch in run}) == 9


def test_a_billion_examples_need_no_memory():
    batches(range(10), max_steps=1)
    tracemalloc.start()
    (batch,) = batches(range(10**9), step=10**7, max_steps=10**7 + 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(batch)) == 32 and peak < 10 * 2**20


def test_no_shuffle_and_drop_last():
    data = Data(torch.arange(7), shuffle=False, drop_last=True)
    assert batches(data, max_epochs=2, batch_size=3) == [[0, 1, 2], [3, 4, 5]] * 2


def test_ones_own_order():
    data = Data(torch.arange(9), order=lambda epoch: [epoch, 8, 8])
    assert batches(data, max_epochs=2, batch_size=2) == [[0, 8], [8], [1, 8], [8]]


def test_a_sampler_is_seeded_by_the_epoch():
    data = Data(torch.arange(4), order=WeightedRandomSampler([0, 1, 1, 1], 30))
    first, second = batches(data, max_epochs=2)
    assert first != second and set(first) == {1, 2, 3}
    assert batches(data, step=1, max_steps=2) == [second]


def test_tensors_are_gathered_as_collating_would():
    part, _ = random_split(TensorDataset(torch.randn(20, 3), torch.arange(20)), [13, 7])
    slow = Data(part, collate_fn=torch.utils.data.default_collate)
    assert batches(part, max_epochs=2, batch_size=5) == batches(slow, max_epochs=2, batch_size=5)


def test_getitems_is_honoured():
    class Bulk(list):
        def __getitems__(self, indices):
            return [10 * index for index in indices]

    assert batches(Data(Bulk([0] * 3), shuffle=False), max_steps=1) == [[0, 10, 20]]


def test_workers_change_nothing(tmp_path):
    toy.job(tmp_path / "none").fit()
    toy.job(tmp_path / "two", num_workers=2).fit()
    support.assert_same_run(tmp_path / "two", tmp_path / "none")


def test_workers_carry_tensors_of_any_kind():
    def collate(_):
        return torch.arange(6).view(2, 3).T, torch.ones(300, 300), torch.ones(2).bfloat16()

    def loss_fn(model, batch):
        torch.testing.assert_close(batch, collate(None))
        return model(0)

    assert (
        toy.dial(Data([0], collate_fn=collate), loss_fn, num_workers=1, max_steps=2).fit().step == 2
    )


def test_an_error_in_a_worker_reaches_the_user():
    with pytest.raises(ZeroDivisionError):
        batches(Data([0], collate_fn=lambda _: 1 / 0), num_workers=1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (list, "empty"),
        (lambda: "data.csv", "no dataset"),
        (lambda: (torch.ones(5), torch.ones(5)), "TensorDataset"),
        (lambda: Data([1, 2], drop_last=True), "leaves nothing"),
        (lambda: Data([1, 2], order=[0, 2]), "dataset has 2"),
        (lambda: Data([1, 2], order=[[0], [1]]), "flat"),
        (lambda: Data([1, 2], order=lambda epoch: [0] * (epoch + 1)), "same length"),
        (lambda: Data([1, 2], batch_size=3), "TrainingConf"),
        (lambda: toy.Stream(0), "must not be empty"),
    ],
)
def test_bad_data_is_explained(make, message):
    with pytest.raises(InputError, match=message):
        batches(make())
