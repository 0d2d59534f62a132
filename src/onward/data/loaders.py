"""Taking a DataLoader apart. Onward batches the data itself, so that it can resume exactly."""

from collections.abc import Iterator, Sized
from typing import Any, cast

from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from onward.data.kinds import has_state, is_indexed
from onward.data.mixing.mixture import Mixture
from onward.data.stateful_loader import LoaderStream
from onward.errors import InputError

LOADER_OPTIONS = ("collate_fn", "shuffle", "order", "batches", "drop_last", "batch_size")
"""The arguments of Data that a DataLoader decides."""


def options_of(loader: DataLoader[Any]) -> dict[str, Any]:
    """The arguments of Data that give the loader's batches."""
    by_its_state = _resumes_by_its_state(loader)
    _refuse_what_cannot_be_honoured(loader, by_its_state=by_its_state)
    options = {
        "dataset": LoaderStream(loader) if by_its_state else loader.dataset,
        "collate_fn": None if loader.collate_fn is default_collate else loader.collate_fn,
        "drop_last": loader.drop_last,
    }
    if by_its_state or not is_indexed(loader.dataset):
        return options | {"batch_size": loader.batch_size}
    if loader.batch_size is None or (order := _as_order(loader)) is None:
        return options | {"batches": loader.batch_sampler}
    return options | order | {"batch_size": loader.batch_size}


def _resumes_by_its_state(loader: DataLoader[Any]) -> bool:
    """Only a StatefulDataLoader whose data needs that does. Any other resumes by its position,
    which holds for any workers and ranks, and for the dataset's random numbers too."""
    needs_it = not is_indexed(loader.dataset) or has_state(loader.dataset)
    needs_it |= has_state(loader.sampler) and not _is_distributed(loader.sampler)
    mixed = isinstance(loader.dataset, Mixture)
    return has_state(loader) and needs_it and not mixed


def _is_distributed(sampler: Any) -> bool:
    return isinstance(sampler, DistributedSampler) or getattr(sampler, "num_replicas", 1) > 1


def _as_order(loader: DataLoader[Any]) -> dict[str, Any] | None:
    """None for a sampler that may remember earlier epochs, or differ in length between them."""
    sampler: Any = loader.sampler
    if _is_distributed(sampler):
        return {"order": sampler}
    kind = type(sampler)
    # torchdata's makes itself a generator, and takes the loader's if that has one.
    of_torchdata = kind.__name__ == "RandomSampler" and kind.__module__.startswith("torchdata.")
    if kind not in (SequentialSampler, RandomSampler) and not of_torchdata:
        return None
    if not len(sampler) == len(sampler.data_source) == len(cast(Sized, loader.dataset)):
        return None
    if kind is SequentialSampler:
        return {"shuffle": False}
    generator = loader.generator if of_torchdata else sampler.generator
    return None if sampler.replacement or generator is not None else {"shuffle": True}


def _refuse_what_cannot_be_honoured(loader: DataLoader[Any], *, by_its_state: bool) -> None:
    kind, reason = type(loader), None
    if not has_state(loader) and kind.__iter__ is not DataLoader.__iter__:
        reason = "has an __iter__ of its own, which would never run. Pass the plain DataLoader"
    elif loader.batch_sampler is None:
        reason = (
            "has batch_size=None. If each example is a whole batch, give it batch_size=1 and "
            "collate_fn=operator.itemgetter(0)"
        )
    elif isinstance(loader.dataset, Mixture) and not (
        loader.batch_size and type(loader.sampler) is SequentialSampler
    ):
        reason = "has a sampler or a batch_sampler, but a Mixture has its own order. Leave it out"
    elif isinstance(loader.sampler, Iterator):
        reason = "has an iterator as its sampler, good for one epoch. Pass what makes it"
    elif by_its_state and loader.batch_size is None:
        reason = (
            "has a batch_sampler and a dataset with a state, and Onward can keep only one of the "
            "two. Let the dataset's examples follow from their indices, and remove its state_dict"
        )
    elif loader.num_workers and not loader.in_order:
        reason = "has in_order=False, so its order would depend on timing. Leave that out"
    elif by_its_state or not loader.num_workers:
        return
    elif loader.worker_init_fn is not None:
        reason = (
            "has a worker_init_fn, by which the examples could depend on the workers. Leave it "
            "out: each batch is seeded by its position, and a dataset can open files on first use"
        )
    elif loader.multiprocessing_context is not None:
        reason = "has a multiprocessing_context. Call multiprocessing.set_start_method instead"
    elif loader.timeout:
        reason = "has a timeout, which Onward's workers don't. Leave it out"
    if reason is not None:
        raise InputError(f"This {kind.__name__} {reason}.")
