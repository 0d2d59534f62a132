"""The third part of a step: the optimizer's update, and its schedule's."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from onward.conf import TrainingConf
from onward.state.schedule import Schedule
from onward.step.tally import Tally, Verdict
from onward.torchutil import rng
from onward.torchutil.optimizers import parameters_of
from onward.torchutil.private import step_of

Evaluate = Callable[[], Tally]
"""Leaves the step's finished gradient in `.grad`, and says whether it may be applied."""


class Update:
    """One evaluation, and one step of an ordinary optimizer."""

    def __init__(
        self, schedule: Schedule, conf: TrainingConf, turn: int, device: torch.device, ranks: int
    ) -> None:
        self.schedule, self._optimizer = schedule, schedule.optimizer
        self._conf, self._turn, self._device = conf, turn, device
        self.parameters = partial(parameters_of, self._optimizer)
        self._step_optimizer = step_of(self._optimizer)
        own_kind = not type(self._optimizer).__module__.startswith("torch.optim.")
        self._may_draw = own_kind or ranks > 1  # torch's draw nothing, but their hooks might

    def rates(self) -> list[Any]:
        # A scheduler changes a rate that is a tensor in place; adding 0 copies it.
        return [g["lr"] + 0 for g in self._optimizer.param_groups if g.get("lr") is not None]

    def apply(self, step: int, evaluate: Evaluate) -> Tally:
        tally = evaluate()
        if tally.verdict is Verdict.APPLY:
            if self._may_draw:
                self._seed_optimizer(step)
            self._step_optimizer()
            self.schedule.step()
        return tally

    def _seed_optimizer(self, step: int) -> None:
        # An optimizer that draws noise must draw the same on every replica.
        seed = rng.derive(self._conf.seed, rng.Purpose.UPDATE, step, self._turn)
        rng.seed_torch(seed, self._device)


class _Rejected(Exception):
    """Leaves an optimizer's step from inside its closure."""


class ClosureUpdate(Update):
    """For an optimizer that evaluates as often as it likes, such as L-BFGS. The figures are those
    of the first evaluation, as for any other optimizer."""

    def apply(self, step: int, evaluate: Evaluate) -> Tally:
        if self._conf.on_nonfinite != "skip":  # A callback may change that.
            return self._search(step, evaluate)
        # A later evaluation may fail after the parameters have moved.
        kept = [(parameter, parameter.detach().clone()) for parameter in self.parameters()]
        optimizer_state = copy.deepcopy(self._optimizer.state_dict())
        tally = self._search(step, evaluate)
        if tally.verdict is not Verdict.APPLY:
            for parameter, before in kept:
                parameter.detach().copy_(before)
            self._optimizer.load_state_dict(optimizer_state)
        return tally

    def _search(self, step: int, evaluate: Evaluate) -> Tally:
        tallies: list[Tally] = []

        def closure() -> torch.Tensor:
            with torch.enable_grad():
                tally = evaluate()
            tallies.append(tally)
            if tally.verdict is not Verdict.APPLY:
                raise _Rejected
            self._seed_optimizer(step)
            return torch.tensor(tally.total / tally.weight, dtype=torch.float64)

        try:
            self._seed_optimizer(step)
            self._optimizer.step(closure)
        except _Rejected:
            return tallies[-1]
        self.schedule.step()
        return tallies[0]
