"""Combinations that no step can serve. They are refused before any training."""

from collections import Counter
from typing import Any

from torch import nn

from onward.conf import TrainingConf
from onward.distributed import World, is_sharded
from onward.distributed.spread import fsdp_meshes
from onward.errors import InputError, some
from onward.state.inventory import replicated_modules
from onward.state.schedule import needs_metric, required_by_step
from onward.state.train_state import TrainState
from onward.step.invariant.refusals import refuse_what_is_not_invariant
from onward.step.layouts import refuse_other_layouts
from onward.step.objective import uses_float16
from onward.torchutil.optimizers import (
    by_name,
    needs_closure,
    parameters_of,
    parameters_of_all,
    turns_of,
)


def refuse_what_cannot_work(state: TrainState, conf: TrainingConf, world: World) -> None:
    """`world` has the ranks between which the data is divided."""
    optimizers = by_name(state.optimizer).values()
    if any(map(nn.parameter.is_lazy, state.model.parameters())):
        raise InputError(
            "The model has lazy modules, whose parameters have no shape yet. Call it on one batch "
            "after setup(conf), before making the optimizer."
        )
    if conf.rank_invariant:
        refuse_what_is_not_invariant(state, conf, world.size)
    for turn in turns_of(state.optimizer).values():
        if len(turn) > 1:
            _refuse_what_cannot_share_a_loss([*turn.values()], state.model)
    closures = any(map(needs_closure, optimizers))
    if any(map(needs_metric, by_name(state.scheduler).values())):
        raise InputError(
            "A TrainState's scheduler is stepped after each update, with no metric. For a plateau "
            'scheduler use onward.callbacks.LRSchedulerCallback(make, metric="validation/loss").'
        )
    for scheduler in by_name(state.scheduler).values():
        if required := required_by_step(scheduler):
            raise InputError(
                "A TrainState's scheduler is stepped after each update, with no argument, but "
                f"{type(scheduler).__name__}.step takes {', '.join(required)}. Use "
                'onward.callbacks.LRSchedulerCallback(make, interval="epoch"), or "step", which '
                "passes the count. For a plateau scheduler, give that a metric."
            )
    if closures and uses_float16(conf):
        raise InputError(
            "An optimizer with a closure, such as L-BFGS, can't skip an evaluation that overflows, "
            'so it can\'t work with float16. Turn amp off, or set amp_dtype to "bfloat16".'
        )
    optimized = {*map(id, parameters_of_all(state.optimizer))}
    refuse_other_layouts([*replicated_modules(state).values()], optimized)
    if any(map(is_sharded, state.model.parameters())):
        _refuse_what_shards_cannot_do(state, closures=closures)
    embeddings = (m for m in state.model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    if world.size > 1 and any(module.sparse for module in embeddings):
        raise InputError("Sparse gradients don't work on several ranks. Set sparse=False.")


def _refuse_what_shards_cannot_do(state: TrainState, *, closures: bool) -> None:
    model = state.model
    optimized = parameters_of_all(state.optimizer)
    if fsdp_meshes([model]):
        if closures or len(turns_of(state.optimizer)) > 1:
            raise InputError(
                "A model that is sharded with fully_shard trains on one loss, with ordinary "
                "optimizers. For several losses or L-BFGS, leave fully_shard out: they work with "
                "replicas."
            )
        if not any(map(is_sharded, optimized)):
            raise InputError(
                "Build the optimizer after fully_shard, which replaces the parameters."
            )
    elif any(map(is_sharded, optimized)):
        if closures:
            raise InputError(
                "An optimizer with a closure, such as L-BFGS, can't train a tensor-parallel model. "
                "Give each rank the whole model."
            )
    else:  # It may be meant to train only an adapter beside the parts.
        own = {*map(id, model.parameters())}
        shapes = {p.shape for p in model.parameters() if is_sharded(p)}
        if any(id(p) not in own and p.shape in shapes for p in optimized):
            raise InputError(
                "Build the optimizer after parallelize_module, which replaces the parameters."
            )


def _refuse_what_cannot_share_a_loss(optimizers: list[Any], model: nn.Module) -> None:
    if closures := [type(item).__name__ for item in optimizers if needs_closure(item)]:
        raise InputError(
            f"{closures[0]} evaluates the loss as often as it likes, so it can't share one with "
            "other optimizers. Give it all the parameters, or a loss of its own in a dict."
        )
    uses = Counter(key for item in optimizers for key in {*map(id, parameters_of(item))})
    if twice := [key for key, count in uses.items() if count > 1]:
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        raise InputError(
            "Optimizers in a list must each have parameters of their own, but several would "
            f"update {some(names.get(key, 'a tensor outside the model') for key in twice)}."
        )
