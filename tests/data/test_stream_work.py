"""What Onward does to a stream's examples: transforms in the workers, and the shuffle buffer."""

import json
import os
import threading
import traceback

import datasets
import feeding
import numpy as np
import pytest
import torch
import toy
from feeding import batches, flat, jitter, steps
from hypothesis import given, settings
from hypothesis import strategies as st

from onward import Data
from onward.errors import CheckpointError, InputError, OnwardWarning


class Plain:
    def __init__(self, length, first=0):
        self.numbers = range(first, first + length)

    def __iter__(self):
        return iter(self.numbers)


class Stateful(Plain):
    place = reads = states = 0
    noise = 0.0

    def __iter__(self):
        while self.place < len(self.numbers):
            self.place += 1
            self.reads += 1
            yield self.numbers[self.place - 1] + self.noise * np.random.rand()
        self.place = 0

    def state_dict(self):
        self.states += 1
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Noisy(Stateful):
    noise = 0.5


@given(st.integers(1, 200), st.integers(1, 60), st.integers(1, 9), st.integers(0, 2**40))
def test_the_buffer_gives_each_example_once_an_epoch_and_none_very_late(length, buffer, size, seed):
    data, options = Data(Plain(length), shuffle_buffer=buffer), {"max_epochs": 2, "seed": seed}
    found = flat(steps(data, batch_size=size, **options))
    assert found == flat(steps(data, batch_size=size + 1, **options))
    for epoch in (found[:length], found[length:]):
        assert sorted(epoch) == [*range(length)]
        for turn, example in enumerate(epoch):
            assert example - buffer <= turn <= max(example, buffer) + 2 * buffer


@settings(max_examples=15)
@given(st.integers(20, 120), st.integers(1, 25), st.integers(1, 5), st.data())
def test_a_shuffled_stream_resumes_anywhere(tmp_path_factory, length, buffer, size, data):
    def make():
        return Data(Noisy(length), shuffle_buffer=buffer)

    at = sorted(data.draw(st.sets(st.integers(1, 44), min_size=1, max_size=3)))
    options = {"max_steps": 45, "batch_size": size, "grad_agg_schedule": {9: 2}}
    found = feeding.interrupted(make, tmp_path_factory.mktemp("run"), at, **options)
    assert found == batches(make(), **options)


def test_the_buffer_mixes():
    fits = Data(Plain(10), shuffle_buffer=10)
    firsts = np.bincount([epoch[0] for epoch in steps(fits, max_epochs=1000)])
    assert ((firsts - 100) ** 2 / 100).sum() < 27.9  # p = 0.001 at 9 degrees of freedom
    found = np.array(
        flat(steps(Data(Plain(5000), shuffle_buffer=100), max_epochs=1, batch_size=500))
    )
    assert np.abs(np.diff(found)).mean() > 50  # Shuffled blocks of 100 would give 33.


@pytest.mark.parametrize("buffer", [None, 100])
def test_a_resume_reads_little_again_and_the_state_is_seldom_copied(tmp_path, buffer):
    def fit(*callbacks):
        stream = Stateful(10**6)
        data, options = Data(stream, shuffle_buffer=buffer), {"run_dir": tmp_path}
        with pytest.raises((SystemExit, toy.Crash)):
            feeding.trainer(data, None, *callbacks, batch_size=4, options=options).fit()
        return stream

    assert fit(toy.At(990, feeding.terminate)).states < 990 / 20
    assert fit(toy.At(991, toy.crash)).reads <= (4 * buffer if buffer else 4 * 34)


@pytest.mark.parametrize("in_place", [False, True])
def test_what_a_callback_sets_in_a_stream_survives_an_unplanned_save(tmp_path, in_place):
    class Strided(Stateful):
        def __init__(self):
            self.stride = np.ones(1, int)

        def __iter__(self):
            while True:
                self.place += self.stride.item()
                yield self.place

        def state_dict(self):
            return {"place": self.place, "stride": self.stride}

        def load_state_dict(self, state):
            vars(self).update(state)

    def fit(watcher, *callbacks, **options):
        def widen(run):
            stream.stride.fill(3) if in_place else setattr(stream, "stride", np.full(1, 3))

        stream, others = Strided(), [toy.At(5, widen), *callbacks]
        feeding.trainer(stream, watcher, *others, max_steps=15, options=options).fit()

    fit(straight := feeding.Steps())
    with pytest.raises(SystemExit):
        fit(resumed := feeding.Steps(), toy.At(12, feeding.terminate), run_dir=tmp_path)
    fit(resumed, run_dir=tmp_path)
    assert resumed.batches == straight.batches and straight.batches[15][0][0] > 15 * 32


def test_a_stream_without_a_state_is_replayed_through_the_buffer(tmp_path):
    def make():
        return Data(Plain(50), shuffle_buffer=8)

    with pytest.warns(OnwardWarning, match="replayed"):
        found = feeding.interrupted(make, tmp_path, [5, 9, 20], max_steps=30, batch_size=4)
    assert found == batches(make(), max_steps=30, batch_size=4)


