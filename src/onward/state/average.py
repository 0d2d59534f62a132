"""An exponential moving average of a model's weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from onward.checkpoint.stats import RECORD_KEYS
from onward.distributed.shards import is_sharded, local
from onward.errors import InputError
from onward.torchutil.modules import Buffers, bare_name, reshard
from onward.torchutil.private import lerp_each


class WeightAverage:
    """An exponential moving average of a model's weights.

    Pass it to `TrainState(..., average=...)`. It starts from the weights before the first update.
    It covers the parameters that train, and the buffers of real numbers, such as BatchNorm's
    statistics.

    Args:
        model: the model, or the part of it to average.
        decay: after each applied update, `average = decay * average + (1 - decay) * weights`.
        validate: whether validation and prediction see the averaged weights.
    """

    def __init__(self, model: nn.Module, decay: float = 0.999, *, validate: bool = True) -> None:
        if not 0 <= decay < 1:
            raise InputError(f"decay must be at least 0 and below 1, not {decay!r}.")
        self.decay, self.validate = decay, validate
        self._model, self._started = model, False
        # By place, because a module may replace a buffer instead of changing it.
        self._buffers: dict[tuple[nn.Module, str], Tensor] = {}
        self._parameters: dict[int, tuple[Tensor, Tensor]] = {}
        self._frozen: list[Tensor] = []
        self.restarted_buffers: list[str] = []
        """The buffers that training had changed, and that the last loaded state didn't hold."""

    def start(self, *, again: bool = False) -> None:
        """Begin at the model's present weights. Without `again`, an existing average is kept."""
        if again or not self._started:
            self._started, self._parameters = True, {}
            self._frozen = [*filter(_is_real, self._model.parameters())]
            places = Buffers([self._model], ignore=RECORD_KEYS).places
            self._buffers = {
                place: _precise_copy(buffer)
                for place in places
                if _is_real(buffer := getattr(*place)) and _can_be_averaged(buffer)
            }
        self.include_unfrozen()

    def include_unfrozen(self) -> None:
        """Begin to average the parameters that have been unfrozen. The Trainer calls this before
        each update. Until it trains, a parameter is its own average."""
        if any(p.requires_grad or p.grad is not None for p in self._frozen):
            self._include([p for p in self._frozen if p.requires_grad or p.grad is not None])

    def _include(self, parameters: list[Tensor]) -> None:
        self._parameters |= {id(p): (p, _precise_copy(p)) for p in parameters}
        self._frozen = [p for p in self._frozen if id(p) not in self._parameters]

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each tensor of the model with its average."""
        buffers = []
        for place, mean in [*self._buffers.items()]:
            if (buffer := getattr(*place, None)) is not None and buffer.shape == mean.shape:
                buffers.append((buffer, mean))
            else:  # One that grows or goes has no average.
                del self._buffers[place]
        return [*self._parameters.values(), *buffers]

    def update(self) -> None:
        """Move the average toward the weights. The Trainer calls this after each applied update."""
        self.start()
        if pairs := [(local(live), local(mean)) for live, mean in self._pairs()]:
            ends = [live.to(mean.dtype) for live, mean in pairs]
            lerp_each([mean for _, mean in pairs], ends, 1 - self.decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the averaged weights for the length of the block."""
        pairs = self._pairs()
        kept = [local(live).clone() for live, _ in pairs]
        try:
            for live, mean in pairs:
                local(live).copy_(local(mean))
            yield
        finally:
            reshard(self._model)
            for (live, _), before in zip(pairs, kept, strict=True):
                local(live).copy_(before)

    def _named(self) -> dict[str, Tensor]:
        return _named_tensors(self._model)

    def state_dict(self) -> dict[str, Tensor]:
        """The averages under the model's keys. A frozen parameter is its own average."""
        self.start()
        means = {id(parameter): parameter.detach() for parameter in self._frozen}
        means |= {id(live): mean for live, mean in self._pairs()}
        return {name: means[id(t)] for name, t in self._named().items() if id(t) in means}

    def thin_state_dict(self) -> dict[str, Tensor]:
        """`state_dict` without what equals the model's own. A checkpoint holds this."""
        state, named = self.state_dict(), self._named()
        same = {*map(id, self._frozen)} | {
            id(live)
            for live, mean in self._pairs()
            if id(live) not in self._parameters and _equal(live, mean)
        }
        return {name: mean for name, mean in state.items() if id(named.get(name)) not in same}

    def names_in(self, model: nn.Module) -> dict[str, str]:
        """Map the keys of `model` to this average's, which differ if it covers only a part."""
        named = self._named()
        own = {id(tensor): name for name, tensor in named.items()}
        return {
            name: name if named.get(name) is tensor else own[id(tensor)]
            for name, tensor in _named_tensors(model).items()
            if id(tensor) in own
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back the averages. Load the model first: what `state` lacks is copied from it."""
        self.start()
        saved = {id(t): local(state[name]) for name, t in self._named().items() if name in state}
        # Format 1 holds the frozen parameters too.
        self._include([p for p in self._frozen if id(p) in saved and not _equal(p, saved[id(p)])])
        moved = {
            id(live)
            for live, mean in self._pairs()
            if id(live) not in saved and not _equal(local(live), local(mean))
        }
        self.restarted_buffers = [name for name, t in self._named().items() if id(t) in moved]
        for live, mean in self._pairs():
            local(mean).copy_(saved.get(id(live), local(live)))


def _named_tensors(model: nn.Module) -> dict[str, Tensor]:
    named = (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    )
    return {bare_name(model, name): tensor for name, tensor in named}


def _equal(live: Tensor, mean: Tensor) -> bool:
    """False for a shard, as one rank can't tell for the others."""
    return not is_sharded(live) and torch.equal(live.detach().to(mean), mean)


def _is_real(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _can_be_averaged(buffer: Tensor) -> bool:
    """Not a mask of infinities, a sparse or an expanded tensor, or one of 8-bit numbers."""
    plain = (
        buffer.layout == torch.strided and buffer.element_size() > 1 and 0 not in buffer.stride()
    )
    return plain and bool(local(buffer).isfinite().all())


def _precise_copy(tensor: Tensor) -> Tensor:
    # In half precision, a thousandth of a change would round to nothing.
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
