import signal
import warnings
from contextlib import nullcontext

import datasets
import pytest
import support
import torch
import toy
from torchdata import nodes

from onward import Data
from onward.errors import OnwardWarning


def hugging_face():
    rows = datasets.Dataset.from_dict({"index": range(10)})
    return rows.to_iterable_dataset(num_shards=2)


def from_rows(stream):
    examples = toy.Noisy()

    def collate(rows):
        return torch.utils.data.default_collate([examples[row["index"]] for row in rows])

    return Data(stream, collate_fn=collate)


class Shuffling(toy.StatefulStream):
    def __iter__(self):
        self.indices = torch.randperm(10).tolist()
        return super().__iter__()


STREAMS = {
    "shuffling": (Shuffling, False),
    "stateful": (toy.StatefulStream, False),
    "plain": (toy.Stream, True),
    "hugging_face": (lambda: from_rows(hugging_face()), False),
    "shuffle_buffer": (lambda: from_rows(hugging_face().shuffle(seed=0, buffer_size=4)), True),
    "torchdata": (
        lambda: from_rows(nodes.Loader(nodes.IterableWrapper([{"index": i} for i in range(10)]))),
        False,
    ),
}


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("kind", STREAMS)
def test_a_stream_resumes_within_and_between_epochs(tmp_path, kind, size):
    stream, replayed = STREAMS[kind]

    def fit(run_dir, leave_at=None):
        term = toy.At(leave_at, lambda run: signal.raise_signal(signal.SIGTERM))
        settings = {"max_steps": 20, "batch_size": size, "grad_agg_freq": 1, "summary_freq": 1}
        with pytest.raises(SystemExit) if leave_at else nullcontext():
            toy.job(run_dir, data=stream(), callbacks=[term], **settings).fit()

    fit(tmp_path / "straight")
    fit(tmp_path / "resumed", 4)
    for leave_at in (7, 10, 13, None):
        with pytest.warns(OnwardWarning, match="replayed") if replayed else nullcontext():
            fit(tmp_path / "resumed", leave_at)
    support.assert_same_run(tmp_path / "resumed", tmp_path / "straight")
    assert len(support.read_log(tmp_path / "resumed")) == 20


def test_a_stateful_stream_reads_no_consumed_example(tmp_path):
    toy.job(tmp_path, data=toy.StatefulStream(100), max_steps=5, cosine=False).fit()
    stream = toy.StatefulStream(100)
    toy.job(tmp_path, data=stream, max_steps=6, cosine=False).fit()
    assert min(stream.examples.read) == 20


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [4, 4, 2]), (True, [4, 4])])
def test_epochs_of_a_stream(drop_last, sizes):
    seen = []

    def loss_fn(model, batch):
        seen.append(len(batch[0]))
        return model(0)

    trainer = toy.dial(Data(toy.Stream(), drop_last=drop_last), loss_fn, batch_size=4, max_epochs=2)
    assert trainer.fit().reason == "max_epochs" and seen == 2 * sizes


def test_validating_on_a_stream():
    trainer = toy.dial(torch.ones(1), lambda model, batch: batch[2].double().mean(), batch_size=4)
    assert trainer.validate(toy.Stream(11)) == {"validation/loss": 5}


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [(toy.Stream(), {"num_workers": 2}, "main process"), (iter([1.0] * 9), {}, "iterator")],
)
def test_what_a_stream_cannot_promise_is_said_before_training(data, settings, message):
    with warnings.catch_warnings(record=True) as said, pytest.raises(toy.Crash):
        warnings.simplefilter("always")
        toy.dial(data, lambda model, batch: toy.crash(None), **settings).fit()
    assert message in str(said[0].message)
