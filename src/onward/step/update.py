"""The third part of a step: the optimizers' updates, and their schedules'."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from onward.conf import TrainingConf
from onward.state.schedule import Schedule
from onward.step.review import Review
from onward.step.tally import Tally, Verdict
from onward.torchutil import rng
from onward.torchutil.private import step_of

Evaluate = Callable[[Review | None], Tally]
"""Leaves the step's finished gradient in `.grad`, and says whether it may be applied."""


class Update:
    """One evaluation, and one step of each of the ordinary optimizers that share the loss."""

    def __init__(
        self,
        schedules: list[Schedule],
        conf: TrainingConf,
        turn: int,
        device: torch.device,
        replicated: bool,
    ) -> None:
        """`replicated` says that other ranks make this update too, or might at a resume."""
        self.schedules, self._optimizers = schedules, [item.optimizer for item in schedules]
        self._conf, self._turn, self._device = conf, turn, device
        self._steps = [*map(step_of, self._optimizers), *(item.step for item in schedules)]
        own_kind = any(not type(o).__module__.startswith("torch.optim.") for o in self._optimizers)
        self._may_draw = own_kind or replicated  # torch's draw nothing, but their hooks might

    def parameters(self) -> list[torch.Tensor]:
        return [p for item in self._optimizers for g in item.param_groups for p in g["params"]]

    def rates(self) -> list[Any]:
        # A scheduler changes a rate that is a tensor in place; adding 0 copies it.
        return [
            group["lr"] + 0
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            if group.get("lr") is not None
        ]

    def apply(self, step: int, evaluate: Evaluate, review: Review | None) -> Tally:
        tally = evaluate(review)
        if tally.verdict is Verdict.APPLY:
            if self._may_draw:
                self._seed_optimizer(step)
            for take_step in self._steps:
                take_step()
        return tally

    def _seed_optimizer(self, step: int) -> None:
        # An optimizer that draws noise must draw the same on every replica.
        seed = rng.derive(self._conf.seed, rng.Purpose.UPDATE, step, self._turn)
        rng.seed_torch(seed, self._device)


class _Rejected(Exception):
    """Leaves an optimizer's step from inside its closure."""


class ClosureUpdate(Update):
    """For an optimizer that evaluates as often as it likes, such as L-BFGS. The figures are those
    of the first evaluation, as for any other optimizer, and callbacks see only that one."""

    def apply(self, step: int, evaluate: Evaluate, review: Review | None) -> Tally:
        if self._conf.on_nonfinite != "skip":  # A callback may change that.
            return self._search(step, evaluate, review)
        # A later evaluation may fail after the parameters have moved.
        kept = [(parameter, parameter.detach().clone()) for parameter in self.parameters()]
        optimizer_state = copy.deepcopy(self._optimizers[0].state_dict())
        tally = self._search(step, evaluate, review)
        if tally.verdict is not Verdict.APPLY:
            for parameter, before in kept:
                parameter.detach().copy_(before)
            self._optimizers[0].load_state_dict(optimizer_state)
        return tally

    def _search(self, step: int, evaluate: Evaluate, review: Review | None) -> Tally:
        tallies: list[Tally] = []

        def closure() -> torch.Tensor:
            with torch.enable_grad():
                tally = evaluate(None if tallies else review)
            tallies.append(tally)
            if tally.verdict is not Verdict.APPLY:
                raise _Rejected
            self._seed_optimizer(step)
            return torch.tensor(tally.total / tally.weight, dtype=torch.float64)

        try:
            self._seed_optimizer(step)
            self._optimizers[0].step(closure)
        except _Rejected:
            return tallies[-1]
        self.schedules[0].step()
        tallies[0].step_length = getattr(self._optimizers[0], "step_length", None)
        return tallies[0]
