"""The two ways in which a model may lie on several ranks: as replicas, or as FSDP2's shards.

Onward gives each rank other examples, and averages the gradients over all ranks. Any other layout
would train without an error, to the wrong weights.
"""

import math
import sys
from collections.abc import Collection, Sequence
from typing import Any

from torch import nn

from onward.distributed import World, is_sharded
from onward.errors import InputError, some
from onward.torchutil import private
from onward.torchutil.modules import bare_name

_REMEDY = (
    "Onward divides the examples between all ranks, so each needs a replica of the whole model, "
    "or its shards from fully_shard on a mesh of all ranks."
)


def refuse_other_layouts(modules: Sequence[nn.Module], optimized: Collection[int]) -> None:
    """`modules` begins with the model. `optimized` has the ids of the optimizers' parameters."""
    if (world := World.on_host()).size == 1:
        return
    model = modules[0]
    shapes = {(bare_name(model, name), *weight.shape) for name, weight in model.named_parameters()}
    everyone = world.gather((_problem(modules, optimized, world.size), shapes))
    if problem := next((problem for problem, _ in everyone if problem), None):
        raise InputError(f"{problem} {_REMEDY}")
    if odd := sorted({entry[0] for _, other in everyone for entry in other ^ everyone[0][1]}):
        raise InputError(
            f"The ranks have different models, as in pipeline parallelism: see {some(odd)}. "
            f"{_REMEDY}"
        )


def _problem(modules: Sequence[nn.Module], optimized: Collection[int], ranks: int) -> str | None:
    parts, managed = [part for module in modules for part in module.modules()], set[int]()
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        if any(isinstance(part, fsdp.FullyShardedDataParallel) for part in parts):
            return "The model is wrapped in FullyShardedDataParallel, the older FSDP."
        for part in parts:
            if isinstance(part, fsdp.FSDPModule):
                managed.update(map(id, private.fsdp_parameters(part)))
    for name, weight in (pair for module in modules for pair in module.named_parameters()):
        if not is_sharded(weight):
            if _is_marked_as_a_part(weight):
                return f"The parameter {name} is divided between the ranks by another library."
            continue
        for_data, for_model = _ranks_of(weight)
        if id(weight) not in managed or for_model > 1:
            return (
                f"The parameter {name} is distributed by something other than fully_shard, as in "
                "tensor parallelism."
            )
        if for_data != ranks and (weight.requires_grad or id(weight) in optimized):
            return f"The parameter {name} is sharded on a mesh of {for_data} of the {ranks} ranks."
    return None


def _ranks_of(weight: Any) -> tuple[int, int]:
    """How many ranks FSDP2 spreads it over, and how many its mesh has for anything else. FSDP2's
    dimensions come first: one for replicas if it has that, and then one for shards."""
    sharding = (at for at, kind in enumerate(weight.placements, 1) if not kind.is_replicate())
    own, sizes = next(sharding, len(weight.placements)), weight.device_mesh.shape
    return math.prod(sizes[:own]), math.prod(sizes[own:])


def _is_marked_as_a_part(weight: nn.Parameter) -> bool:
    """By Megatron, by DeepSpeed's ZeRO-3, or as torch's older ShardedTensor."""
    split = getattr(weight, "tensor_model_parallel", False) and _megatron_divides()
    return bool(split) or hasattr(weight, "ds_id") or hasattr(weight, "local_shards")


def _megatron_divides() -> bool:
    """It marks its layers' weights even where one rank holds all of each."""
    state = sys.modules.get("megatron.core.parallel_state")
    return state is None or state.get_tensor_model_parallel_world_size() > 1
