"""Constraints: the terms of a physics loss, each with its own points."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from onward.conf import TrainingConf
from onward.data.shuffle import permuted
from onward.errors import InputError
from onward.physics import checks
from onward.physics.fields import Fields, shaped_like
from onward.physics.geometry import Sampler
from onward.torchutil import rng

# More components at a point than this, and as many as there are points, is a slip of broadcasting.
_PLAUSIBLE_COMPONENTS = 16


@dataclass
class Sample:
    """What a term is evaluated on."""

    rows: tuple[Tensor, ...]
    """Tensors with a row for each point or element, which can be cut into pieces."""
    shared: tuple[Tensor, ...] = ()

    def __len__(self) -> int:
        return len(self.rows[0])

    def __getitem__(self, chosen: slice | Tensor) -> "Sample":
        return Sample(tuple(tensor[chosen] for tensor in self.rows), self.shared)


class Term(ABC):
    """A loss term: the mean square of prediction − target."""

    weight: float

    @abstractmethod
    def edition(self, step: int, conf: TrainingConf) -> int:
        """A number that stays the same for as long as the term's points do."""

    @abstractmethod
    def draw(self, edition: int, seed: int, conf: TrainingConf) -> Sample:
        """A whole step's points, as a function of these alone. It may seed the generators."""

    @abstractmethod
    def evaluate(self, model: nn.Module, sample: Sample) -> Fields: ...

    def steps_per_epoch(self, conf: TrainingConf) -> int:
        return 1


class Constraint(Term):
    """Asks that `function(model, x)` equal `target` at some points.

    Args:
        function: gives a value, or a row of them, for each point of `x`, which is [N, d] and
            ready to be differentiated by. None stands for `model(x)`. Tensors that come with the
            points, such as normals, are further arguments.
        points: a sampler; or fixed points as an array, or a tuple of tensors that starts with it.
        target: a number, a function of `x`, or measured values with a row for each fixed point.
        batch_size: a step takes `grad_agg_freq` times this many points. Without it, a step takes
            all fixed points.
        weight: the term's factor in the loss.
        resample_every: for how many steps a sampler's points are kept; None is for good.
    """

    def __init__(
        self,
        function: Callable[..., Tensor] | None,
        points: Sampler | Any,
        *,
        target: Any = 0.0,
        batch_size: int | None = None,
        weight: float = 1.0,
        resample_every: int | None = 1,
    ) -> None:
        if function is not None and not callable(function):
            raise InputError("A Constraint's first argument is function(model, x), or None.")
        self._function = function or (lambda model, x, *_: model(x))
        self._batch_size = None if batch_size is None else checks.whole(batch_size, "batch_size")
        self._period = resample_every
        if resample_every is not None:
            self._period = checks.whole(resample_every, "resample_every")
        self.weight = checks.weight(weight)
        self._target = target if callable(target) else checks.finite_tensor(target, "target")
        self._measured = isinstance(self._target, Tensor) and self._target.numel() > 1
        self._source: Sampler | Sample
        if callable(points):
            self._source = points
            if batch_size is None:
                raise InputError("A Constraint with a sampler needs a batch_size.")
            if self._measured:
                raise InputError("For sampled points, target is a number or a function of x.")
        else:
            given = _as_sample(points).rows
            self._source = _as_sample((*given, self._target) if self._measured else given)

    def steps_per_epoch(self, conf: TrainingConf) -> int:
        if isinstance(self._source, Sample) and self._batch_size is not None:
            return -(-len(self._source) // (self._batch_size * conf.grad_agg_freq))
        return 1

    def edition(self, step: int, conf: TrainingConf) -> int:
        if isinstance(self._source, Sample):
            return step if self.steps_per_epoch(conf) > 1 else 0
        return step // self._period if self._period else 0

    def draw(self, edition: int, seed: int, conf: TrainingConf) -> Sample:
        source, count = self._source, (self._batch_size or 0) * conf.grad_agg_freq
        if isinstance(source, Sample):
            whole = self.steps_per_epoch(conf) == 1
            return source if whole else source[_shuffled(len(source), seed, edition * count, count)]
        rng.seed_all(rng.derive(seed, rng.Purpose.LOAD, edition))
        sample = _as_sample(source(count))
        if len(sample) != count:
            raise InputError(f"The sampler was asked for {count} points and gave {len(sample)}.")
        return sample

    def evaluate(self, model: nn.Module, sample: Sample) -> Fields:
        x, *more = (checks.for_model(tensor, model) for tensor in sample.rows)
        if self._measured:
            target = more.pop()
        else:
            target = self._target(x) if callable(self._target) else self._target
        prediction = self._function(model, x.detach().requires_grad_(), *more)
        _check_prediction(prediction, len(x))
        return Fields(x, prediction, shaped_like(prediction, target))


def _as_sample(points: Any) -> Sample:
    several = isinstance(points, tuple) and points and hasattr(points[0], "shape")
    first, *more = points if several else (points,)
    x = checks.rows(first, "The array of points").double()
    others = [checks.finite_tensor(values, "What comes with the points") for values in more]
    for values in others:
        if values.shape[:1] != x.shape[:1]:
            raise InputError(
                f"There are {len(x)} points, but a target or another tensor that goes with them "
                f"has the shape {[*values.shape]}. It needs a row for each."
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


def _check_prediction(prediction: Any, count: int) -> None:
    if not isinstance(prediction, Tensor) or prediction.shape[:1] != (count,):
        found = [*prediction.shape] if isinstance(prediction, Tensor) else type(prediction).__name__
        raise InputError(
            f"The function must return a tensor with a row for each of the {count} points, not "
            f"{found}. Don't square or average it; stack several equations as columns."
        )
    if prediction.shape == (count, count) and count > _PLAUSIBLE_COMPONENTS:
        raise InputError(
            f"The function returned [{count}, {count}] for {count} points: a tensor of shape [N] "
            "was combined with one of [N, 1]. Use model(x)[:, 0]."
        )
