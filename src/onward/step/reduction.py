"""The second part of a step: adding up the gradients and the tallies of microbatches and ranks."""

from collections.abc import Sequence

from torch import Tensor

from onward.step.gate import Gate, gate_in_graph
from onward.step.tally import Share, Tally
from onward.torchutil.modules import Buffers
from onward.torchutil.private import backward


class Reduction:
    """In one process, autograd adds the gradients up by itself.

    With `exclusive`, a backward pass reaches only the parameters that were given to `begin`.
    Where some are `sharded`, FSDP2's own hooks reduce those in every backward pass.
    """

    ranks = 1
    """By how many the sum is divided."""
    sees_every_batch = True
    """Whether the passes may count on a step having no other batches than theirs."""

    def __init__(self, *, exclusive: bool, sharded: bool) -> None:
        self._exclusive, self._gate = exclusive, None if sharded else Gate()
        self.needs_every_pass = sharded
        """Whether a microbatch that adds nothing must have its backward pass all the same."""
        self._parameters: Sequence[Tensor] = ()
        self._inputs: list[Tensor] | None = None

    def begin(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        for parameter in parameters:
            parameter.grad = None
        if self._exclusive:
            self._inputs = [parameter for parameter in parameters if parameter.requires_grad]

    def accumulate(self, share: Share | None) -> None:
        """The backward pass of any microbatch but the last, if it has one."""
        if share is None:
            return
        loss, seed, weight = share
        if weight is None:
            backward(loss, self._inputs, seed)
        elif self._gate is None:
            gate_in_graph(loss, weight)
            backward(loss, self._inputs, seed)
        else:
            with self._gate.around_backward(loss, weight, self._parameters):
                backward(loss, self._inputs, seed)

    def finish(self, share: Share | None, tally: Tally) -> None:
        """The last backward pass. Afterwards `.grad` is the ranks' mean, and `tally` their sum."""
        self.accumulate(share)

    def end_step(self, buffers: Buffers) -> None:
        """Called on one of a step's reductions, after the last update."""
