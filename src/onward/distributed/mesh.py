"""The ranks between which the data is divided: all of them, unless a `data_mesh` says otherwise.

Ranks that hold parts of one model see the same examples. Each is in another slice of the mesh, and
each slice counts every example once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch.distributed as dist

from onward.distributed.world import World, timeout_for_new_groups

Slices = tuple[tuple[int, ...], ...]

# Ambient, because a metric's compute() has no argument that could say it.
_in_use: list[Slices | None] = [None]


@contextmanager
def dividing_data_over(data_mesh: Any) -> Iterator[None]:
    """Every rank enters this, with its own slice of the mesh, or with None."""
    _in_use.append(None if data_mesh is None else _slices_of(data_mesh))
    try:
        yield
    finally:
        _in_use.pop()


def data_world() -> World:
    """Those ranks, for talk on the host."""
    if (slices := _in_use[-1]) is None:
        return World.on_host()
    return World(_own_group(slices, "gloo", dist.group.WORLD))


def data_group() -> Any:
    """Their process group for tensors on the device. None stands for the default one."""
    slices = _in_use[-1]
    return None if slices is None else _own_group(slices, None, dist.group.WORLD)


def _slices_of(data_mesh: Any) -> Slices | None:
    own = tuple(sorted(data_mesh.mesh.flatten().tolist()))
    slices = tuple(sorted({*World.on_host().gather(own)}))
    return slices if len(slices) > 1 else None


@cache
def _own_group(slices: Slices, backend: str | None, _job: Any) -> Any:
    ranks, timeout = [*map(list, slices)], timeout_for_new_groups()
    return dist.new_subgroups_by_enumeration(ranks, timeout, backend)[0]
