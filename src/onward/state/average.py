"""An exponential moving average of a model's weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from onward.distributed.shards import local
from onward.errors import InputError
from onward.torchutil.modules import bare_name, reshard
from onward.torchutil.private import lerp_each


class WeightAverage:
    """After each applied update, `average = decay * average + (1 - decay) * weights`.

    Pass it to `TrainState(..., average=...)`. It starts from the weights before the first update
    and covers the parameters; buffers stay the live model's. With `validate`, validation and
    prediction see the averaged weights.
    """

    def __init__(self, model: nn.Module, decay: float = 0.999, *, validate: bool = True) -> None:
        if not 0 <= decay < 1:
            raise InputError(f"decay must be at least 0 and below 1, not {decay!r}.")
        self.decay, self.validate = decay, validate
        self._model = model
        self._pairs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def start(self, *, again: bool = False) -> None:
        """Begin at the model's present weights, unless there is an average already."""
        if self._pairs and not again:
            return
        self._pairs = {}
        for weight in self._model.parameters():
            if weight.is_floating_point() or weight.is_complex():
                # In half precision, a thousandth of a change would round to nothing.
                dtype = torch.promote_types(weight.dtype, torch.float32)
                self._pairs[id(weight)] = (weight, weight.detach().to(dtype, copy=True))

    def update(self) -> None:
        self.start()
        pairs = [(local(weight), local(mean)) for weight, mean in self._pairs.values()]
        weights = [weight.to(mean.dtype) for weight, mean in pairs]
        lerp_each([mean for _, mean in pairs], weights, 1 - self.decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the averaged weights for the length of the block."""
        live = [local(weight).clone() for weight, _ in self._pairs.values()]
        try:
            for weight, mean in self._pairs.values():
                local(weight).copy_(local(mean))
            yield
        finally:
            reshard(self._model)
            for (weight, _), kept in zip(self._pairs.values(), live, strict=True):
                local(weight).copy_(kept)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The averaged parameters under the bare model's names."""
        self.start()
        return {
            bare_name(self._model, name): self._pairs[id(weight)][1]
            for name, weight in self._model.named_parameters(remove_duplicate=False)
            if id(weight) in self._pairs
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, mean in self.state_dict().items():
            local(mean).copy_(local(state[name]))
