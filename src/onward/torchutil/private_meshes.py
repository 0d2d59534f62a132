"""The uses of torch's private API that only DTensors and FSDP2 need. See private.py."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onward.torchutil.private import _instead_of


class Shard(NamedTuple):
    parameter: Any
    mesh: Any
    """What `fully_shard` was given. The parameter's own also has tensor parallelism's."""
    is_offloaded: bool


def _public_fsdp_shards(module: Any) -> list[Shard]:
    """FSDP2's dimensions come first: one for replicas if it has that, and then one for shards.
    Parameters that it was told to ignore pass for its own, and none for offloaded."""
    shards = []
    for parameter in (p for p in module.parameters() if hasattr(p, "device_mesh")):
        mesh = parameter.device_mesh
        cutting = (at for at, kind in enumerate(parameter.placements, 1) if not kind.is_replicate())
        own = next(cutting, mesh.ndim)
        shards.append(
            Shard(parameter, mesh if own == mesh.ndim else mesh[mesh.mesh_dim_names[:own]], False)
        )
    return shards


@_instead_of(_public_fsdp_shards)
def fsdp_shards(module: Any) -> list[Shard]:
    """The parameters whose gradients `fully_shard(module)` reduces."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    if groups is None:  # An older torch has at most one.
        groups = filter(None, [state._fsdp_param_group])
    return [
        Shard(entry.sharded_param, entry.mesh_info.mesh, entry.offload_to_cpu)
        for group in groups
        for entry in group.fsdp_params
    ]


# The rest has no public way, so it serves every torch.


def arrived(tensor: Tensor) -> Tensor:
    """A plain tensor for one that stands for a collective under way, which can't be pickled."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    is_under_way = isinstance(tensor, getattr(module, "AsyncCollectiveTensor", ()))
    return tensor.clone() if is_under_way else tensor


def loss_parallel_is_on() -> bool:
    """It can't be entered twice. If torch drops these names, it passes for off."""
    from torch.distributed.tensor import DTensor

    handlers = getattr(getattr(DTensor, "_op_dispatcher", None), "_custom_op_handlers", ())
    return torch.ops.aten.nll_loss_backward.default in handlers


def ran_in_loss_parallel(log_softmax: Any) -> bool:
    """For a node of autograd's graph. Only there does its result stay cut between the classes."""
    result = log_softmax._saved_result
    dim = (log_softmax._saved_dim + 2**63) % 2**64 - 2**63  # A negative one comes unsigned.
    return any(kind.is_shard(dim % result.dim()) for kind in getattr(result, "placements", ()))


@contextmanager
def intercepting(handle: Callable[[Any, Any, Any], Any]) -> Iterator[None]:
    """Each of the block's operators becomes `handle(operator, args, kwargs)`. The public mode, for
    torch functions, doesn't see what those of `torch.nn.init` do inside."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Intercepting(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return handle(func, args, kwargs or {})

    with Intercepting():  # type: ignore[no-untyped-call,unused-ignore]
        yield
