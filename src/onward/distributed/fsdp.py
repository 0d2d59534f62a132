"""Sharding a model with FSDP2, for jobs that ask for it in their config."""

import torch
from torch import nn

from onward.distributed.rendezvous import join_alone
from onward.distributed.world import World, timeout_for_new_groups


def shard(model: nn.Module, device: torch.device, *, even_alone: bool = False) -> nn.Module:
    """Apply `fully_shard` to each block in the model's outermost ModuleList or Sequential, and
    then to the whole, so that only one block's weights are gathered at a time."""
    if World().size == 1 and not even_alone:
        return model.to(device)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    join_alone(device)
    mesh = init_device_mesh(device.type, (World().size,))
    if timeout := timeout_for_new_groups():  # Where torch has made a group for it.
        mesh.get_group().set_timeout(timeout)
    uses = [id(weight) for _, weight in model.named_parameters(remove_duplicate=False)]
    for block in _blocks(model):
        own = [id(weight) for _, weight in block.named_parameters(remove_duplicate=False)]
        # Weights that are tied to another part of the model must be sharded along with it.
        if own and all(uses.count(weight) == own.count(weight) for weight in own):
            fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


def _blocks(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList | nn.Sequential):
        callable_children = (m for m in module if not isinstance(m, nn.ModuleList | nn.ModuleDict))
        return list(callable_children)
    return [block for child in module.children() for block in _blocks(child)]
