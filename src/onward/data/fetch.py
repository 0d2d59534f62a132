"""Turning indices into a batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from onward import rng
from onward.data.shuffle import Indices
from onward.data.spec import Data
from onward.tree import to_device

Ticket = tuple[int, Indices]
"""A piece's seed and its indices."""


class Fetcher:
    """Loads the piece on a ticket, the same in any process. To a DataLoader it is a dataset."""

    def __init__(self, data: Data) -> None:
        self._dataset = data.dataset
        self._collate = data.collate_fn or default_collate

    def __getitem__(self, ticket: Ticket) -> Any:
        seed, indices = ticket
        rng.seed_all(seed)
        dataset = self._dataset
        if read_many := getattr(dataset, "__getitems__", None):
            return self._collate(read_many(indices.tolist()))
        return self._collate([dataset[index] for index in indices.tolist()])


def tensor_gatherer(data: Data, device: torch.device) -> Callable[[Indices], Any] | None:
    """If the dataset is just tensors: a function that gathers the batch that collating its
    examples would give. It runs no code of the user's, so it needs no seed and no workers."""
    dataset, subset = data.dataset, None
    while type(dataset) is Subset:
        inner = torch.as_tensor(dataset.indices, dtype=torch.int64) % len(dataset.dataset)  # type: ignore[arg-type]
        dataset, subset = dataset.dataset, inner if subset is None else inner[subset]
    bare = type(dataset) is torch.Tensor
    plain = type(dataset).__getitem__ is TensorDataset.__getitem__
    if data.collate_fn is not None or hasattr(dataset, "__getitems__") or not (bare or plain):
        return None
    tensors = [dataset] if bare else list(dataset.tensors)
    on_host = all(tensor.is_cpu for tensor in tensors)

    def gather(indices: Indices) -> Any:
        index = torch.from_numpy(indices)
        if subset is not None:
            index = subset.index_select(0, index)
        if on_host:
            batch = [tensor.index_select(0, index) for tensor in tensors]
        else:
            index = index.pin_memory() if device.type == "cuda" else index
            batch = [t.index_select(0, to_device(index, t.device)) for t in tensors]
        return batch[0] if bare else batch

    return gather
