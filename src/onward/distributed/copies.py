"""Making equal, before the first step, what several ranks hold a copy of."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from onward.distributed.mesh import Partition, data_group, data_world, group_in
from onward.distributed.shards import is_sharded, local
from onward.distributed.world import World, broadcast_from_first
from onward.errors import some, warn
from onward.torchutil import private
from onward.torchutil.tree import digest

_FEWEST_TO_TELL = 8
"""A part with fewer distinct values may be equal to another by design."""


def start_alike(parameters: Mapping[str, Tensor], buffers: Sequence[Tensor]) -> None:
    """Every rank calls this, with the parameters by name."""
    broadcast_from_first(parameters.values())
    # A buffer may be meant for a rank's own part of the model, as its heads' slopes are.
    if (plain := [b.detach() for b in buffers if not is_sharded(b)]) and data_world().size > 1:
        private.broadcast(plain, data_group())
    named: dict[str, Any] = {
        **parameters,
        **{f"buffer {index}": buffer for index, buffer in enumerate(buffers)},
    }
    by_layout: dict[Any, dict[str, Any]] = defaultdict(dict)
    for name, sharded in named.items():
        if is_sharded(sharded):
            cut = tuple(not kind.is_replicate() for kind in sharded.placements)
            by_layout[sharded.device_mesh, cut][name] = sharded
    repeated = []
    for (mesh, cut), tensors in by_layout.items():
        place = [at for at, is_cut in zip(mesh.get_coordinate() or (), cut, strict=False) if is_cut]
        repeated += _equalise(tensors, tuple(place))
    if repeated := [name for name in repeated if name in parameters]:
        warn(
            f"The parts of {some(repeated, 3)} start with the same values on different ranks, as "
            "when each rank initialises its own with the same seed. Leave the model on the meta "
            "device for the Trainer to initialise, or initialise it before it is sharded."
        )


def _equalise(tensors: Mapping[str, Any], place: tuple[int, ...]) -> list[str]:
    """Give all ranks that hold the same parts the first one's values. The tensors are cut alike,
    and this rank's parts are at `place`. Returns the names of the tensors whose first two parts
    are equal."""
    world, parts = World.on_host(), [*map(local, tensors.values())]
    digests = [*map(digest, parts)]
    holders: dict[tuple[int, ...], list[int]] = defaultdict(list)
    versions = set()
    for rank, (theirs, version) in enumerate(world.gather((place, digest(digests)))):
        holders[theirs].append(rank)
        versions.add((theirs, version))
    if len(versions) > len(holders):  # Otherwise no process group needs to be made for this.
        _take_the_first_holders(parts, tuple(map(tuple, holders.values())))
    firsts = [ranks[0] for ranks in holders.values()][:2]
    if len(firsts) < 2:
        return []
    mine = None
    if world.rank in firsts:
        mine = [it if _varies(part) else None for it, part in zip(digests, parts, strict=True)]
    one, other = (found for found in world.gather(mine) if found is not None)
    return [name for name, a, b in zip(tensors, one, other, strict=True) if a and a == b]


def _take_the_first_holders(parts: list[Tensor], holders: Partition) -> None:
    is_offloaded = any(part.is_cpu for part in parts)
    group = group_in(holders, "gloo" if is_offloaded else None)
    if filled := [part for part in parts if part.numel()]:
        private.broadcast(filled, group)


def _varies(part: Tensor) -> bool:
    sample = part.flatten()[:256]
    return part.is_floating_point() and len(sample.float().unique()) >= _FEWEST_TO_TELL
