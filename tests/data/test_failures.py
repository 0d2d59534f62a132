"""An error from the data names the example, and keeps its type."""

import traceback

import pytest
import torch
import toy
from torch.utils.data import IterableDataset, Subset

from onward import Data

BAD = 4321


def checked(index):
    if index == BAD:
        raise OSError("truncated")
    return index


class Single:
    def __len__(self):
        return 5000

    def __getitem__(self, index):
        return checked(index)


class Bulk(Single):
    def __getitems__(self, indices):
        return [*map(checked, indices)]


class Stream(IterableDataset):
    def __init__(self, each=checked):
        self.each = each

    def __iter__(self):
        return map(self.each, range(5000))


def collate(examples):
    return torch.tensor([*map(checked, examples)])


DATA = {
    "getitem": Single(),
    "getitems": Bulk(),
    "collate_fn": Data(range(5000), collate_fn=collate),
    "stream": Stream(),
    "stream's collate_fn": Data(Stream(int), collate_fn=collate),
}


def told(kind, action):
    with pytest.raises(kind) as caught:
        action()
    return "".join(traceback.format_exception_only(caught.value))


@pytest.mark.parametrize(
    ("name", "workers"),
    [(name, workers) for name in DATA for workers in (0, 1) if not (workers and "stream" in name)],
)
def test_the_example_is_named(name, workers):
    trainer = toy.dial(DATA[name], batch_size=250, grad_agg_freq=2, num_workers=workers)
    assert f"example {BAD} of the training data" in told(OSError, trainer.fit)
    validating = told(OSError, lambda: trainer.validate(DATA[name]))
    assert f"example {BAD} of the data to validate" in validating


def test_behind_a_subset_the_datasets_own_index_is_named_too():
    trainer = toy.dial(Subset(Subset(Single(), range(4000, 5000)), range(300, 400)))
    assert f"example 21 (index {BAD} of the Single)" in told(OSError, trainer.fit)


def test_where_no_example_fails_alone_or_all_do_the_batch_is_listed():
    ragged = Data([torch.ones(1), torch.ones(1), torch.ones(2)], order=[2, 0, 1])
    assert "training data: 2, 0, 1." in told(RuntimeError, toy.dial(ragged).fit)
    broken = Data(range(3), shuffle=False, collate_fn=lambda _: 1 / 0)
    assert "training data: 0, 1, 2." in told(ZeroDivisionError, toy.dial(broken).fit)
