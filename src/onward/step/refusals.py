"""Combinations that no step can serve. They are refused before any training."""

from torch import nn

from onward.conf import TrainingConf
from onward.distributed import World, is_sharded
from onward.errors import InputError
from onward.state.inventory import replicated_modules
from onward.state.schedule import needs_metric, required_by_step
from onward.state.train_state import TrainState
from onward.step.layouts import refuse_other_layouts
from onward.step.objective import uses_float16
from onward.torchutil.optimizers import by_name, needs_closure, parameters_of


def refuse_what_cannot_work(state: TrainState, conf: TrainingConf, world: World) -> None:
    optimizers = by_name(state.optimizer).values()
    if any(map(nn.parameter.is_lazy, state.model.parameters())):
        raise InputError(
            "The model has lazy modules, whose parameters have no shape yet. Call it on one batch "
            "after setup(conf), before making the optimizer."
        )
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
    optimized = {id(weight) for item in optimizers for weight in parameters_of(item)}
    refuse_other_layouts([*replicated_modules(state).values()], optimized)
    if any(map(is_sharded, state.model.parameters())):
        if closures or len(optimizers) > 1:
            raise InputError(
                "A model that is sharded with fully_shard trains with one ordinary optimizer. For "
                "several optimizers or L-BFGS, leave fully_shard out: they work with replicas."
            )
        if not any(is_sharded(p) for item in optimizers for p in parameters_of(item)):
            raise InputError(
                "Build the optimizer after fully_shard, which replaces the parameters."
            )
    embeddings = (m for m in state.model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    if world.size > 1 and any(module.sparse for module in embeddings):
        raise InputError("Sparse gradients don't work on several ranks. Set sparse=False.")
