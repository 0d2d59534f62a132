"""The ranks between which the data is divided: all of them, unless a `data_mesh` says otherwise.

The `data_mesh` of each rank is a slice of the job's ranks, which counts every example once.
Ranks that have the same place in their slices share a model, and see the same examples.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch.distributed as dist

from onward.distributed.world import World, is_joined, timeout_for_new_groups
from onward.errors import InputError, some

Partition = tuple[tuple[int, ...], ...]
"""All ranks, in sorted sets."""

HOW_TO_GIVE_IT = (
    'With mesh = init_device_mesh(device.type, (replicas, parts), mesh_dim_names=("dp", "tp")), '
    'call parallelize_module(model, mesh["tp"], ...) and pass data_mesh=mesh["dp"] to the Trainer '
    "or the Job. For tensor parallelism alone, replicas is 1."
)

# Both go by the default group, and are weak, so that they end with it. torch owns the groups.
# The slices are ambient because a metric's compute() has no argument that could say them.
_slices: WeakKeyDictionary[Any, list[Partition | None]] = WeakKeyDictionary()
_groups: WeakKeyDictionary[Any, WeakValueDictionary[Any, Any]] = WeakKeyDictionary()


class Slice(World):
    """The ranks of this one's `data_mesh`, where there are others too."""


@contextmanager
def dividing_data_over(data_mesh: Any) -> Iterator[None]:
    """Every rank enters this, with its own slice of the mesh, or with None.

    The outermost block's slices stay in use after it, for a script that reads its metrics then.
    """
    chosen = _slices_of(data_mesh)
    if not is_joined():
        yield
        return
    stack = _slices.setdefault(dist.group.WORLD, [None])
    if len(stack) == 1:
        stack[0] = chosen
    stack.append(chosen)
    try:
        if timeout := timeout_for_new_groups():  # This Trainer may have chosen another.
            for group in [*_groups.get(dist.group.WORLD, WeakValueDictionary()).values()]:
                group.set_timeout(timeout)
        if chosen is not None:  # All ranks must make them, and later a single one may ask.
            data_world(), data_group()
        yield
    finally:
        stack.pop()


def slices() -> Partition | None:
    """The ranks of each `data_mesh`. None where the data is divided between all ranks."""
    return _slices.get(dist.group.WORLD, [None])[-1] if is_joined() else None


def data_world() -> World:
    """The ranks between which the data is divided, over a gloo group."""
    return World.on_host() if (own := slices()) is None else Slice(group_in(own, "gloo"))


def data_group() -> Any:
    """The group of the data's ranks for tensors on the device. None stands for the default one."""
    return None if (own := slices()) is None else group_in(own)


def data_ranks() -> tuple[int, ...]:
    """The numbers in the job of the ranks between which the data is divided."""
    world = World()
    return next(each for each in slices() or [(*range(world.size),)] if world.rank in each)


def model_ranks() -> tuple[int, ...]:
    """The ranks that share this one's model, and so its examples. It is one of them."""
    rank = World().rank
    return (rank,) if (own := slices()) is None else _sharers(own, rank)


def model_world() -> World:
    """The ranks that share this one's model, over a gloo group. Every rank must call this."""
    if (own := slices()) is None:
        return World(alone=True)
    sharers = (tuple(sorted(ranks)) for ranks in zip(*own, strict=True))
    return World(group_in(tuple(sharers), "gloo"))


@lru_cache(maxsize=8)
def _sharers(partition: Partition, rank: int) -> tuple[int, ...]:
    return next(each for each in zip(*partition, strict=True) if rank in each)


def with_sharers(world: World) -> World:
    """The ranks of `world`, and those that share their models. All must have the same dataset."""
    return World.on_host() if isinstance(world, Slice) else world


def group_in(partition: Partition, backend: str | None = None) -> Any:
    """The process group of this rank's set. For a new partition, every rank must call this."""
    known = _groups.setdefault(dist.group.WORLD, WeakValueDictionary())
    if (group := known.get((partition, backend))) is None:
        ranks, timeout = [*map(list, partition)], timeout_for_new_groups()
        group = known[partition, backend] = dist.new_subgroups_by_enumeration(
            ranks, timeout, backend
        )[0]
    return group


@contextmanager
def explaining_absent_ranks(remedy: str) -> Iterator[None]:
    """Around code that may make a mesh, where torch would only miss a variable of a launcher's."""
    try:
        yield
    except ValueError as error:
        if is_joined() or "env:// rendezvous" not in str(error):
            raise
        raise InputError(
            f"This job needs several ranks, as for a device mesh, and has one process. {remedy}"
        ) from error


def _slices_of(data_mesh: Any) -> Partition | None:
    module = sys.modules.get("torch.distributed.device_mesh")
    own: tuple[int, ...] | str | None = None if data_mesh is None else type(data_mesh).__name__
    if module is not None and isinstance(data_mesh, module.DeviceMesh):
        if not is_joined():
            raise InputError("The process group of this data_mesh has been destroyed.")
        outside = data_mesh.get_coordinate() is None
        own = () if outside else tuple(sorted(data_mesh.mesh.flatten().tolist()))
    world = World.on_host()
    if not world.any(own is not None):
        return None
    everyone = world.gather(own)
    if kind := next((given for given in everyone if isinstance(given, str)), None):
        raise InputError(f"data_mesh must be a DeviceMesh, not a {kind}. {HOW_TO_GIVE_IT}")
    if without := [rank for rank, given in enumerate(everyone) if given is None]:
        raise InputError(
            f"Every rank needs its data_mesh, but none was given on rank {some(without)}."
        )
    found = tuple(sorted({*everyone}))
    covered = sorted(rank for each in found for rank in each)
    if covered != [*range(world.size)] or len({*map(len, found)}) > 1:
        raise InputError(
            "The ranks' data_meshes must be slices of one mesh of all ranks, but they are "
            f"{some(map(list, found))}. {HOW_TO_GIVE_IT}"
        )
    return found if len(found) > 1 else None
