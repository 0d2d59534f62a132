"""One loss with its optimizers: the parts of a step, and which of each kind a job gets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from onward.conf import TrainingConf
from onward.data.batching import Microbatches
from onward.distributed import World, is_sharded
from onward.state.inventory import Inventory, is_onwards, plain_objects_in
from onward.state.schedule import Schedule
from onward.step.gradient_check import DeferredGradientCheck, GradientCheck
from onward.step.gradients import gradients_of
from onward.step.invariant.carry_over import CarryOver
from onward.step.invariant.communication import CommunicationGuard
from onward.step.invariant.passes import WatchedPasses
from onward.step.invariant.reduction import FixedOrderReplicas
from onward.step.invariant.shards import FixedOrderShards
from onward.step.loss import Loss
from onward.step.loss_scale import LossScale, Scale
from onward.step.passes import Passes
from onward.step.reduction import Reduction
from onward.step.replicas import reduction_for
from onward.step.review import Review, ReviewedUpdate
from onward.step.tally import Tally, Verdict
from onward.step.update import ClosureUpdate, Update
from onward.torchutil.modules import Buffers
from onward.torchutil.optimizers import needs_closure


@dataclass(frozen=True, slots=True)
class Objective:
    loss: Loss
    passes: Passes
    reduction: Reduction
    check: GradientCheck
    scale: Scale
    update: Update
    conf: TrainingConf
    turn: int

    def optimize(
        self, step: int, microbatches: Microbatches, examples: int, review: Review | None
    ) -> Tally:
        evaluate = partial(self._evaluate, step, microbatches, examples)
        return self.update.apply(step, evaluate, review)

    def _evaluate(
        self, step: int, microbatches: Microbatches, examples: int, review: Review | None
    ) -> Tally:
        """Leave in `.grad` the clipped gradient of the weighted mean over the whole step."""
        parameters = self.update.parameters()
        self.reduction.begin(parameters)
        tally = self.passes.run(step, microbatches, examples)
        self.check.normalise(found := gradients_of(parameters), tally)
        if tally.verdict is Verdict.EMPTY:
            return tally
        if review is not None:
            self._submit(review, parameters, tally)
            found = gradients_of(parameters)  # A callback may have replaced some.
        self.check.judge_and_clip(found, tally)
        self.scale.adjust(tally, examples)
        return tally

    def _submit(self, review: Review, parameters: list[Tensor], tally: Tally) -> None:
        if may_skip(self.conf):  # The review should know if the update is left out anyway.
            self.check.judge(gradients_of(parameters), tally)
        if not review(ReviewedUpdate(self.loss, self.turn, parameters, tally)):
            tally.verdict = Verdict.SKIPPED


def uses_float16(conf: TrainingConf) -> bool:
    return conf.amp and conf.amp_dtype == "float16"


def may_skip(conf: TrainingConf) -> bool:
    return uses_float16(conf) or conf.on_nonfinite == "skip"


@dataclass(frozen=True)
class StepJob:
    """What all objectives of a job share."""

    conf: TrainingConf
    world: World
    """The ranks between which the data is divided."""
    buffers: Buffers
    inventory: Callable[[], Inventory]
    turns: int
    callbacks: Mapping[str, Any]


def build_objective(loss: Loss, schedules: list[Schedule], turn: int, job: StepJob) -> Objective:
    """`turn` is this objective's place among the job's."""
    conf, closure = job.conf, needs_closure(schedules[0].optimizer)
    replicated = World().size > 1 or conf.rank_invariant
    update = (ClosureUpdate if closure else Update)(schedules, conf, turn, loss.device, replicated)
    parameters = update.parameters()
    scale = LossScale(conf.amp_init_scale) if uses_float16(conf) else Scale()
    # A loss scale and a search along a line both need the numbers at once.
    deferred = loss.defers and not (uses_float16(conf) or closure)
    on_host = not (loss.defers or any(map(is_sharded, parameters)))
    check = (DeferredGradientCheck if deferred else GradientCheck)(conf, loss, on_host=on_host)
    if conf.rank_invariant:
        reduction, passes = _invariant_parts(loss, parameters, scale, turn, job)
    else:
        reduction = reduction_for(parameters, job.world, loss, exclusive=job.turns > 1)
        passes = Passes(loss, reduction, scale, conf, turn)
    return Objective(loss, passes, reduction, check, scale, update, conf, turn)


def _invariant_parts(
    loss: Loss, parameters: list[Tensor], scale: Scale, turn: int, job: StepJob
) -> tuple[Reduction, Passes]:
    guard, modules = CommunicationGuard(), [*job.inventory().owners.values()]
    reduction = (
        FixedOrderShards(job.world, job.buffers, modules, guard)
        if any(map(is_sharded, parameters))
        else FixedOrderReplicas(job.world, job.buffers, exclusive=job.turns > 1)
    )
    others = {
        name: other
        for name, other in (*job.callbacks.items(), *plain_objects_in(loss.function, "loss_fn"))
        if not is_onwards(type(other))
    }
    carry_over = CarryOver(job.inventory, others, job.buffers, job.world, loss.device)
    return reduction, WatchedPasses(loss, reduction, scale, job.conf, turn, carry_over, guard)
