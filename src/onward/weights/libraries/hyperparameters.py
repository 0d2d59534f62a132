"""Comparing a saved optimizer's groups with those that the script has built."""

import inspect
import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from onward.errors import some
from onward.weights.pickles import has_unread

Group = Mapping[str, Any]

_MEMBERS = {"params", "param_names"}
_KERNEL_CHOICES = {"foreach", "fused", "capturable", "differentiable"}
_OF_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}
_DECOUPLED = "decoupled_weight_decay"


def changed_settings(saved: Group, now: Group) -> dict[str, tuple[Any, Any]]:
    """The hyperparameters that differ, as they were before any scheduler moved them."""
    before, after = _base_values(saved), _base_values(now)
    return {
        key: (before[key], value)
        for key, value in after.items()
        if key in before and not has_unread(before[key]) and not _equal(before[key], value)
    }


def _base_values(group: Group) -> dict[str, Any]:
    ignored = _MEMBERS | _KERNEL_CHOICES | _OF_SCHEDULERS | {_DECOUPLED}
    values = {key: plain(value) for key, value in group.items() if key not in ignored}
    # OneCycleLR is given its highest rate, and moves the momentum too.
    values["lr"] = plain(group.get("max_lr", group.get("initial_lr", group.get("lr"))))
    if "max_momentum" in group and isinstance(values.get("betas"), tuple):
        values["betas"] = (group["max_momentum"], *values["betas"][1:])
    elif "max_momentum" in group:
        values["momentum"] = group["max_momentum"]
    return values


def plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(item.tolist() if isinstance(item, Tensor) else item for item in value)
    return value.tolist() if isinstance(value, Tensor) else value


def _equal(before: Any, after: Any) -> bool:
    if isinstance(before, float) and isinstance(after, float):
        return math.isclose(before, after, rel_tol=1e-7)  # One may have been kept as a float32.
    return bool(before == after)


def other_kind(saved: Group, now: Group, optimizer: Any) -> str | None:
    """Why `saved` can't be from an optimizer of this kind. A state dict doesn't name its class, but
    each kind has its own set of hyperparameters."""
    known = getattr(optimizer, "defaults", {}).keys()
    # Older versions of torch saved fewer.
    optional = _KERNEL_CHOICES | {"maximize"} | ({_DECOUPLED} if "amsgrad" in known else set())
    if extra := sorted((saved.keys() & _settings_in_torch()) - now.keys() - optional):
        return f"it has {some(extra)}"
    if lacking := sorted(known - saved.keys() - optional - _OF_SCHEDULERS):
        return f"it has no {some(lacking)}"
    decays = plain(saved.get("weight_decay")) or plain(now.get("weight_decay"))
    if decays and _DECOUPLED in saved and saved[_DECOUPLED] != now.get(_DECOUPLED):
        kind = "AdamW's" if saved[_DECOUPLED] else "Adam's, not decoupled"
        return f"its weight decay is {kind}"
    # Each of these needs a tensor that is made at the first step or never.
    for key in ("amsgrad", "centered", *(["momentum"] if "centered" in known else [])):
        if now.get(key) and not saved.get(key):
            return f"it has no state for {key}"
    return None


def running_values(saved: Group, now: Group, optimizer: Any) -> dict[str, Any]:
    """What an optimizer counts in its groups, such as its steps, and which is no setting. torch's
    own keep all of that in the parameters' states."""
    if type(optimizer).__module__.startswith("torch."):
        return {}
    settings = {name for kind in type(optimizer).__mro__ for name in _arguments_of(kind)}
    settings |= now.keys() - getattr(optimizer, "defaults", {}).keys()  # The script's own keys.
    settings |= _MEMBERS | _KERNEL_CHOICES | _OF_SCHEDULERS | _settings_in_torch()
    return {
        key: value.clone() if isinstance(value, Tensor) else value
        for key, value in saved.items()
        if key not in settings and isinstance(value, int | float | Tensor)
    }


@cache
def _settings_in_torch() -> frozenset[str]:
    kinds = [kind for kind in vars(torch.optim).values() if isinstance(kind, type)]
    names = {name for kind in kinds if issubclass(kind, Optimizer) for name in _arguments_of(kind)}
    return frozenset(names - _MEMBERS)


def _arguments_of(kind: type) -> list[str]:
    constructor = vars(kind).get("__init__")
    return [*inspect.signature(constructor).parameters] if inspect.isfunction(constructor) else []
