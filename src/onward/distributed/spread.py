"""Over which ranks a model's DTensors are spread, and whether by FSDP2 or by tensor parallelism."""

import sys
from collections.abc import Collection, Iterable
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from onward.distributed.mesh import model_ranks
from onward.distributed.shards import is_sharded
from onward.torchutil import private_meshes

# A mesh works its ranks out anew each time. Weak, so that no process group is kept alive from here.
_known_ranks: WeakKeyDictionary[Any, frozenset[int]] = WeakKeyDictionary()


def ranks_of(mesh: Any) -> frozenset[int]:
    if (ranks := _known_ranks.get(mesh)) is None:
        ranks = _known_ranks[mesh] = frozenset(mesh.mesh.flatten().tolist())
    return ranks


def ranks_outside(sharded: Any, for_data: Collection[int]) -> frozenset[int]:
    """This rank's neighbours along each dimension of the tensor's mesh, but for the dimensions that
    FSDP2 has added, which lie among the ranks `for_data`."""
    lines = (line for line in _lines(sharded) if not all(rank in for_data for rank in line))
    return frozenset[int]().union(*lines)


def ranks_with_other_parts(sharded: Any) -> frozenset[int]:
    """This rank's neighbours along the dimensions that cut the tensor."""
    pairs = zip(_lines(sharded), sharded.placements, strict=False)
    return frozenset[int]().union(*(line for line, kind in pairs if not kind.is_replicate()))


def _lines(sharded: Any) -> list[list[int]]:
    """The ranks along each dimension of its mesh, through this one."""
    ranks, place = sharded.device_mesh.mesh, sharded.device_mesh.get_coordinate() or ()
    return [
        ranks[(*place[:dim], slice(None), *place[dim + 1 :])].tolist() for dim in range(len(place))
    ]


def is_within_a_model(tensor: Any) -> bool:
    """Whether it is a DTensor of whose parts each replica has its own. Nothing in torch reduces
    the gradient of such a one over the replicas."""
    return is_sharded(tensor) and ranks_of(tensor.device_mesh).issubset(model_ranks())


def fsdp_modules(modules: Iterable[nn.Module]) -> list[Any]:
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return []
    parts = (part for module in modules for part in module.modules())
    return [part for part in parts if isinstance(part, fsdp.FSDPModule)]


def fsdp_meshes(modules: Iterable[nn.Module]) -> dict[int, Any]:
    """The mesh that `fully_shard` was given, by the id of each parameter that it manages."""
    return {
        id(shard.parameter): shard.mesh
        for part in fsdp_modules(modules)
        for shard in private_meshes.fsdp_shards(part)
    }


def is_tensor_parallel(modules: Collection[nn.Module]) -> bool:
    """Whether they compute with DTensors. FSDP2 alone hands its modules plain tensors."""
    sharded: list[Any] = [p for module in modules for p in module.parameters() if is_sharded(p)]
    managed = fsdp_meshes(modules) if sharded else {}
    return any(id(p) not in managed or managed[id(p)].ndim < p.device_mesh.ndim for p in sharded)
