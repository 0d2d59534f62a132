"""Calling the user's loss function and making sense of what it returns."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from onward.conf import TrainingConf
from onward.errors import InputError
from onward.metrics.deferred import Deferred, ScalarBuffer
from onward.metrics.scalars import Means, Scalar, as_scalar

LossFn = Callable[[Any, Any], Any]

_RESERVED = ("loss", "weight", "outputs", "num_images", "num_videos")


def match_losses(loss_fn: Any, turns: Collection[str]) -> dict[str, LossFn]:
    """The loss function of each of the optimizers' `turns`, in their order."""
    given = dict(loss_fn) if isinstance(loss_fn, Mapping) else {"": loss_fn}
    if given.keys() != {*turns}:
        shown = ["a single one" if "" in part else f"{[*part]}" for part in (turns, given)]
        raise InputError(
            "optimizer and loss_fn must be one of each, or dicts with the same keys. "
            f"The optimizers are {shown[0]}, and the loss functions {shown[1]}. "
            "Optimizers that share one loss go in a list."
        )
    if not all(map(callable, given.values())):
        raise InputError(f"loss_fn must be a function of (model, batch), not {loss_fn!r}.")
    return {name: given[name] for name in turns}


@dataclass(slots=True)
class Measured:
    """A batch's numbers, cut off from their graph."""

    weight: Scalar
    figures: dict[str, Scalar]
    """By their keys in the log. The loss comes first, and a dummy has none."""

    @property
    def loss(self) -> Scalar:
        return next(iter(self.figures.values()), 0.0)

    def add_to(self, means: Means) -> float:
        """Read the numbers, which on a GPU waits for them. Returns the loss times its weight."""
        if type(self.weight) is Deferred:
            self.weight = _checked_weight(float(self.weight))
        figures, weight = self.figures, self.weight
        for key, value in figures.items():
            figures[key] = value = float(value)
            means.add(key, value, weight)
        return self.loss * weight if weight else 0.0

    def weight_for_arithmetic(self) -> Scalar:
        return self.weight.tensor if type(self.weight) is Deferred else self.weight


@dataclass(slots=True)
class Output:
    loss: Any
    measured: Measured
    outputs: Any = None
    images: int = 0
    videos: int = 0


class Loss:
    """One of the user's loss functions, under autocast if that is on.

    On the kind of device `deferred_on`, the numbers that it returns are read only later.
    """

    def __init__(
        self,
        name: str,
        function: LossFn,
        model: nn.Module,
        conf: TrainingConf,
        device: torch.device,
        deferred_on: str = "cuda",
    ) -> None:
        self.name, self.function, self._model = name, function, model
        self.device, self.defers = device, device.type == deferred_on
        self._deferred_on = deferred_on if self.defers else None
        self.scalars = ScalarBuffer(device)
        self.prefix = f"{name}/" if name else ""
        self._key = f"{self.prefix}loss"
        self._conf = conf  # on_fit_start may yet choose the precision.

    def call(self, batch: Any) -> Any:
        if not self._conf.amp:
            return self.function(self._model, batch)
        with torch.autocast(self.device.type, getattr(torch, self._conf.amp_dtype)):
            return self.function(self._model, batch)

    def measure(self, batch: Any, examples: int) -> Output:
        """With 0 examples the batch is a dummy."""
        result = self.call(batch)
        if isinstance(result, torch.Tensor):
            figures = {self._key: as_scalar(result, "The loss", self._deferred_on)}
            output = Output(result, Measured(examples, figures))
        else:
            output = self._read(result, examples)
        if self.defers:
            weight, figures = output.measured.weight, output.measured.figures
            weight, *values = self.scalars.collect([weight, *figures.values()])
            output.measured = Measured(weight, dict(zip(figures, values, strict=True)))
        return output

    def _read(self, result: Any, examples: int) -> Output:
        if not isinstance(result, Mapping) or "loss" not in result:
            found = (
                f"the keys {[*result]}" if isinstance(result, Mapping) else type(result).__name__
            )
            raise InputError(
                'loss_fn must return a scalar tensor, or a dict with one under "loss" (and '
                f'anything to pass on under "outputs"), but it returned {found}.'
            )
        loss = result["loss"]
        if not examples:
            return Output(loss, Measured(0, {}))
        given = result.get("weight", examples)
        weight = as_scalar(given, 'The "weight" from loss_fn', self._deferred_on)
        if not isinstance(weight, torch.Tensor):
            _checked_weight(weight)
        figures = {self._key: as_scalar(loss, "The loss", self._deferred_on)}
        for key, other in result.items():
            if key not in _RESERVED:
                name = f'{key!r} from loss_fn (which is logged; other things go under "outputs")'
                figures[f"{self.prefix}{key}"] = as_scalar(other, name, self._deferred_on)
        images, videos = int(result.get("num_images", 0)), int(result.get("num_videos", 0))
        return Output(loss, Measured(weight, figures), result.get("outputs"), images, videos)


def _checked_weight(weight: float) -> float:
    if not 0 <= weight < float("inf"):
        raise InputError(f'The "weight" from loss_fn must be 0 or more, not {weight}.')
    return weight
