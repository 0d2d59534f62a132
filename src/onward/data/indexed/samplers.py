"""Data that was divided between the ranks before Onward divides it, as a plain loop needs it."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from onward.data.indexed.sampler_memory import GENERATORS
from onward.data.shuffle import Indices
from onward.distributed import World
from onward.distributed.mesh import data_ranks, with_sharers
from onward.errors import InputError, warn
from onward.torchutil.tree import digest

_GIVE_ALL_EXAMPLES = (
    "Onward divides each step between the ranks itself, so give every rank the whole dataset in "
    "the same order. A DistributedSampler can be passed as it is: order=sampler."
)


def gives_a_share(sampler: Any) -> bool:
    """Whether it is a DistributedSampler over this job's ranks or those of its data_mesh, or is
    made like one."""
    shares = getattr(sampler, "num_replicas", None)
    return hasattr(sampler, "rank") and shares in {World().size, len(data_ranks())} - {1}


def whole_order(sampler: Any, read: Callable[[Any], Indices], size: int) -> Indices:
    """The order that `sampler` deals out to the ranks, for a dataset of `size` examples.

    Each rank works all shares out by itself. They can't ask each other, because data workers
    reach an epoch's end at different steps on different ranks.
    """
    ranks = range(sampler.num_replicas)
    samplers = [sampler if rank == sampler.rank else _on_rank(sampler, rank) for rank in ranks]
    shares = [read(each) for each in samplers]
    turns = np.concatenate([np.arange(len(share)) for share in shares])
    whole = np.concatenate(shares)[np.argsort(turns, kind="stable")]
    # To make the shares equally long, it repeats the first examples. Onward needs no such padding.
    padding = whole[size:]
    if len(padding) < len(ranks) and np.array_equal(padding, np.resize(whole[:size], len(padding))):
        return whole[:size]
    return whole


def _on_rank(sampler: Any, rank: int) -> Any:
    twin = copy.copy(sampler)
    twin.rank = rank
    for name, value in vars(sampler).items():
        if isinstance(value, GENERATORS):  # That rank draws from a generator of its own.
            setattr(twin, name, copy.deepcopy(value))
    return twin


def check_range(indices: Indices, size: int, giver: str, epoch: int) -> None:
    if indices.min() < 0 or indices.max() >= size:
        raise InputError(
            f"{giver} gave indices from {indices.min()} to {indices.max()} for epoch {epoch}, "
            f"but the dataset has {size} examples."
        )


def check_ranks_agree(dataset: Any, order: Indices | None, world: World, *, refuse: bool) -> None:
    """Compare what needs no example to be loaded. `order` is the user's, for epoch 0."""
    shares, world = world.size, with_sharers(world)
    if world.size == 1:
        return
    size, subsets = len(dataset), []
    while isinstance(dataset, Subset):
        subsets.append(torch.as_tensor(dataset.indices))
        dataset = dataset.dataset
    length = size if order is None else len(order)
    mine = size, length, digest(order), digest(subsets)
    sizes, lengths, orders, parts = zip(*world.gather(mine), strict=True)
    if len(set(sizes)) > 1:
        raise InputError(f"The ranks' datasets have {[*sizes]} examples. {_GIVE_ALL_EXAMPLES}")
    if len(set(orders)) > 1:
        add_up = any(abs(length * count - size) < count for count in (shares, world.size))
        if refuse and (len(set(lengths)) > 1 or add_up):
            raise InputError(
                f"order gives each rank its own share of the {size} examples, {[*lengths]}, so "
                f"only a part of them would be used. {_GIVE_ALL_EXAMPLES}"
            )
        warn(
            "order differs between the ranks, so an epoch skips and repeats examples. "
            f"{_GIVE_ALL_EXAMPLES}"
        )
    if len(set(parts)) > 1:
        warn(
            "Each rank has another Subset, of which an epoch uses only a part. "
            f"{_GIVE_ALL_EXAMPLES}"
        )
