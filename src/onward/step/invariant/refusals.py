"""What can be seen before any training to depend on the number of ranks."""

from torch import nn

from onward.conf import TrainingConf
from onward.distributed import is_sharded
from onward.errors import InputError
from onward.state.inventory import replicated_modules
from onward.state.train_state import TrainState


def refuse_what_is_not_invariant(state: TrainState, conf: TrainingConf, ranks: int) -> None:
    modules = nn.ModuleList(replicated_modules(state).values())
    if ranks > (batches := max([conf.grad_agg_freq, *conf.grad_agg_schedule.values()])):
        raise InputError(
            f"With rank_invariant each rank takes whole batches, and a step has {batches}, too few "
            f"for {ranks} ranks. Use fewer ranks, or start the run with a larger grad_agg_freq and "
            "a smaller batch_size."
        )
    if any(map(is_sharded, modules.parameters())):
        raise InputError(
            "rank_invariant doesn't cover a model that is sharded, by fully_shard or by tensor "
            "parallelism: the ranks would add up its gradients and its norm by their shards. Give "
            "each rank the whole model."
        )
    if any(isinstance(module, nn.SyncBatchNorm) for module in modules.modules()):
        raise InputError(
            "rank_invariant doesn't cover SyncBatchNorm, which normalises over as many batches as "
            "there are ranks. Use BatchNorm, which normalises over one."
        )
