"""Data: a dataset, and how to batch it."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from onward.checks import whole_number
from onward.errors import InputError


@dataclass(frozen=True, eq=False)
class Data:
    """A dataset with more control than passing it bare.

    Args:
        dataset: has `__len__` and `__getitem__`, or else is iterable (a stream).
        collate_fn: makes a batch from a list of examples; torch's by default.
        shuffle: by default training data is shuffled anew each epoch, and other data is not.
        order: `order(epoch)` returns that epoch's indices; a sampler or a list does too. The
            global generators are seeded for it. Every epoch must have the same length.
        drop_last: leave out an epoch's last step if it is short.
        batch_size: for validation and prediction; by default the config's.
        per_rank: whether each rank's stream holds only its own examples. By default the ranks
            compare their first example to find out.
        first_step: the step that a stream's first example belongs to. A fit that begins at a
            later step passes over the examples of the steps between.
    """

    dataset: Any
    _: KW_ONLY
    collate_fn: Callable[[list[Any]], Any] | None = None
    shuffle: bool | None = None
    order: Callable[[int], Any] | Iterable[int] | None = None
    drop_last: bool = False
    batch_size: int | None = None
    per_rank: bool | None = None
    first_step: int = 0

    def __post_init__(self) -> None:
        dataset = self.dataset
        if isinstance(dataset, DataLoader):
            raise InputError(_instead_of_loader(dataset))
        if type(dataset) is tuple and dataset and all(map(torch.is_tensor, dataset)):
            raise InputError("Pass a tuple of tensors as torch.utils.data.TensorDataset(*tensors).")
        if isinstance(dataset, str | bytes | dict) or not (_is_indexed(dataset) or self.is_stream):
            raise InputError(
                f"A {type(dataset).__name__} is no dataset: that has __len__ and __getitem__ "
                "with integer indices, or is an iterable of examples."
            )
        if self.is_stream and (self.shuffle or self.order is not None):
            raise InputError("A stream comes in its own order. Shuffle inside it instead.")
        if not self.is_stream and len(dataset) == 0:
            raise InputError(f"The {type(dataset).__name__} is empty. Check its path and filters.")
        if not self.is_stream and self.per_rank:
            raise InputError("per_rank is for streams. Give every rank the whole indexed dataset.")
        if not self.is_stream and self.first_step:
            raise InputError("first_step is for streams. An indexed dataset follows the step.")
        object.__setattr__(self, "first_step", whole_number(self.first_step, "first_step", 0))
        if self.shuffle and self.order is not None:
            raise InputError("Give shuffle or order, not both: an order does its own shuffling.")
        if self.batch_size is not None:
            object.__setattr__(self, "batch_size", whole_number(self.batch_size, "batch_size"))

    @property
    def is_stream(self) -> bool:
        return not _is_indexed(self.dataset) and isinstance(self.dataset, Iterable)


def as_data(data: Any) -> Data:
    return data if isinstance(data, Data) else Data(data)


def as_named_data(data: Any) -> dict[str, Data]:
    """Validation's sets by name. A lone one has the name ""."""
    if not isinstance(data, dict):
        return {"": as_data(data)}
    if not data or not all(isinstance(name, str) and name and "/" not in name for name in data):
        raise InputError(
            'Validation sets need names without a slash, as in {"web": a, "code": b}, '
            f"but the keys are {[*data][:5]}."
        )
    sets = {}
    for name, dataset in data.items():
        try:
            sets[name] = as_data(dataset)
        except InputError as error:
            raise InputError(f"The validation set {name!r}: {error}") from None
    return sets


def _is_indexed(dataset: Any) -> bool:
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return indexed and not isinstance(dataset, IterableDataset)


def _only_shuffles(sampler: Any) -> bool:
    plain = type(sampler) is DistributedSampler and sampler.shuffle
    return plain or isinstance(sampler, RandomSampler)


def _instead_of_loader(loader: DataLoader[Any]) -> str:
    options = []
    if loader.collate_fn is not default_collate:
        options.append("collate_fn=loader.collate_fn")
    if isinstance(loader.sampler, SequentialSampler):
        options.append("shuffle=False")
    elif _is_indexed(loader.dataset) and not _only_shuffles(loader.sampler):
        options.append("order=loader.sampler")
    if loader.drop_last:
        options.append("drop_last=True")
    data = f"Data(loader.dataset, {', '.join(options)})" if options else "loader.dataset"
    return (
        "Onward batches the data itself, so that it can resume exactly. Instead of the DataLoader, "
        f"pass {data}, and set TrainingConf(batch_size={loader.batch_size or '...'}, "
        f"num_workers={loader.num_workers})."
    )
