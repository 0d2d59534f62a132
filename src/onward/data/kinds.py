"""Telling the kinds of dataset apart."""

from typing import Any

import torch
from torch.utils.data import IterableDataset

from onward.errors import InputError


class Portions:
    """A dataset whose examples are only equal portions of what its user thinks in."""

    unit: str
    per_example: float


def unit_of(dataset: Any) -> tuple[str, float]:
    """What the console counts, and how many of those an example is."""
    return (dataset.unit, dataset.per_example) if isinstance(dataset, Portions) else ("examples", 1)


def is_indexed(dataset: Any) -> bool:
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return indexed and not isinstance(dataset, IterableDataset)


def refuse_a_tuple_of_tensors(dataset: Any) -> None:
    if type(dataset) is tuple and dataset and all(map(torch.is_tensor, dataset)):
        raise InputError("Pass a tuple of tensors as torch.utils.data.TensorDataset(*tensors).")


def has_state(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")
