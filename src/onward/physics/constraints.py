"""Constraints: the terms of a physics loss, each with its own points."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from onward.conf import TrainingConf
from onward.data.shuffle import permuted
from onward.errors import InputError
from onward.physics import checks
from onward.physics.adaptive import CausalWeights, ResidualSampling
from onward.physics.fields import Fields
from onward.physics.geometry import Sampler
from onward.physics.targets import Targets
from onward.physics.terms import ONLY, Sample, Term, by_equation, differentiable, require_equations
from onward.torchutil import rng

Function = Callable[..., Tensor | Mapping[str, Tensor]]
Weight = float | Mapping[str, float]

# More components at a point than this, and as many as there are points, is a slip of broadcasting.
_PLAUSIBLE_COMPONENTS = 16


class Constraint(Term):
    """Asks that `function(model, x)` equal `target` at some points.

    It is one term of a `Problem`'s loss: the mean square of their difference, times `weight`.

    Args:
        function: gives a value, or a row of them, for each point of `x`, which is [N, d] and
            ready to be differentiated by; or a dict of such equations. None stands for `model(x)`.
            Tensors that come with the points, such as normals, are further arguments.
        points: a sampler; or fixed points as an array, or a tuple of tensors that starts with it.
        target: a number, a constant vector, a function of `x`, or measured values with a row for
            each fixed point; or a dict of those, by equation.
        batch_size: a step takes `grad_agg_freq` times this many points. Without it, a step takes
            all fixed points.
        weight: the term's factor in the loss, or a dict of them by equation.
        resample_every: for how many steps a sampler's points are kept. None keeps them for good.
        adapt: a `ResidualSampling`, to choose among the sampler's points by their residuals.
        causal: a `CausalWeights`, to weigh the points by how well earlier times are solved.
    """

    def __init__(
        self,
        function: Function | None,
        points: Sampler | Any,
        *,
        target: Any = 0.0,
        batch_size: int | None = None,
        weight: Weight = 1.0,
        resample_every: int | None = 1,
        adapt: ResidualSampling | None = None,
        causal: CausalWeights | None = None,
    ) -> None:
        if function is not None and not callable(function):
            raise InputError("A Constraint's first argument is function(model, x), or None.")
        self._function = function or (lambda model, x, *_: model(x))
        self._batch_size = None if batch_size is None else checks.whole(batch_size, "batch_size")
        self._period = resample_every
        if resample_every is not None:
            self._period = checks.whole(resample_every, "resample_every")
        if isinstance(weight, Mapping):
            self.weight = {
                k: checks.non_negative(v, f"The weight {k!r}") for k, v in weight.items()
            }
        else:
            self.weight = checks.non_negative(weight, "weight")
        self._source: Sampler | Sample
        if callable(points):
            self.sampler = self._source = points
            self._targets = Targets(target, None)
            if batch_size is None:
                raise InputError("A Constraint with a sampler needs a batch_size.")
        else:
            given = _as_sample(points)
            self._targets = Targets(target, None if self.couples_points else len(given))
            self._source = Sample((*given.rows, *self._targets.measurements))
        if not isinstance(adapt, ResidualSampling | None):
            raise InputError(f"adapt must be a ResidualSampling(), not {adapt!r:.80}.")
        if adapt and not (callable(points) and resample_every):
            raise InputError("adapt draws new points, so it needs a sampler and resample_every.")
        if not isinstance(causal, CausalWeights | None):
            raise InputError(f"causal must be a CausalWeights(), not {causal!r:.80}.")
        self.adapt, self.causal = adapt, causal

    def rows_per_step(self, conf: TrainingConf) -> int:
        if isinstance(self._source, Sample) and self.steps_per_epoch(conf) == 1:
            return len(self._source)
        return (self._batch_size or 0) * conf.grad_agg_freq

    def steps_per_epoch(self, conf: TrainingConf) -> int:
        if isinstance(self._source, Sample) and self._batch_size is not None:
            return -(-len(self._source) // (self._batch_size * conf.grad_agg_freq))
        return 1

    def edition(self, step: int, conf: TrainingConf) -> int:
        if isinstance(self._source, Sample):
            return step if self.steps_per_epoch(conf) > 1 else 0
        return step // self._period if self._period else 0

    def draw(self, edition: int, seed: int, conf: TrainingConf) -> Sample:
        source, count = self._source, self.rows_per_step(conf)
        if isinstance(source, Sample):
            whole = self.steps_per_epoch(conf) == 1
            return source if whole else source[_shuffled(len(source), seed, edition * count, count)]
        rng.seed_all(rng.derive(seed, rng.Purpose.LOAD, edition))
        sample = _as_sample(source(count))
        if len(sample) != count:
            raise InputError(f"The sampler was asked for {count} points and gave {len(sample)}.")
        return sample

    def predict(self, model: nn.Module, sample: Sample) -> dict[str, Tensor]:
        own = sample.rows[: len(sample.rows) - len(self._targets.measurements)]
        x, *more = (checks.for_model(tensor, model) for tensor in own)
        return self._at(model, differentiable(x), *more)

    def evaluate(self, model: nn.Module, sample: Sample) -> dict[str, Fields]:
        rows = [checks.for_model(tensor, model) for tensor in sample.rows]
        x, measurements = self._place(rows[0]), rows[len(rows) - len(self._targets.measurements) :]
        given = self._targets.at(x, measurements)
        predictions = self.predict(model, Sample(tuple(rows)))
        targets = self._targets.shaped_like(predictions, given)
        return {name: Fields(x, predictions[name], targets[name]) for name in predictions}

    def _at(self, model: nn.Module, x: Tensor, *more: Tensor) -> dict[str, Tensor]:
        predictions = by_equation(self._function(model, x, *more))
        for equation, prediction in predictions.items():
            _check_prediction(prediction, len(x), equation)
        if isinstance(self.weight, dict):
            require_equations(self.weight, predictions, "weight")
        return predictions

    def _place(self, x: Tensor) -> Tensor:
        """Where the predictions belong."""
        return x


class PeriodicConstraint(Constraint):
    """Asks that `function(model, x + shift)` equal `function(model, x)`.

    Args:
        function: as for a `Constraint`. None stands for `model(x)`.
        points: those of one side, as for a `Constraint`.
        shift: from there to the opposite side, with an entry for each column of the points.
        options: as for a `Constraint`. A `target` is the jump from one side to the other.
    """

    def __init__(
        self, function: Function | None, points: Sampler | Any, *, shift: Any, **options: Any
    ) -> None:
        super().__init__(function, points, **options)
        self._shift = checks.finite_tensor(shift, "shift").double().flatten()
        if not self._shift.any():
            raise InputError("shift is 0, so the two sides would be the same points.")

    def _at(self, model: nn.Module, x: Tensor, *more: Tensor) -> dict[str, Tensor]:
        if len(self._shift) != x.shape[1]:
            raise InputError(
                f"shift needs an entry for each of the points' {x.shape[1]} columns, with 0 for "
                f"time, but it is {self._shift.tolist()}."
            )
        near, far = super()._at(model, x, *more), super()._at(model, x + self._shift.to(x), *more)
        return {name: far[name] - near[name] for name in near}


class IntegralConstraint(Constraint):
    """Asks that the integral of `function(model, x)` over a region equal `target`.

    The integral is the mean over a step's points, times the region's measure. Its other arguments
    are those of a `Constraint`.

    Args:
        measure: the region's length, area or volume. A domain's samplers know their own.
        target: a number or a vector, or a dict of those by equation.
    """

    couples_points = True

    def __init__(
        self,
        function: Function | None,
        points: Sampler | Any,
        *,
        target: Any = 0.0,
        measure: float | None = None,
        batch_size: int | None = None,
        weight: Weight = 1.0,
        resample_every: int | None = 1,
    ) -> None:
        if any(map(callable, by_equation(target).values())):
            raise InputError("An integral's target is a number or a vector, not a function of x.")
        options: Any = {"batch_size": batch_size, "resample_every": resample_every}
        super().__init__(function, points, target=target, weight=weight, **options)
        if measure is None and (measure := getattr(points, "measure", None)) is None:
            raise InputError(
                "Only a domain's sampler knows the size of its region. For other points, give "
                "measure=, the length, area or volume over which they are evenly spread."
            )
        self._measure = checks.non_negative(measure, "measure")

    def _at(self, model: nn.Module, x: Tensor, *more: Tensor) -> dict[str, Tensor]:
        integrands = super()._at(model, x, *more)
        return {k: self._measure * values.mean(0, keepdim=True) for k, values in integrands.items()}

    def _place(self, x: Tensor) -> Tensor:
        return x.mean(0, keepdim=True)


def _as_sample(points: Any) -> Sample:
    several = isinstance(points, tuple) and points and hasattr(points[0], "shape")
    first, *more = points if several else (points,)
    x = checks.rows(first, "The array of points").double()
    others = [checks.finite_tensor(values, "What comes with the points") for values in more]
    for values in others:
        if values.shape[:1] != x.shape[:1]:
            raise InputError(
                f"There are {len(x)} points, but a tensor that goes with them has the shape "
                f"{[*values.shape]}. It needs a row for each."
            )
    return Sample((x, *others))


def _shuffled(size: int, seed: int, position: int, count: int) -> Tensor:
    """`count` indices of an endless chain of shuffles, so that all points are used equally."""
    turn, start = divmod(position, size)
    spans = [(turn, start, min(size, start + count)), (turn + 1, 0, start + count - size)]
    return torch.cat(
        [
            torch.from_numpy(permuted(size, rng.derive(seed, rng.Purpose.SHUFFLE, n), first, last))
            for n, first, last in spans
            if first < last
        ]
    )


def _check_prediction(prediction: Any, count: int, equation: str) -> None:
    what = "The function" if equation == ONLY else f"For {equation!r}, the function"
    if not isinstance(prediction, Tensor) or prediction.shape[:1] != (count,):
        found = [*prediction.shape] if isinstance(prediction, Tensor) else type(prediction).__name__
        raise InputError(
            f"{what} must return a tensor with a row for each of the {count} points, not {found}. "
            "Don't square or average it. Several equations go in a dict, and an integral in an "
            "IntegralConstraint."
        )
    if prediction.shape == (count, count) and count > _PLAUSIBLE_COMPONENTS:
        raise InputError(
            f"{what} returned [{count}, {count}] for {count} points: a tensor of shape [N] "
            "was combined with one of [N, 1]. Use model(x)[:, 0]."
        )
