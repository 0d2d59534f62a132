"""Where a stream goes on: in a fit that begins at a later step, and inside wrappers."""

import signal
import warnings

import datasets
import pytest
import torch
import toy
from torch.utils.data import IterableDataset
from torchdata import nodes

from onward import Data
from onward.errors import InputError, OnwardWarning


class Plain(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


class Stateful(Plain):
    place = 0

    def __iter__(self):
        while self.place < self.length:
            self.place += 1
            yield self.place - 1
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def rows(length):
    return datasets.Dataset.from_dict({"id": range(length)}).to_iterable_dataset(num_shards=2)


def ids(examples):
    return torch.tensor([each["id"] if isinstance(each, dict) else each for each in examples])


STREAMS = {
    "plain": Plain,
    "stateful": Stateful,
    "generator": lambda length: (index for index in range(length)),
    "iterator": lambda length: iter(range(length)),
    "hugging_face": rows,
    "torchdata": lambda length: nodes.Loader(nodes.IterableWrapper(range(length))),
}


def watched(stream, seen, options=None, first_step=0, **settings):
    def loss_fn(model, x):
        seen.extend(x.tolist())
        return model(x)

    data = Data(stream, collate_fn=ids, first_step=first_step)
    return toy.dial(data, loss_fn, batch_size=4, options=options, **settings)


@pytest.mark.filterwarnings("ignore:This stream is an iterator")
@pytest.mark.parametrize("kind", STREAMS)
def test_a_fit_from_step_5_goes_on_at_example_20(tmp_path, kind):
    first = watched(STREAMS[kind](40), [], max_steps=5)
    first.fit()
    first.state.save_checkpoint(tmp_path / "five")
    for move in (
        lambda s: s.restore_checkpoint(tmp_path / "five"),
        lambda s: setattr(s, "step", 5),
    ):
        trainer = watched(STREAMS[kind](40), seen := [], max_steps=7)
        move(trainer.state)
        with pytest.warns(OnwardWarning, match="first 5 steps are read and passed over"):
            trainer.fit()
        assert seen == [*range(20, 28)]


@pytest.mark.filterwarnings("ignore:This stream is an iterator", "ignore:The stream can't restore")
@pytest.mark.parametrize("with_folder", [False, True])
@pytest.mark.parametrize("kind", STREAMS)
def test_further_fits_go_on_where_the_last_ended(tmp_path, kind, with_folder):
    options = {"run_dir": tmp_path if with_folder else None}
    trainer = watched(STREAMS[kind](30), seen := [], options)
    one_epoch = kind in ("generator", "iterator")
    for trainer.conf.max_steps in (2, 2, 3, 7, 8) if one_epoch else (2, 2, 3, 7, 8, 10, 19):
        trainer.fit()
    assert seen == ([*range(30)] if one_epoch else [*range(30)] * 2 + [*range(12)])


@pytest.mark.filterwarnings("ignore:This fit begins")
def test_a_later_step_counts_epochs_and_may_lie_behind_the_stream(tmp_path):
    trainer = watched(Stateful(10), seen := [], max_epochs=5)
    trainer.state.step = 4
    trainer.state.save_checkpoint(tmp_path / "four")
    assert trainer.fit().step == trainer.fit().step == 15
    trainer.state.restore_checkpoint(tmp_path / "four")
    assert trainer.fit().step == 15 and seen == ([*range(10)] * 4)[4:] * 2


@pytest.mark.filterwarnings("ignore:This stream is an iterator")
def test_an_iterator_cannot_go_far_back():
    trainer = watched(iter(range(99)), [], max_steps=20)
    trainer.fit()
    trainer.state.step = 2
    with pytest.raises(InputError, match="Build the stream again"):
        trainer.fit()


def test_a_stream_for_a_later_phase_begins_at_its_first_step():
    trainer = watched(Plain(40), seen := [], first_step=5, max_steps=7)
    trainer.state.step = 5
    trainer.fit()
    assert seen == [*range(8)]


class Packer(IterableDataset):
    """Adds up pairs, and passes on the state of the stream that `source()` gives."""

    def __init__(self, source):
        self.source, self.passes = source, 0

    def __iter__(self):
        examples = iter(self.source())
        for first, second in zip(examples, examples, strict=True):
            yield 10_000 * self.passes + 100 * first["id"] + second["id"]
        self.passes += 1

    def state_dict(self):
        return {"inner": self.source().state_dict(), "passes": self.passes}

    def load_state_dict(self, state):
        self.source().load_state_dict(state["inner"])
        self.passes = state["passes"]


class Lazy(IterableDataset):
    inner = saved = None

    def __init__(self, make):
        self.make = make

    def __iter__(self):
        self.inner = self.make()
        if self.saved is not None:
            self.inner.load_state_dict(self.saved)
        self.saved = None
        return iter(self.inner)

    def state_dict(self):
        return {"inner": None if self.inner is None else self.inner.state_dict()}

    def load_state_dict(self, state):
        self.saved = state["inner"]


def in_a_closure(stream):
    return Packer(lambda: stream)


def in_a_global(stream):
    globals()["SOURCES"] = {"web": [stream]}
    return Packer(lambda: SOURCES["web"][0])  # noqa: F821


WRAPPERS = {
    "closure": lambda make: in_a_closure(make()),
    "global": lambda make: in_a_global(make()),
    "lazy": Lazy,
    "torchdata": lambda make: nodes.Loader(nodes.IterableWrapper(make())),
}


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_hugging_face_stream_resumes_exactly(tmp_path, wrapper, shuffled):
    def fit(run_dir, seen, leave_at=None):
        def make():
            return rows(40).shuffle(seed=0, buffer_size=8) if shuffled else rows(40)

        term = toy.At(leave_at, lambda run: signal.raise_signal(signal.SIGTERM))
        options = {"run_dir": run_dir, "callbacks": [term]}
        try:
            watched(WRAPPERS[wrapper](make), seen, options, max_steps=33).fit()
        except SystemExit:
            assert leave_at is not None

    fit(tmp_path / "straight", straight := [])
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        resumed = []
        for leave_at in (3, 12, 20, 22, None):
            fit(tmp_path / "resumed", resumed, leave_at)
    assert resumed == straight
    ours = [str(w.message) for w in said if issubclass(w.category, OnwardWarning)]
    assert len(ours) == 4 * shuffled and all("replayed" in message for message in ours)
