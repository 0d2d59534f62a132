"""The ways in which a model may lie on several ranks: as replicas or FSDP2's shards over the ranks
that divide the data, and as DTensors over those that don't.

Onward gives the former other examples and averages their gradients. Any other layout would train
without an error, to the wrong weights.
"""

import sys
from collections.abc import Collection, Sequence

from torch import nn

from onward.distributed import World, is_sharded
from onward.distributed.mesh import HOW_TO_GIVE_IT, data_ranks, model_ranks, slices
from onward.distributed.spread import fsdp_meshes, ranks_of, ranks_outside
from onward.errors import InputError, some
from onward.torchutil.modules import bare_name
from onward.torchutil.tree import digest

_REMEDY = (
    "Each rank needs a replica of the whole model, its shards from fully_shard, or its parts from "
    "parallelize_module."
)


def refuse_other_layouts(modules: Sequence[nn.Module], optimized: Collection[int]) -> None:
    """`modules` begins with the model. `optimized` has the ids of the optimizers' parameters."""
    if (world := World.on_host()).size == 1:
        return
    model = modules[0]
    shapes = {(bare_name(model, name), *p.shape) for name, p in model.named_parameters()}
    problem = _made_by_another_library(modules) or _misfit(modules, optimized)
    everyone = world.gather((problem, digest(sorted(shapes))))
    if problem := next((problem for problem, _ in everyone if problem), None):
        raise InputError(problem)
    if len({found for _, found in everyone}) > 1:
        first, *others = world.gather(shapes)
        odd = sorted({entry[0] for other in others for entry in other ^ first})
        raise InputError(
            f"The ranks have different models, as in pipeline parallelism: see {some(odd)}. "
            f"{_REMEDY}"
        )


def _made_by_another_library(modules: Sequence[nn.Module]) -> str | None:
    parts = [part for module in modules for part in module.modules()]
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and any(isinstance(part, fsdp.FullyShardedDataParallel) for part in parts):
        return f"The model is wrapped in FullyShardedDataParallel, the older FSDP. {_REMEDY}"
    for name, parameter in (pair for module in modules for pair in module.named_parameters()):
        if not is_sharded(parameter) and _is_marked_as_a_part(parameter):
            return (
                f"The parameter {name} is divided between the ranks by another library. {_REMEDY}"
            )
    return None


def _misfit(modules: Sequence[nn.Module], optimized: Collection[int]) -> str | None:
    managed, data, sharers = fsdp_meshes(modules), {*data_ranks()}, {*model_ranks()}
    is_shared = False
    for name, parameter in (pair for module in modules for pair in module.named_parameters()):
        if not is_sharded(parameter):
            continue
        for_data = ranks_of(managed[id(parameter)]) if id(parameter) in managed else frozenset()
        if not (for_model := ranks_outside(parameter, for_data)) <= sharers:
            return _not_among_sharers(name, for_model, data)
        is_shared |= len(for_model) > 1
        trains = parameter.requires_grad or id(parameter) in optimized
        if trains and for_data and for_data != data:
            if slices() is None:
                return (
                    f"The parameter {name} is sharded on a mesh of {len(for_data)} of the "
                    f"{len(data)} ranks, but the data is divided between all. Give fully_shard a "
                    "mesh of all ranks, which may have a dimension for replicas."
                )
            return (
                f"fully_shard has spread the parameter {name} over the ranks {_listed(for_data)}, "
                f"but data_mesh has {_listed(data)}. Give both the same mesh."
            )
    if len(sharers) > 1 and not is_shared:
        return (
            f"By data_mesh, the ranks {_listed(sharers)} share a model and its examples, but no "
            "parameter is distributed over them. Leave data_mesh out, or call parallelize_module."
        )
    return None


def _not_among_sharers(name: str, ranks: Collection[int], data: Collection[int]) -> str:
    if slices() is None:
        why = "there is no data_mesh that leaves their dimension out"
    else:
        why = f"data_mesh divides the data between {_listed(data)}"
    return (
        f"The parameter {name} is distributed by something other than fully_shard, as in tensor "
        f"parallelism. So the ranks {_listed(ranks)} must see the same examples, but {why}. "
        f"{HOW_TO_GIVE_IT}"
    )


def _listed(ranks: Collection[int]) -> str:
    return f"[{some(sorted(ranks), 8)}]"


def _is_marked_as_a_part(parameter: nn.Parameter) -> bool:
    """By Megatron, by DeepSpeed's ZeRO-3, or as torch's older ShardedTensor."""
    split = getattr(parameter, "tensor_model_parallel", False) and _megatron_divides()
    return bool(split) or hasattr(parameter, "ds_id") or hasattr(parameter, "local_shards")


def _megatron_divides() -> bool:
    """It marks its layers' weights even where one rank holds all of each."""
    state = sys.modules.get("megatron.core.parallel_state")
    return state is None or state.get_tensor_model_parallel_world_size() > 1
