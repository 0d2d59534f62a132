"""Batches of a dataset that is just tensors."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch.utils.data import Subset, TensorDataset

from onward.data.shuffle import Indices
from onward.data.spec import Data
from onward.torchutil.tree import to_device


class Gatherer:
    """Gathers the batch that collating the examples would give. That runs no code of the user's,
    so it needs no seed and no workers."""

    def __init__(self, dataset: Any, subset: torch.Tensor | None) -> None:
        self._dataset, self._subset = dataset, subset
        self._bare = type(dataset) is torch.Tensor
        self.on_host = all(t.is_cpu for t in ([dataset] if self._bare else dataset.tensors))

    @classmethod
    def of(cls, data: Data) -> Self | None:
        """None if the examples have to be loaded one by one."""
        dataset: Any = data.dataset
        layers: list[Any] = []
        while type(dataset) is Subset:
            layers.append(dataset)
            dataset = dataset.dataset
        plain = type(dataset) is torch.Tensor or (
            type(dataset).__getitem__ is TensorDataset.__getitem__
            and not hasattr(dataset, "__getitems__")
        )
        if not plain or data.collate_fn is not None or data.transform is not None:
            return None
        subset = None
        for layer in layers:
            size = len(layer.dataset)
            inner = torch.as_tensor(layer.indices, dtype=torch.int64, device="cpu")
            if ((inner < -size) | (inner >= size)).any():
                return None  # Loading that example then raises the dataset's own IndexError.
            inner = inner % size  # index_select takes no negative index.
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
