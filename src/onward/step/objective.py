"""One loss with its optimizer: the parts of a step, and which of each kind a job gets."""

from dataclasses import dataclass
from functools import partial

from onward.conf import TrainingConf
from onward.data.batching import Microbatch
from onward.distributed import World, is_sharded
from onward.state.schedule import Schedule
from onward.step.gradient_check import DeferredGradientCheck, GradientCheck
from onward.step.loss import Loss
from onward.step.loss_scale import LossScale, Unscaled
from onward.step.passes import Passes
from onward.step.reduction import Reduction, reduction_for
from onward.step.tally import Tally
from onward.step.update import ClosureUpdate, Update
from onward.torchutil.optimizers import needs_closure, parameters_of


@dataclass(frozen=True, slots=True)
class Objective:
    loss: Loss
    passes: Passes
    reduction: Reduction
    check: GradientCheck
    scale: Unscaled
    update: Update

    def optimize(self, step: int, microbatches: list[Microbatch], examples: int) -> Tally:
        return self.update.apply(step, partial(self._evaluate, step, microbatches, examples))

    def _evaluate(self, step: int, microbatches: list[Microbatch], examples: int) -> Tally:
        """Leave in `.grad` the clipped gradient of the weighted mean over the whole step."""
        parameters = self.update.parameters()
        self.reduction.begin(parameters)
        tally = self.passes.run(step, microbatches, examples)
        self.check(step, [found for p in parameters if (found := p.grad) is not None], tally)
        self.scale.adjust(tally, examples)
        return tally


def uses_float16(conf: TrainingConf) -> bool:
    return conf.amp and conf.amp_dtype == "float16"


def may_skip(conf: TrainingConf) -> bool:
    return uses_float16(conf) or conf.on_nonfinite == "skip"


def build_objective(
    loss: Loss, schedule: Schedule, conf: TrainingConf, world: World, turn: int, turns: int
) -> Objective:
    """`turn` is this objective's place among the job's `turns` of them."""
    device, parameters = loss.device, parameters_of(schedule.optimizer)
    reduction = reduction_for(parameters, world, device, exclusive=turns > 1)
    scale = LossScale(conf.amp_init_scale) if uses_float16(conf) else Unscaled()
    closure = needs_closure(schedule.optimizer)
    update = ClosureUpdate if closure else Update
    # A loss scale and a search along a line both need the numbers at once.
    deferred = loss.defers and not (uses_float16(conf) or closure)
    check = DeferredGradientCheck if deferred else GradientCheck
    on_host = not (loss.defers or any(map(is_sharded, parameters)))
    return Objective(
        loss,
        Passes(loss, reduction, scale, conf, turn),
        reduction,
        check(conf, device, on_host=on_host),
        scale,
        update(schedule, conf, turn, device, world.size),
    )
