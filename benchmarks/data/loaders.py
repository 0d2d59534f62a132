"""The same batches of int64 tokens, by hand and with each library, set up as fast as it allows.

A loader takes the sources and a step, and gives an iterator of the batches from that step on.
Neither peer reads token files, so each gets the thinnest wrapper around a memory map.
"""

import mmap
from bisect import bisect_right
from importlib.util import find_spec
from itertools import accumulate, count, cycle

import numpy as np
import torch
from torch import nn

from onward import Trainer, TrainingConf, TrainState
from onward.data import Mixture, Tokens

BATCH, LENGTH = 32, 1024
_BARE_STEPS = 4096  # They read far more than a processor's cache holds.


def mixture(sources):
    return Mixture(
        {source.folder.name: Tokens(source.folder, LENGTH) for source in sources},
        {source.folder.name: source.weight for source in sources},
    )


def train(data, on_batch, *, first=0, last=1, run_dir=None):
    """Onward has no loader apart from its Trainer, so this one trains a single number."""

    def loss_fn(model, batch):
        on_batch(batch)
        return model.weight.sum()

    model = nn.Linear(1, 1, bias=False)
    state = TrainState(model, torch.optim.SGD(model.parameters()), first)
    conf = TrainingConf(max_steps=last, batch_size=BATCH, device="cpu")
    Trainer(state, loss_fn, data, conf, run_dir=run_dir).fit()


def bare_slices(sources, *, plain=False):
    """Random windows, chosen beforehand. A `plain` array is quicker to slice than a np.memmap."""
    maps = [np.memmap(path, np.uint16, "r") for source in sources for path in source.shards]
    maps = [np.asarray(tokens) for tokens in maps] if plain else maps
    weights = np.array([source.weight for source in sources for _ in source.shards])
    random = np.random.default_rng(0)
    shards = random.choice(len(maps), (_BARE_STEPS, BATCH), p=weights / weights.sum())
    starts = random.integers(len(maps[0]) // LENGTH, size=(_BARE_STEPS, BATCH)) * LENGTH
    chosen = np.stack([shards, starts], axis=-1).tolist()
    return (
        np.stack([maps[shard][at : at + LENGTH] for shard, at in windows], dtype=np.int64)
        for windows in cycle(chosen)
    )


def _rows(path):
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    mapping.madvise(mmap.MADV_RANDOM)  # As Onward does, or each read would fetch far more.
    tokens = np.frombuffer(mapping, np.uint16)
    return tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH)


class _Windows:
    """A source for Grain. It maps a shard when that is first read, and checks nothing."""

    def __init__(self, paths):
        self._paths, self._rows = paths, {}
        counts = (path.stat().st_size // (2 * LENGTH) for path in paths)
        *self._firsts, self._count = accumulate(counts, initial=0)

    def __len__(self):
        return self._count

    def __getitem__(self, index):
        shard = bisect_right(self._firsts, index) - 1
        if shard not in self._rows:
            self._rows[shard] = _rows(self._paths[shard])
        return self._rows[shard][index - self._firsts[shard]]


def grain(sources, step=0):
    from grain import MapDataset, ReadOptions

    shuffled = [
        MapDataset.source(_Windows(source.shards)).shuffle(seed).repeat()
        for seed, source in enumerate(sources)
    ]
    mixed = MapDataset.mix(shuffled, [source.weight for source in sources])
    batches = mixed.batch(BATCH, batch_fn=lambda rows: np.stack(rows, dtype=np.int64))
    # Its docs advise no threads for data that is in memory.
    iterator = iter(batches.to_iter_dataset(ReadOptions(num_threads=0, prefetch_buffer_size=0)))
    iterator.set_state({"next_index": step})
    return iterator


def _arrow_dataset(source):
    """It points into the maps, as a Dataset points into its own Arrow files."""
    import datasets
    import pyarrow as pa

    datasets.disable_progress_bars()
    tokens = (pa.array(_rows(path).ravel()) for path in source.shards)
    rows = pa.chunked_array(pa.FixedSizeListArray.from_arrays(part, LENGTH) for part in tokens)
    # Without a fingerprint it would hash all tokens.
    return datasets.Dataset(pa.table({"tokens": rows}), fingerprint=source.folder.name)


def _interleaved(parts, sources):
    import datasets

    total = sum(source.weight for source in sources)
    shares = [source.weight / total for source in sources]
    return datasets.interleave_datasets(parts, shares, seed=0, stopping_strategy="all_exhausted")


def _from_arrow(tables):
    """Quicker than its "numpy" and "torch" formats, which go through the rows one by one."""
    for table in tables:
        tokens = table["tokens"].combine_chunks().flatten().to_numpy()
        yield tokens.astype(np.int64).reshape(-1, LENGTH)


def datasets_indexed(sources, step=0):
    """It first builds an index of the whole mixture."""
    shuffled = [_arrow_dataset(source).shuffle(seed) for seed, source in enumerate(sources)]
    mixed = _interleaved(shuffled, sources).with_format("arrow")
    steps = len(mixed) // BATCH
    starts = (number % steps * BATCH for number in count(step))
    return _from_arrow(mixed[at : at + BATCH] for at in starts)


def datasets_stream(sources, step=0):
    """It shuffles only within a buffer, and reaches a step by reading all those before."""
    streams = [
        _arrow_dataset(source).to_iterable_dataset().with_format("arrow").shuffle(seed)
        for seed, source in enumerate(sources)
    ]
    mixed = _interleaved(streams, sources)
    mixed = mixed.skip(step * BATCH) if step else mixed
    return _from_arrow(mixed.with_format("arrow").iter(BATCH))


def installed_peers():
    peers = {"Grain": grain} if find_spec("grain") else {}
    if find_spec("datasets"):
        peers |= {"datasets, indexed": datasets_indexed, "datasets, stream": datasets_stream}
    return peers
