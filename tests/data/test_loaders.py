"""A DataLoader where data is expected."""

import multiprocessing
import operator
import warnings

import datasets
import feeding
import pytest
import ranks
import torch
import toy
from feeding import batches, flat
from torch.utils import data as td
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from onward import Data, TrainingConf, setup
from onward.data import Mixture
from onward.errors import InputError, OnwardWarning

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")

EXAMPLES = range(10)


def seeded():
    return torch.Generator().manual_seed(5)


def doubled(examples):
    return 2 * torch.tensor(examples)


def ids(rows):
    return torch.tensor([row["id"] for row in rows])


class Counted(td.IterableDataset):
    place = 0

    def __iter__(self):
        while self.place < 22:
            self.place += 1
            yield self.place
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Counts(td.Dataset):
    reads = 0

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.reads += 1
        return 100 * self.reads + index

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


def rows():
    return datasets.Dataset.from_dict({"id": range(22)}).to_iterable_dataset(num_shards=2)


LOADERS = {
    "plain": lambda: DataLoader(EXAMPLES, 4),
    "collate_fn, drop_last": lambda: DataLoader(EXAMPLES, 4, collate_fn=doubled, drop_last=True),
    "workers": lambda: DataLoader(EXAMPLES, 4, num_workers=1, persistent_workers=True),
    "list": lambda: DataLoader(EXAMPLES, 4, sampler=[9, 9, 1, 2, 3]),
    "weighted": lambda: DataLoader(
        EXAMPLES, 4, sampler=td.WeightedRandomSampler(EXAMPLES, 11, generator=seeded())
    ),
    "batch sampler": lambda: DataLoader(
        EXAMPLES,
        batch_sampler=td.BatchSampler(td.RandomSampler(EXAMPLES, generator=seeded()), 3, True),
    ),
    "stream": lambda: DataLoader(Counted(), 4, collate_fn=doubled),
    "stateful, shuffled": lambda: StatefulDataLoader(
        EXAMPLES, 4, sampler=td.RandomSampler(EXAMPLES, generator=seeded())
    ),
    "stateful stream": lambda: StatefulDataLoader(Counted(), 4, collate_fn=doubled),
    "stateful dataset": lambda: StatefulDataLoader(Counts(), 4, shuffle=True),
    "stateful Hugging Face": lambda: StatefulDataLoader(rows(), 4, collate_fn=ids, drop_last=True),
}


def plain_loop(make, epochs):
    torch.manual_seed(0)
    loader, found = make(), []
    if loader.num_workers:
        loader.multiprocessing_context = "fork"  # Python 3.14's default can't take local classes.
    for epoch in range(epochs):
        getattr(loader.dataset, "set_epoch", int)(epoch)
        found += [[batch.tolist()] for batch in loader]
    return found


