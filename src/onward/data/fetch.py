"""Turning indices into a batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from onward.data import failures
from onward.data.shuffle import Indices
from onward.data.spec import Data
from onward.torchutil import rng
from onward.torchutil.tree import to_device

LoadRequest = tuple[int, Indices]
"""A microbatch's seed and its indices."""


class Fetcher:
    """Loads a requested microbatch, the same in any process. To a DataLoader it is a dataset."""

    def __init__(self, data: Data, source: str) -> None:
        self._dataset, self._source = data.dataset, source
        self._collate = data.collate_fn or default_collate

    def __getitem__(self, request: LoadRequest) -> Any:
        seed, indices = request
        rng.seed_all(seed)
        wanted = indices.tolist()
        if read_many := getattr(self._dataset, "__getitems__", None):
            try:
                return self._collate(read_many(wanted))
            except Exception as error:
                self._note_batch(error, wanted, lambda some: self._collate(read_many(some)))
                raise
        examples = self._read(wanted)
        try:
            return self._collate(examples)
        except Exception as error:
            self._note_batch(error, wanted, lambda some: self._collate(self._read(some)))
            raise

    def _read(self, indices: list[int]) -> list[Any]:
        dataset, examples = self._dataset, []
        try:
            for index in indices:
                examples.append(dataset[index])
        except Exception as error:
            failures.note_example(error, failures.name_in_dataset(dataset, index), self._source)
            raise
        return examples

    def _note_batch(
        self, error: Exception, indices: list[int], load: Callable[[list[int]], Any]
    ) -> None:
        names = [failures.name_in_dataset(self._dataset, index) for index in indices]
        failures.note_batch(error, load, indices, names, self._source)


class Gatherer:
    """For a dataset that is just tensors: gathers the batch that collating its examples would give.
    That runs no code of the user's, so it needs no seed and no workers."""

    def __init__(self, dataset: Any, subset: torch.Tensor | None) -> None:
        self._dataset, self._subset = dataset, subset
        self._bare = type(dataset) is torch.Tensor
        self.on_host = all(t.is_cpu for t in ([dataset] if self._bare else dataset.tensors))

    @classmethod
    def of(cls, data: Data) -> Self | None:
        dataset: Any = data.dataset
        layers: list[Any] = []
        while type(dataset) is Subset:
            layers.append(dataset)
            dataset = dataset.dataset
        plain = type(dataset) is torch.Tensor or (
            type(dataset).__getitem__ is TensorDataset.__getitem__
            and not hasattr(dataset, "__getitems__")
        )
        if not plain or data.collate_fn is not None:
            return None
        subset = None
        for layer in layers:
            inner = torch.as_tensor(layer.indices, dtype=torch.int64, device="cpu") % len(
                layer.dataset
            )
            subset = inner if subset is None else inner[subset]
        return cls(dataset, subset)

    def gather(self, indices: Indices) -> Any:
        index = torch.from_numpy(indices)
        if self._subset is not None:
            index = self._subset.index_select(0, index)
        if not self.on_host:
            return _Rows(self._dataset, index)
        if self._bare:
            return self._dataset.index_select(0, index)
        return [tensor.index_select(0, index) for tensor in self._dataset.tensors]


@dataclass(frozen=True)
class _Rows:
    """A batch of a dataset that lies on a GPU. It takes no memory there until it is moved."""

    dataset: Any
    index: torch.Tensor

    def pin_memory(self) -> Self:
        return replace(self, index=self.index.pin_memory())

    def to(self, device: torch.device) -> Any:
        bare = type(self.dataset) is torch.Tensor
        tensors = [self.dataset] if bare else self.dataset.tensors
        sent = {place: to_device(self.index, place) for place in {t.device for t in tensors}}
        rows = [tensor.index_select(0, sent[tensor.device]) for tensor in tensors]
        return to_device(rows[0] if bare else rows, device)
