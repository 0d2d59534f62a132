"""What can be seen before any training to depend on the number of ranks."""

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from onward.conf import TrainingConf
from onward.distributed import is_sharded
from onward.distributed.shards import local
from onward.distributed.spread import is_tensor_parallel
from onward.errors import InputError
from onward.state.inventory import replicated_modules
from onward.state.train_state import TrainState
from onward.torchutil import rng
from onward.torchutil.optimizers import by_name, parameters_of

_OR_REPLICAS = "or give each rank the whole model."
# Rows that are shorter than a vector register, and a whole that is many times as long.
_TRIAL_SHAPE, _TRIAL_STEPS = (64, 7), 8


def refuse_what_is_not_invariant(state: TrainState, conf: TrainingConf, ranks: int) -> None:
    modules = nn.ModuleList(replicated_modules(state).values())
    if ranks > (batches := max([conf.grad_agg_freq, *conf.grad_agg_schedule.values()])):
        raise InputError(
            f"With rank_invariant each rank takes whole batches, and a step has {batches}, too few "
            f"for {ranks} ranks. Use fewer ranks, or start the run with a larger grad_agg_freq and "
            "a smaller batch_size."
        )
    if any(isinstance(module, nn.SyncBatchNorm) for module in modules.modules()):
        raise InputError(
            "rank_invariant doesn't cover SyncBatchNorm, which normalises over as many batches as "
            "there are ranks. Use BatchNorm, which normalises over one."
        )
    if (
        ranks > 1
        and dist.get_backend() == "gloo"
        and not all(p.is_cpu for p in modules.parameters())
    ):
        raise InputError(
            "rank_invariant sends gradients from rank to rank, which gloo does only on a CPU. Join "
            'the process group with the backend "nccl", or leave that to setup(conf).'
        )
    if shards := [parameter for parameter in modules.parameters() if is_sharded(parameter)]:
        _refuse_other_meshes(modules, shards)
        for optimizer in by_name(state.optimizer).values():
            _refuse_what_shards_change(optimizer)


def _refuse_other_meshes(modules: nn.Module, shards: list[Any]) -> None:
    if is_tensor_parallel([modules]) or any(it.device_mesh.ndim > 1 for it in shards):
        raise InputError(
            "rank_invariant doesn't cover tensor parallelism or hybrid sharding, whose sums torch "
            f"orders by the mesh. Use fully_shard on a mesh of one dimension, {_OR_REPLICAS}"
        )


def _refuse_what_shards_change(optimizer: Any) -> None:
    if not all(is_sharded(p) for p in parameters_of(optimizer) if p.requires_grad):
        raise InputError(
            "With rank_invariant, once any module is sharded, all trained parameters must be. Pass "
            f"the others through fully_shard too, {_OR_REPLICAS}"
        )
    trials = {}
    for group in optimizer.param_groups:
        settings = {**group, "params": None, "param_names": None, "lr": 0.01}
        for part in map(local, group["params"]):
            trials[repr(settings), part.dtype, part.device] = settings, part
    if not all(_updates_each_element_alike(optimizer, *trial) for trial in trials.values()):
        raise InputError(
            f"{type(optimizer).__name__} gives other bits for a parameter's shards than for the "
            "whole, as fused kernels on a CPU do and optimizers that look at whole matrices, or it "
            "can't be tried apart from the run. For rank_invariant, use one such as torch's AdamW "
            f"on float32 parameters with fused=False, {_OR_REPLICAS}"
        )


def _updates_each_element_alike(optimizer: Any, settings: dict[str, Any], like: Tensor) -> bool:
    """That depends on the processor and on torch's build, so it is tried."""
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randn(1 + _TRIAL_STEPS, *_TRIAL_SHAPE, generator=generator, device="cpu")
    start, *gradients = drawn.to(like)

    def trained(rows: int) -> Tensor:
        parts: list[Tensor] = [nn.Parameter(part.clone()) for part in start.split(rows)]
        group = copy.deepcopy({key: it for key, it in settings.items() if key != "param_names"})
        twin = type(optimizer)([group | {"params": parts}], lr=group["lr"])
        getattr(twin, "train", lambda: None)()
        for gradient in gradients:
            for part, its in zip(parts, gradient.split(rows), strict=True):
                part.grad = its.clone()
            twin.step()
        return torch.cat(parts)

    try:
        with rng.preserved(like.device):
            return torch.equal(trained(1), trained(len(start)))
    except Exception:  # The optimizer may be anybody's.
        return False
