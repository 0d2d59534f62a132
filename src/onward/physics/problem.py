"""Problem: constraints, turned into a loss function, data and callbacks for the Trainer."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from onward.callbacks.base import Callback
from onward.conf import TrainingConf, as_training_conf
from onward.errors import InputError
from onward.job import Job
from onward.physics import checks
from onward.physics.derivatives import NO_HALF_PRECISION
from onward.physics.guard import Guard
from onward.physics.loss import PhysicsLoss
from onward.physics.optimizer import AdamThenGaussNewton
from onward.physics.output import FORMATS
from onward.physics.recorders import ConstraintRecorder
from onward.physics.steps import Steps
from onward.physics.terms import Term
from onward.physics.weighting import Weighting, ntk_weights, plain_sum
from onward.state.train_state import TrainState
from onward.torchutil import rng
from onward.torchutil.optimizers import by_name
from onward.trainer import Trainer


class Problem:
    """Constraints to train a model on. `trainer` gives the Trainer that does it.

    The loss is the sum over the constraints of weight × adaptive weight × mean squared residual.

    Args:
        constraints: each under a name, by which it is logged as `train/loss_<name>`.
        conf: the config to train with.
        weighting: the rule for the adaptive weights, applied every `conf.ntk.run_freq` steps.
            By default `ntk_weights` if `conf.ntk.use_ntk`, and otherwise `plain_sum`.
        formats: the files in which training batches are recorded: some of "npz", "vtu" and "png".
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
        self._loss = PhysicsLoss(self._steps, self._held_out, rule, conf.ntk)
        self._formats = formats

    @property
    def weights(self) -> dict[str, float]:
        """The adaptive weights as they are now, by the name of the constraint or equation."""
        return dict(self._loss.balancer.weights)

    def job(self, state: TrainState, callbacks: Iterable[Callback] = ()) -> Job:
        """The `Job` that trains `state`, for a recipe's `build` to return.

        It validates on points that training doesn't draw. A step's points are drawn after the
        `on_batch_start` of `callbacks`, and before that of any callback which is added later, such
        as one from a YAML file. So a callback that changes a sampler belongs here.
        """
        loss, data = self._loss, self._steps.as_data()
        loss.survey.wanted = loss.balancer.adapts
        for optimizer in by_name(state.optimizer).values():
            if isinstance(optimizer, AdamThenGaussNewton):
                optimizer.add_curvature = partial(loss.add_curvature, state)
                loss.survey.wanted = True
        batches = ConstraintRecorder(loss.of_batch, data, formats=self._formats)
        hooks = [Guard(self._conf), loss.survey, loss.balancer, batches, *callbacks]
        hooks.append(loss.adapter)  # It draws the step's points, once the user's hooks have run.
        return Job(state, loss.of_batch, data, validation=self._held_out.as_data(), callbacks=hooks)

    def trainer(
        self, state: TrainState, callbacks: Iterable[Callback] = (), **options: Any
    ) -> Trainer:
        """A Trainer for `state`. `options` are the Trainer's own, such as `run_dir` and `stop`."""
        job = self.job(state, callbacks)
        options = {"validation": job.validation, "callbacks": job.callbacks, **options}
        return Trainer(state, job.loss_fn, job.data, self._conf, **options)
