"""What Onward needs to know about an optimizer."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch


def by_name(part: Any) -> dict[str, Any]:
    """Optimizers, schedulers or losses as a dict. A lone one has the name "", and those in a list
    have their places for names: "0", or "generator/0" in a list under a key."""
    return {name: item for turn in turns_of(part).values() for name, item in turn.items()}


def turns_of(part: Any) -> dict[str, dict[str, Any]]:
    """The same, grouped by the loss that they belong to."""
    turns = {}
    for key, entry in (part if isinstance(part, Mapping) else {"": part}).items():
        named = {key: entry}
        if isinstance(entry, list | tuple):
            named = {f"{key}/{at}" if key else str(at): item for at, item in enumerate(entry)}
        if named := {name: item for name, item in named.items() if item is not None}:
            turns[key] = named
    return turns


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def needs_closure(optimizer: Any) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty
