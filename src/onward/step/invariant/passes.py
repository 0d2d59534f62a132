"""The passes, watched for whatever would let one batch depend on the others that its rank has."""

from functools import partial

import torch

from onward.conf import TrainingConf
from onward.data.batching import Microbatch, Microbatches
from onward.distributed import invariance
from onward.errors import InputError
from onward.step.invariant.carry_over import CarryOver, is_checked
from onward.step.invariant.communication import CommunicationGuard
from onward.step.loss import Loss, Measured, Output
from onward.step.loss_scale import Scale
from onward.step.passes import Passes
from onward.step.reduction import Reduction
from onward.step.tally import Tally


class WatchedPasses(Passes):
    def __init__(
        self,
        loss: Loss,
        reduction: Reduction,
        scale: Scale,
        conf: TrainingConf,
        turn: int,
        carry_over: CarryOver,
        guard: CommunicationGuard,
    ) -> None:
        super().__init__(loss, reduction, scale, conf, turn)
        self._carry_over, self._guard, self._evaluations = carry_over, guard, 0

    def run(self, step: int, microbatches: Microbatches, examples: int) -> Tally:
        if (threads := torch.get_num_threads()) != invariance.THREADS:
            raise InputError(
                f"rank_invariant computes with one thread, but something has set {threads} during "
                "the fit. Remove that call of torch.set_num_threads."
            )
        self._evaluations += 1
        if not (is_checked(self._evaluations) or step + 1 == self._conf.max_steps):
            return super().run(step, microbatches, examples)
        with self._carry_over.checking(partial(self._try_again, step)) as first:
            first.note(next(iter(microbatches), None))
            tally = super().run(step, microbatches, examples)
            first.note_result([measured for _, _, measured in tally.batches[:1]])
        self._carry_over.warn_of_loose_gradients()
        return tally

    def _measure(self, step: int, microbatch: Microbatch) -> Output:
        place = (step + 1, 0, microbatch.offset) if microbatch.size else invariance.TRIAL
        with invariance.at_batch(place), self._guard.forbidding():
            return super()._measure(step, microbatch)

    def _try_again(self, step: int, microbatch: Microbatch) -> list[Measured]:
        """Passes that count for nothing. A hook may keep state in the backward one too."""
        with invariance.at_batch(invariance.TRIAL):
            output = super()._measure(step, microbatch)
            if getattr(output.loss, "requires_grad", False):
                output.loss.backward()
        return [output.measured]
