"""Seeing the user's own module through the wrappers of torch.compile and DDP."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

_REPLICA_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_CHANGED_BY_MODE = tuple(
    getattr(nn, name) for name in dir(nn) if re.search("Dropout|BatchNorm|InstanceNorm", name)
)


def without_replica_wrapper(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, _REPLICA_WRAPPERS) else model


def bare_name(model: nn.Module, name: str) -> str:
    """`name`, a key of the model's state dict, as it would be without wrappers."""
    kept = []
    owner: Any = model
    for part in name.split("."):
        wrapped = part == "module" and isinstance(owner, _REPLICA_WRAPPERS)
        if not wrapped and part != "_orig_mod":
            kept.append(part)
        owner = getattr(owner, part, None)
    return ".".join(kept)


def bare_state(model: nn.Module) -> dict[str, Any]:
    return {bare_name(model, name): value for name, value in model.state_dict().items()}


def load_bare_state(model: nn.Module, weights: Mapping[str, Any]) -> None:
    # The model's own dict is filled in, because it carries the modules' version numbers. Without
    # them, some of torch's modules take the keys for an old layout.
    wrapped = model.state_dict()
    wrapped.update({name: weights[bare_name(model, name)] for name in wrapped})
    model.load_state_dict(wrapped)


class Buffers:
    """The buffers in a model's state dict. They are looked up on each use, because a module may
    replace one instead of changing it."""

    def __init__(self, models: Iterable[nn.Module], ignore: tuple[str, ...] = ()) -> None:
        self._places: list[tuple[nn.Module, str]] = []
        for model in models:
            persistent = {*map(id, model.state_dict(keep_vars=True).values())}
            self._places += [
                (module, name)
                for module in model.modules()
                for name, buffer in module.named_buffers(recurse=False)
                if id(buffer) in persistent and name not in ignore
            ]

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (getattr(module, name) for module, name in self._places)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Afterwards each module has its own mode again, so that a
    frozen BatchNorm stays frozen."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        set_modes(modes)
        reshard(model)


def set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    """Parents come first. It takes train() rather than the flag, because modules such as LoRA
    layers do work in it."""
    for module, mode in modes:
        if module.training != mode:
            module.train(mode)


def trained_in_eval_mode(model: nn.Module) -> list[str]:
    """The trainable parts that are in eval mode, and have a layer that this changes."""
    return [
        name
        for name, part in model.named_modules()
        if not part.training
        and any(weight.requires_grad for weight in part.parameters())
        and any(isinstance(layer, _CHANGED_BY_MODE) for layer in part.modules())
    ]


def reshard(model: nn.Module) -> None:
    """Let go of the whole weights that FSDP2 keeps after a forward pass with no backward pass."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
