"""Calling the user's loss function and making sense of what it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from onward.conf import TrainingConf
from onward.errors import InputError
from onward.metrics.scalars import Means, Scalar, as_scalar

LossFn = Callable[[Any, Any], Any]

_RESERVED = ("loss", "weight", "outputs", "num_images", "num_videos")


def match_losses(loss_fn: Any, optimizers: Mapping[str, Any]) -> dict[str, LossFn]:
    """Each optimizer's loss function, in the order of their turns."""
    given = dict(loss_fn) if isinstance(loss_fn, Mapping) else {"": loss_fn}
    if given.keys() != optimizers.keys():
        shown = ["a single one" if "" in part else f"{[*part]}" for part in (optimizers, given)]
        raise InputError(
            "optimizer and loss_fn must be one of each, or dicts with the same keys. "
            f"The optimizers are {shown[0]}, and the loss functions {shown[1]}."
        )
    if not all(map(callable, given.values())):
        raise InputError(f"loss_fn must be a function of (model, batch), not {loss_fn!r}.")
    return {name: given[name] for name in optimizers}


@dataclass(slots=True)
class Output:
    loss: Any
    total: Scalar
    """The loss times its weight, cut off from its graph."""
    weight: Scalar
    outputs: Any = None
    images: int = 0
    videos: int = 0


class Loss:
    """One of the user's loss functions, under autocast if that is on.

    On the kind of device `deferred_on`, the numbers that it returns are read only when due.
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
        self.name, self._function, self._model = name, function, model
        self.device, self.defers = device, device.type == deferred_on
        self._deferred_on = deferred_on
        self.prefix = f"{name}/" if name else ""
        self._key = f"{self.prefix}loss"
        self._conf = conf  # on_fit_start may yet choose the precision.

    def call(self, batch: Any) -> Any:
        if not self._conf.amp:
            return self._function(self._model, batch)
        with torch.autocast(self.device.type, getattr(torch, self._conf.amp_dtype)):
            return self._function(self._model, batch)

    def measure(self, batch: Any, examples: int, means: Means) -> Output:
        """Evaluate a batch, and add its scalars to `means`. With 0 examples it is a dummy."""
        result = self.call(batch)
        if isinstance(result, torch.Tensor):
            total = means.add(self._key, as_scalar(result, "The loss", self._deferred_on), examples)
            return Output(result, total, examples)
        return self._read(result, examples, means)

    def _read(self, result: Any, examples: int, means: Means) -> Output:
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
            return Output(loss, 0.0, 0)
        given = result.get("weight", examples)
        weight = as_scalar(given, 'The "weight" from loss_fn', self._deferred_on)
        if not isinstance(weight, torch.Tensor) and not 0 <= weight < float("inf"):
            raise InputError(f'The "weight" from loss_fn must be 0 or more, not {weight}.')
        total = means.add(self._key, as_scalar(loss, "The loss", self._deferred_on), weight)
        for key, other in result.items():
            if key not in _RESERVED:
                name = f'{key!r} from loss_fn (which is logged; other things go under "outputs")'
                means.add(f"{self.prefix}{key}", as_scalar(other, name, self._deferred_on), weight)
        images, videos = int(result.get("num_images", 0)), int(result.get("num_videos", 0))
        return Output(loss, total, weight, result.get("outputs"), images, videos)
