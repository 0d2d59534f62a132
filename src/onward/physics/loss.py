"""A Problem's loss: of a batch, as residuals for a weighting rule, and as curvature."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from onward.conf import NTKConf
from onward.errors import InputError
from onward.physics.adapter import Adapter
from onward.physics.balancer import Balancer
from onward.physics.gauss_newton import add_gram, coupled_jacobians, pointwise_jacobians
from onward.physics.guard import refuse_compiling
from onward.physics.steps import Part, Share, Steps, naming
from onward.physics.survey import Survey
from onward.physics.terms import folder_of, key_of
from onward.physics.weighting import Weighting
from onward.state.train_state import TrainState
from onward.torchutil.modules import without_replica_wrapper

WEIGHTING_POINTS = 1024
"""The most points of a constraint that a weighting rule sees, which bounds its time and memory."""


class PhysicsLoss:
    """The loss needs more than a batch. `survey`, `adapter` and `balancer` keep the rest, and must
    be among the job's callbacks."""

    def __init__(self, steps: Steps, held_out: Steps, rule: Weighting, conf: NTKConf) -> None:
        self._terms, self._steps, self._held_out = steps.terms, steps, held_out
        self.survey = Survey(steps)
        self.adapter = Adapter(steps, self.survey.coupled)
        self.balancer = Balancer(rule, self.survey.all_keys, self._residuals, conf)

    @torch.enable_grad()  # Validation needs derivatives too.
    def of_batch(self, model: nn.Module, share: Share) -> dict[str, Any]:
        if torch.compiler.is_compiling():
            # Left to itself, the compiler would meet the error and quietly run this uncompiled.
            torch.compiler.disable(refuse_compiling)("loss function")
        parts = {name: self._part(name, share) for name in self._terms}
        total = torch.zeros((), requires_grad=not any(parts.values()))
        figures: dict[str, Any] = {}
        outputs = {}
        for name, part in parts.items():
            if part is None:  # It is reported all the same, or the step's mean would be too high.
                figures |= {f"loss_{key}": 0.0 for key in self.survey.keys[name]}
                continue
            with naming(name):
                equations = self._terms[name].evaluate(model, part.sample)
            for equation, fields in equations.items():
                if (key := f"loss_{key_of(name, equation)}") in figures:
                    raise InputError(f"A constraint and an equation would both log {key!r}.")
                outputs[folder_of(name, equation)], squares = fields, fields.residual.square()
                figures[key] = mean = squares.mean() * part.scale
                if (importance := part.sample.importance) is not None and not share.held_out:
                    by_point = squares.reshape(len(squares), -1).mean(1)
                    mean = (importance.to(squares) * by_point).mean() * part.scale
                total = total + self._weight(name, equation, share.held_out) * mean
        return {"loss": total, **figures, "outputs": outputs}

    def _part(self, name: str, share: Share) -> Part | None:
        """A batch's points of a constraint."""
        # A sampler that looks at the model may keep state, so validation leaves it alone.
        held_out = share.held_out and name not in self._steps.model_dependent
        whole = self._held_out.whole if held_out else self.adapter.whole
        if name in self.survey.coupled and share.count < share.slots:
            # It can't be cut, so the first batch takes it for the whole step.
            return None if share.first else Part(whole(name, share.step), share.slots / share.count)
        if name in share.parts and (held_out or not self.adapter.holds(name)):
            return share.parts[name]
        return share.part_of(whole(name, share.step))

    def _weight(self, name: str, equation: str, held_out: bool = False) -> float:
        # Without adaptive weights, validation's loss can be compared from step to step.
        adaptive = 1.0 if held_out else self.balancer.weights.get(key_of(name, equation), 1.0)
        return self._terms[name].weight_of(equation) * adaptive

    def _residuals(self, model: nn.Module, step: int) -> dict[str, Tensor]:
        residuals = {}
        for name, term in self._terms.items():
            sample = self.adapter.whole(name, step)
            if len(sample) > WEIGHTING_POINTS and name not in self.survey.coupled:
                sample = sample[torch.randperm(len(sample))[:WEIGHTING_POINTS]]
            for equation, fields in term.evaluate(model, sample).items():
                residuals[key_of(name, equation)] = fields.residual
        return residuals

    @torch.enable_grad()
    def add_curvature(self, state: TrainState, matrix: Tensor, parameters: list[Tensor]) -> None:
        """Every rank takes all points, and so finds the same matrix without sending it."""
        model = without_replica_wrapper(state.model)
        for name, term in self._terms.items():
            jacobians = coupled_jacobians if name in self.survey.coupled else pointwise_jacobians
            sample, weights = self.adapter.whole(name, state.step), partial(self._weight, name)
            with naming(name):
                for block in jacobians(term, model, parameters, sample, weights):
                    add_gram(matrix, block)
