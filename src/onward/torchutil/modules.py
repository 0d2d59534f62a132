"""Seeing the user's own module through torch.compile, DDP and checkpoint_wrapper."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from onward.errors import InputError
from onward.torchutil.private import CHECKPOINTED_PART, COMPILED_PART, loads_plainly

_MANY_KEYS = 512
_WRAPPED = (COMPILED_PART, CHECKPOINTED_PART)
_REPLICA_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_CHANGED_BY_MODE = tuple(
    getattr(nn, name) for name in dir(nn) if re.search("Dropout|BatchNorm|InstanceNorm", name)
)


def without_replica_wrapper(model: nn.Module) -> nn.Module:
    return model.module if isinstance(model, _REPLICA_WRAPPERS) else model


def bare_name(model: nn.Module, name: str) -> str:
    """`name`, a key of the model's state dict, as it would be without wrappers."""
    if "module" not in name and COMPILED_PART not in name and CHECKPOINTED_PART not in name:
        return name
    kept = []
    owner: Any = model
    for part in name.split("."):
        wrapped = part == "module" and isinstance(owner, _REPLICA_WRAPPERS)
        if not wrapped and part not in _WRAPPED:
            kept.append(part)
        owner = getattr(owner, part, None)
    return ".".join(kept)


def bare_state(model: nn.Module) -> dict[str, Any]:
    return {bare_name(model, name): value for name, value in model.state_dict().items()}


def load_bare_state(model: nn.Module, weights: Mapping[str, Any]) -> None:
    # The model's own dict is filled in, because it carries the modules' version numbers. Without
    # them, some of torch's modules take the keys for an old layout.
    wrapped = model.state_dict()
    if any(getattr(value, "is_meta", False) for value in wrapped.values()):
        raise InputError(  # torch would only warn, and load nothing.
            "The model is on the meta device, which holds no values. Pass the weights to the "
            "Trainer as init_from, or load them after the Trainer is made."
        )
    wrapped.update({name: weights[bare_name(model, name)] for name in wrapped})
    for name, target in model.state_dict(keep_vars=True).items():
        # torch refuses to copy into an expanded tensor, but lets a tensor be copied onto itself.
        expanded = isinstance(target, torch.Tensor) and _expanded_dims(target)
        if expanded and target.shape == wrapped[name].shape:
            write_into(target, wrapped[name])
            wrapped[name] = target
    _load_in_parts(model, wrapped)


def _load_in_parts(module: nn.Module, state: dict[str, Any]) -> None:
    """torch looks through all of a module's keys for each of its children, which takes minutes for
    thousands. So the children of a large module are loaded one by one, where that is the same."""
    if (
        len(state) < _MANY_KEYS
        or not all("." in name for name in state)
        or not loads_plainly(module)
    ):
        module.load_state_dict(state)
        return
    for prefix, child in module.named_children():
        part = child.state_dict()
        part.update({name: state[f"{prefix}.{name}"] for name in part})
        if type(child).load_state_dict is nn.Module.load_state_dict:
            _load_in_parts(child, part)
        else:  # As its parent would, go past a method that is meant for users.
            nn.Module.load_state_dict(child, part)


def _expanded_dims(tensor: torch.Tensor) -> list[int]:
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return []
    return [dim for dim, size in enumerate(tensor.shape) if size > 1 and tensor.stride(dim) == 0]


def write_into(target: torch.Tensor, value: torch.Tensor) -> None:
    """`target.copy_(value)`, also where `target` is expanded, and so holds some elements once."""
    into, part = target.detach(), value.to(target.device) if _expanded_dims(target) else value
    for dim in _expanded_dims(target):
        into, part = into.narrow(dim, 0, 1), part.narrow(dim, 0, 1)
    if part is value or torch.equal(part.expand(value.shape), value.to(part.device)):
        into.copy_(part)
    else:
        target.data = value.to(target, copy=True)


class Buffers:
    """The buffers in a model's state dict. They are looked up on each use, because a module may
    replace one instead of changing it."""

    def __init__(self, models: Iterable[nn.Module], ignore: tuple[str, ...] = ()) -> None:
        self.places: list[tuple[nn.Module, str]] = []
        for model in models:
            persistent = {*map(id, model.state_dict(keep_vars=True).values())}
            self.places += [
                (module, name)
                for module in model.modules()
                for name, buffer in module.named_buffers(recurse=False)
                if id(buffer) in persistent and name not in ignore
            ]

    def __iter__(self) -> Iterator[torch.Tensor]:
        found = (getattr(module, name, None) for module, name in self.places)
        return (buffer for buffer in found if buffer is not None and not _expanded_dims(buffer))

    def copies(self) -> list[torch.Tensor | None]:
        found = (getattr(module, name, None) for module, name in self.places)
        return [None if buffer is None else buffer.clone() for buffer in found]

    def put_back(self, copies: list[torch.Tensor | None]) -> None:
        for (module, name), before in zip(self.places, copies, strict=True):
            now = getattr(module, name, None)
            if now is not None and before is not None and now.shape == before.shape:
                write_into(now, before)
            elif now is not before:
                setattr(module, name, before)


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
        and any(p.requires_grad for p in part.parameters())
        and any(isinstance(layer, _CHANGED_BY_MODE) for layer in part.modules())
    ]


def reshard(model: nn.Module) -> None:
    """Let go of the whole weights that FSDP2 keeps after a forward pass with no backward pass."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
