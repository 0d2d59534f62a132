"""Problem: constraints, turned into a loss function, data and callbacks for the Trainer."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from onward.callbacks.base import Callback
from onward.callbacks.run import Run
from onward.conf import TrainingConf, as_training_conf
from onward.distributed import is_sharded
from onward.errors import InputError
from onward.job import Job
from onward.physics import checks
from onward.physics.adapter import Adapter
from onward.physics.balancer import Balancer
from onward.physics.derivatives import NO_HALF_PRECISION
from onward.physics.gauss_newton import add_gram, coupled_jacobians, pointwise_jacobians
from onward.physics.optimizer import AdamThenGaussNewton
from onward.physics.output import FORMATS
from onward.physics.recorders import ConstraintRecorder
from onward.physics.steps import Part, Share, Steps, naming
from onward.physics.survey import Survey
from onward.physics.terms import Term, folder_of, key_of
from onward.physics.weighting import Weighting, ntk_weights, plain_sum
from onward.state.train_state import TrainState
from onward.torchutil import rng
from onward.torchutil.modules import without_replica_wrapper
from onward.torchutil.optimizers import by_name
from onward.torchutil.private import is_compiled_in_place
from onward.trainer import Trainer

WEIGHTING_POINTS = 1024
"""The most points of a constraint that a weighting rule sees, which bounds its time and memory."""


class Problem:
    """Named constraints. The loss is Σ weight × adaptive weight × mean squared residual.

    Args:
        weighting: the rule for the adaptive weights, applied every `conf.ntk.run_freq` steps.
            By default `ntk_weights` if `conf.ntk.use_ntk`, and otherwise `plain_sum`.
        formats: the files in which training batches are recorded.
    """

    def __init__(
        self,
        constraints: Mapping[str, Term],
        conf: TrainingConf,
        *,
        weighting: Weighting | None = None,
        formats: Sequence[str] = FORMATS,
    ) -> None:
        self._conf = conf = as_training_conf(conf)
        if conf.amp:
            raise InputError(f"Constraints can't train in mixed precision: {NO_HALF_PRECISION}")
        named = constraints if isinstance(constraints, Mapping) else {}
        if not named or not all(isinstance(term, Term) for term in named.values()):
            raise InputError('A Problem takes a dict such as {"pde": Constraint(...), ...}.')
        self._terms = {checks.plain_name(k, "A constraint's name"): v for k, v in named.items()}
        self._steps = Steps(self._terms, conf)
        self._held_out = Steps(self._terms, conf, self._steps)
        with rng.preserved(torch.device("cpu")):  # Faults show now, rather than in a data worker.
            for name in self._terms:
                self._steps.sample(name, 0)
        rule = weighting or (ntk_weights if conf.ntk.use_ntk else plain_sum)
        self._survey = Survey(self._steps)
        self._adapter = Adapter(self._steps, self._survey.coupled)
        self._balancer = Balancer(rule, self._survey.all_keys, self._residuals, conf.ntk)
        self._formats = formats

    @property
    def weights(self) -> dict[str, float]:
        """The adaptive weights as they are now."""
        return dict(self._balancer.weights)

    def job(self, state: TrainState, callbacks: Iterable[Callback] = ()) -> Job:
        """What a recipe's `build` returns. It validates on points that training doesn't draw."""
        data = self._steps.as_data()
        batches = ConstraintRecorder(self._loss, data, formats=self._formats)
        newtons = [
            o for o in by_name(state.optimizer).values() if isinstance(o, AdamThenGaussNewton)
        ]
        for optimizer in newtons:
            optimizer.add_curvature = partial(self._add_curvature, state)
        self._survey.wanted = self._balancer.adapts or bool(newtons)
        own = [_Guard(self._conf), self._survey, self._adapter, self._balancer, batches]
        validation = self._held_out.as_data()
        return Job(state, self._loss, data, validation=validation, callbacks=[*own, *callbacks])

    def trainer(
        self, state: TrainState, callbacks: Iterable[Callback] = (), **options: Any
    ) -> Trainer:
        """The same as a Trainer, with its further `options`, such as `run_dir` and `stop`."""
        job = self.job(state, callbacks)
        options = {"validation": job.validation, "callbacks": job.callbacks, **options}
        return Trainer(state, job.loss_fn, job.data, self._conf, **options)

    @torch.enable_grad()  # Validation needs derivatives too.
    def _loss(self, model: nn.Module, share: Share) -> dict[str, Any]:
        if torch.compiler.is_compiling():
            # Left to itself, the compiler would meet the error and quietly run this uncompiled.
            torch.compiler.disable(_refuse_compiling)("loss function")
        parts = {name: self._part(name, share) for name in self._terms}
        total = torch.zeros((), requires_grad=not any(parts.values()))
        figures: dict[str, Any] = {}
        outputs = {}
        for name, part in parts.items():
            if part is None:  # It is reported all the same, or the step's mean would be too high.
                figures |= {f"loss_{key}": 0.0 for key in self._survey.keys[name]}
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
        whole = self._held_out.whole if held_out else self._adapter.whole
        if name in self._survey.coupled and share.count < share.slots:
            # It can't be cut, so the first batch takes it for the whole step.
            return None if share.first else Part(whole(name, share.step), share.slots / share.count)
        if name in share.parts and (held_out or not self._adapter.holds(name)):
            return share.parts[name]
        return share.part_of(whole(name, share.step))

    def _weight(self, name: str, equation: str, held_out: bool = False) -> float:
        # Without adaptive weights, validation's loss can be compared from step to step.
        adaptive = 1.0 if held_out else self._balancer.weights.get(key_of(name, equation), 1.0)
        return self._terms[name].weight_of(equation) * adaptive

    def _residuals(self, model: nn.Module, step: int) -> dict[str, Tensor]:
        residuals = {}
        for name, term in self._terms.items():
            sample = self._adapter.whole(name, step)
            if len(sample) > WEIGHTING_POINTS and name not in self._survey.coupled:
                sample = sample[torch.randperm(len(sample))[:WEIGHTING_POINTS]]
            for equation, fields in term.evaluate(model, sample).items():
                residuals[key_of(name, equation)] = fields.residual
        return residuals

    @torch.enable_grad()
    def _add_curvature(self, state: TrainState, matrix: Tensor, parameters: list[Tensor]) -> None:
        """Every rank takes all points, and so finds the same matrix without sending it."""
        model = without_replica_wrapper(state.model)
        for name, term in self._terms.items():
            jacobians = coupled_jacobians if name in self._survey.coupled else pointwise_jacobians
            sample, weights = self._adapter.whole(name, state.step), partial(self._weight, name)
            with naming(name):
                for block in jacobians(term, model, parameters, sample, weights):
                    add_gram(matrix, block)


class _Guard(Callback):
    """Refuses what would give wrong derivatives or wrong means without a word."""

    def __init__(self, conf: TrainingConf) -> None:
        self._shape = conf.batch_size, conf.grad_agg_freq

    def on_fit_start(self, run: Run) -> None:
        model = run.state.model
        if (run.conf.batch_size, run.conf.grad_agg_freq) != self._shape:
            raise InputError("Build the Problem with the Trainer's batch_size and grad_agg_freq.")
        if run.conf.grad_agg_schedule:
            raise InputError("A Problem's steps have one size. Leave out grad_agg_schedule.")
        if run.conf.amp or any(weight.element_size() < 4 for weight in model.parameters()):
            raise InputError(f"Constraints can't train in 16 bits: {NO_HALF_PRECISION}")
        if any(map(is_sharded, model.parameters())):
            raise InputError(
                "A sharded model lets go of its weights after the first derivative, and "
                "constraints need them again. Leave sharding out: ranks then share the points."
            )
        if any(map(is_compiled_in_place, model.modules())):
            _refuse_compiling("model")


def _refuse_compiling(part: str) -> NoReturn:
    raise InputError(
        "torch.compile can't differentiate a derivative, as training on constraints does. "
        f"Leave the {part} uncompiled."
    )
