"""Problem: constraints, turned into a loss function, data and callbacks for the Trainer."""

from collections.abc import Iterable, Mapping, Sequence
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
from onward.physics.balancer import Balancer
from onward.physics.constraints import Term
from onward.physics.derivatives import NO_HALF_PRECISION
from onward.physics.output import FORMATS
from onward.physics.recorders import ConstraintRecorder
from onward.physics.steps import Share, Steps, naming
from onward.physics.weighting import Weighting, ntk_weights, plain_sum
from onward.state.train_state import TrainState
from onward.torchutil import rng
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
        self._steps = Steps(self._terms, conf, held_out=False)
        with rng.preserved(torch.device("cpu")):  # Faults show now, rather than in a data worker.
            for name in self._terms:
                self._steps.sample(name, 0)
        rule = weighting or (ntk_weights if conf.ntk.use_ntk else plain_sum)
        self._balancer = Balancer(rule, list(self._terms), self._residuals, conf.ntk)
        self._formats = formats

    @property
    def weights(self) -> dict[str, float]:
        """The adaptive weights as they are now."""
        return dict(self._balancer.weights)

    def job(self, state: TrainState, callbacks: Iterable[Callback] = ()) -> Job:
        """What a recipe's `build` returns. It validates on points that training doesn't draw."""
        data = self._steps.as_data()
        batches = ConstraintRecorder(self._loss, data, formats=self._formats)
        return Job(
            state,
            self._loss,
            data,
            validation=Steps(self._terms, self._conf, held_out=True).as_data(),
            callbacks=[_Guard(self._conf), self._balancer, batches, *callbacks],
        )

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
        # A batch with no point of a term still reports it, or the step's mean would be too high.
        figures: dict[str, Any] = {f"loss_{name}": 0.0 for name in self._terms}
        total, outputs = torch.zeros((), requires_grad=not share.samples), {}
        for name, sample in share.samples.items():
            with naming(name):
                outputs[name] = self._terms[name].evaluate(model, sample)
            mean = outputs[name].residual.square().mean() * share.scales[name]
            # Without adaptive weights, validation's loss can be compared from step to step.
            adaptive = 1.0 if share.held_out else self._balancer.weights[name]
            total = total + self._terms[name].weight * adaptive * mean
            figures[f"loss_{name}"] = mean
        return {"loss": total, **figures, "outputs": outputs}

    def _residuals(self, model: nn.Module, step: int) -> dict[str, Tensor]:
        residuals = {}
        for name, term in self._terms.items():
            with rng.preserved(torch.device("cpu")):
                sample = self._steps.sample(name, step)
            if len(sample) > WEIGHTING_POINTS:
                sample = sample[torch.randperm(len(sample))[:WEIGHTING_POINTS]]
            residuals[name] = term.evaluate(model, sample).residual
        return residuals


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