@pytest.mark.filterwarnings("ignore:This stream is an iterator")
@pytest.mark.parametrize("make", [lambda: iter(range(400)), lambda: Stateful(400)])
def test_further_fits_lose_nothing_that_was_read_ahead(make):
    def data():
        return Data(make(), shuffle_buffer=8, transform=jitter)

    options = {"max_steps": 40, "batch_size": 4}
    stop = toy.At(5, lambda run: run.stop())
    trainer = feeding.trainer(data(), watcher := feeding.Steps(), stop, num_workers=2, **options)
    assert (trainer.fit().step, trainer.fit().step) == (5, 40)
    assert [*watcher.batches.values()] == batches(data(), **options)


def test_a_fork_keeps_the_buffer_under_another_seed_and_step_size(tmp_path):
    def run(name, buffer=8, **options):
        paths = {"run_dir": tmp_path / name, "fork_from": tmp_path / "a" if name != "a" else None}
        return flat(steps(Data(Stateful(99), shuffle_buffer=buffer), options=paths, **options))

    found = run("a", max_steps=9, batch_size=4) + run("b", max_steps=11, batch_size=5, seed=1)
    assert sorted(found + run("b", max_epochs=1, batch_size=5, seed=1)) == [*range(99)]
    with pytest.raises(CheckpointError, match="shuffle_buffer was 8"):
        run("c", buffer=9)
    with pytest.raises(CheckpointError, match="shuffle_buffer was 8 and is now not set"):
        run("a", buffer=None, batch_size=4)


@pytest.mark.parametrize("kind", ["parquet", "json"])
def test_hugging_face_streaming_over_local_files(tmp_path, kind):
    files = [str(tmp_path / f"{shard}.{kind}") for shard in range(3)]
    for shard, file in enumerate(files):
        rows = datasets.Dataset.from_dict({"text": [json.dumps(40 * shard + n) for n in range(40)]})
        getattr(rows, f"to_{kind}")(file, batch_size=16)

    def make():
        stream = datasets.load_dataset(
            kind, data_files=files, split="train", streaming=True, cache_dir=str(tmp_path / "cache")
        )
        return Data(stream, shuffle_buffer=10, transform=lambda row: jitter(int(row.pop("text"))))

    options = {"max_epochs": 2, "batch_size": 4, "save_network_freq": 7}
    straight = batches(make(), **options)
    assert sorted(map(int, flat(flat(straight))[120:])) == [*range(120)]
    at = [2, 16, 23, 29, 30, 45, 52]
    assert feeding.interrupted(make, tmp_path / "run", at, (0, 2, 1), **options) == straight


@pytest.mark.parametrize("dataset", [Plain(23), range(23)])
def test_a_transform_is_seeded_by_the_position_alone(dataset):
    def make():
        return Data(dataset, transform=jitter)

    straight = steps(make(), max_epochs=2, batch_size=3)
    assert len({example % 1 for example in flat(straight)}) == 46
    assert flat(steps(make(), max_epochs=2, batch_size=5, num_workers=2)) == flat(straight)
    assert feeding.on_ranks(2, make, max_epochs=2, batch_size=3, num_workers=1) == [
        *map(sorted, straight)
    ]


def test_ranks_with_streams_of_their_own_shuffle_and_transform_them():
    def make():
        rank = int(os.environ["RANK"])
        return Data(Stateful(7 + 30 * rank, 100 * rank), transform=jitter, shuffle_buffer=4)

    options = {"max_epochs": 2, "batch_size": 2, "grad_agg_freq": 2}
    found = feeding.on_ranks(2, make, **options)
    assert feeding.on_ranks(2, make, num_workers=1, **options) == found
    assert sorted(map(int, flat(found))) == sorted(2 * [*range(7), *range(100, 137)])


def test_the_transform_runs_in_the_workers_in_validation_too():
    data = Data(Plain(9), transform=lambda _: os.getpid())
    assert len({*flat(steps(data, max_steps=4, batch_size=2, num_workers=2))} - {os.getpid()}) == 2
    pids = toy.dial(range(3), num_workers=1).predict(data, lambda model, x: x)
    assert os.getpid() not in torch.cat(pids).tolist()


def test_tensors_are_transformed_too():
    assert steps(Data(torch.arange(3), shuffle=False, transform=torch.neg), max_steps=1) == [
        [0, -1, -2]
    ]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dataset", [Plain(50), range(50)])
def test_an_error_names_the_example_and_waits_for_its_step(dataset, workers):
    data, watcher = Data(dataset, shuffle=False, transform=lambda n: 1 / (n - 21)), feeding.Steps()
    with pytest.raises(ZeroDivisionError) as error:
        feeding.trainer(data, watcher, batch_size=4, num_workers=workers).fit()
    assert "example 21 of the training" in "".join(traceback.format_exception_only(error.value))
    assert max(watcher.batches) == 6


def test_examples_that_cannot_reach_a_worker_are_an_error_and_no_hang():
    locks = Data(iter([threading.Lock()]), transform=id)
    with pytest.warns(OnwardWarning), pytest.raises(TypeError, match="pickled for the workers"):
        steps(locks, num_workers=1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Data(range(3), shuffle_buffer=2), "for streams"),
        (lambda: Data(Plain(3), shuffle_buffer=0), "shuffle_buffer must be a whole number"),
        (lambda: Data(Plain(3), shuffle=True), "use shuffle_buffer"),
        (lambda: Data(Plain(3), transform="flip"), "transform must be a function"),
    ],
)
def test_bad_options_are_explained(make, message):
    with pytest.raises(InputError, match=message):
        make()