@pytest.mark.parametrize("kind", LOADERS)
def test_a_run_gets_the_loaders_own_batches_through_restarts(tmp_path, kind):
    expected = plain_loop(LOADERS[kind], 5)
    at = [1, 2, len(expected) * 2 // 5, 7, 8]
    assert (
        feeding.interrupted(LOADERS[kind], tmp_path, sorted({*at}), max_epochs=5, batch_size=4)
        == expected
    )


@pytest.mark.parametrize("lengths", [(6, 6), (3, 11)])
def test_a_stateful_loader_keeps_its_workers_and_resumes_inside_a_batch(tmp_path, lengths):
    class Parts(Counted):
        def __iter__(self):
            worker = td.get_worker_info().id
            while self.place < lengths[worker]:
                self.place += 1
                yield 100 * worker + self.place

    def make():
        return StatefulDataLoader(Parts(), 2, num_workers=2)

    settings = {"max_epochs": 2, "batch_size": 2, "save_network_freq": 2}
    found = feeding.interrupted(make, tmp_path, [3, 5, 7, 11], **settings)
    assert flat(flat(found)) == flat(flat(plain_loop(make, 2)))
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_loader_over_a_stream_without_a_state_is_replayed(tmp_path, workers):
    class Plain(td.IterableDataset):
        def __iter__(self):
            return iter(range(22))

    def make():
        return StatefulDataLoader(Plain(), 4, num_workers=workers)

    settings = {"max_epochs": 2, "batch_size": 4, "save_network_freq": 2}
    with pytest.warns(OnwardWarning, match="replayed"):
        assert feeding.interrupted(make, tmp_path, [2, 5, 6, 9], **settings) == plain_loop(make, 2)


def test_a_stateful_loader_uses_the_state_of_its_streams_iterator(tmp_path):
    class Cursor(Counted):
        def __iter__(self):
            return self

        def __next__(self):
            if self.place == 22:
                raise StopIteration
            self.place += 1
            return self.place

    class Source(td.IterableDataset):
        def __iter__(self):
            return Cursor()

    def make():
        return StatefulDataLoader(Source(), 4)

    found = feeding.interrupted(make, tmp_path, [2, 5, 6, 9], max_epochs=2, batch_size=4)
    assert found == plain_loop(make, 2)


def test_shuffle_is_onwards_own_and_data_adds_to_a_loader():
    settings = {"max_epochs": 2, "batch_size": 4}
    assert batches(DataLoader(EXAMPLES, 4, shuffle=True), **settings) == batches(
        EXAMPLES, **settings
    )
    assert batches(Data(DataLoader(EXAMPLES, 4), transform=operator.neg), **settings)[0] == [
        [0, -1, -2, -3]
    ]
    stateful = StatefulDataLoader(EXAMPLES, 4, shuffle=True)
    assert batches(stateful, **settings) == batches(EXAMPLES, **settings)
    mixture = Mixture({"only": EXAMPLES})
    assert batches(DataLoader(mixture, 32), max_steps=2) == batches(mixture, max_steps=2)


def test_the_loaders_workers_do_the_loading():
    def worker(examples):
        return torch.tensor([td.get_worker_info().num_workers])

    assert batches(DataLoader(EXAMPLES, 32, num_workers=2, collate_fn=worker), max_steps=1) == [
        [[2]]
    ]


def test_validation_takes_the_loaders_batch_size():
    trainer = toy.dial(EXAMPLES, lambda model, x: x.double().mean())
    assert trainer.validate({"a": DataLoader(EXAMPLES, 3)}) == {"validation/a/loss": 4.5}
    assert [*map(len, trainer.predict(DataLoader(EXAMPLES, 3), lambda model, x: x))] == [3, 3, 3, 1]


def test_a_distributed_sampler_gives_every_example_once():
    def make():
        return DataLoader(range(11), 2, sampler=td.DistributedSampler(range(11)))

    found = flat(feeding.on_ranks(2, make, max_epochs=2, batch_size=2, grad_agg_freq=2))
    assert sorted(found[:11]) == sorted(found[11:]) == [*range(11)] and found[:11] != found[11:]

    def halved(rank):
        setup(TrainingConf(device="cpu"))
        with warnings.catch_warnings(record=True, action="always") as said:
            toy.dial(make(), batch_size=2)
        return [str(warning.message) for warning in said]

    assert "set grad_agg_freq to 2" in ranks.results(2, halved)[0][0]


def test_a_batch_sampler_of_one_ranks_share_is_refused():
    def main(rank):
        setup(TrainingConf(device="cpu"))
        batches(
            DataLoader(
                EXAMPLES, batch_sampler=td.BatchSampler(td.DistributedSampler(EXAMPLES), 2, False)
            )
        )

    assert all("its own share" in str(error) for error in ranks.outcomes(2, main))


class Moving(DataLoader):
    def __iter__(self):
        return map(torch.neg, super().__iter__())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DataLoader(EXAMPLES, 16), r"is 16, and the config's is 32.*batch_size=16"),
        (
            lambda: DataLoader(EXAMPLES, 32, num_workers=2),
            "num_workers is 2, and the config's is 1",
        ),
        (lambda: DataLoader(EXAMPLES, None), "batch_size=None"),
        (lambda: DataLoader(EXAMPLES, 32, num_workers=1, worker_init_fn=print), "worker_init_fn"),
        (lambda: DataLoader(EXAMPLES, 32, num_workers=1, in_order=False), "in_order"),
        (lambda: DataLoader(EXAMPLES, 32, num_workers=1, timeout=5), "timeout"),
        (
            lambda: DataLoader(EXAMPLES, 32, num_workers=1, multiprocessing_context="spawn"),
            "multiprocessing_context",
        ),
        (
            lambda: DataLoader(Mixture({"a": EXAMPLES}), 32, sampler=[0]),
            "Mixture has its own order",
        ),
        (lambda: DataLoader(EXAMPLES, 32, sampler=iter([0])), "iterator as its sampler"),
        (lambda: StatefulDataLoader(Counts(), batch_sampler=[[0]]), "dataset with a state"),
        (lambda: Moving(EXAMPLES, 32), "Moving has an __iter__ of its own"),
        (lambda: Data(DataLoader(EXAMPLES, 32), shuffle=True), "Give shuffle to the DataLoader"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(make, message):
    with pytest.raises(InputError, match=message):
        toy.dial(make(), num_workers=1)
