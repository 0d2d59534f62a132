"""What Onward needs to know about an optimizer."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from onward.errors import InputError

_MOST_VALUES = 16


def by_name(part: Any) -> dict[str, Any]:
    """Optimizers, schedulers or losses as a dict. A lone one has the name "", and those in a list
    have their places for names: "0", or "generator/0" in a list under a key."""
    return {name: item for turn in turns_of(part).values() for name, item in turn.items()}


def turns_of(part: Any) -> dict[str, dict[str, Any]]:
    """What `by_name` gives, grouped by the name of the loss that each belongs to."""
    turns = {}
    for key, entry in (part if isinstance(part, Mapping) else {"": part}).items():
        named = {key: entry}
        if isinstance(entry, list | tuple):
            named = {f"{key}/{at}" if key else str(at): item for at, item in enumerate(entry)}
        if named := {name: item for name, item in named.items() if item is not None}:
            turns[key] = named
    return turns


def lined_up(scheduler: Any, optimizer: Any) -> Any:
    """`scheduler`, with a place for each optimizer wherever those are in a list.

    A scheduler knows its optimizer, so they may come in any order, and some may have none.
    """
    if isinstance(optimizer, Mapping) and isinstance(scheduler, Mapping):
        return {key: lined_up(part, optimizer.get(key)) for key, part in scheduler.items()}
    if scheduler is None or not isinstance(optimizer, list | tuple):
        return scheduler
    given = scheduler if isinstance(scheduler, list | tuple) else [scheduler]
    places = {id(item): place for place, item in enumerate(optimizer)}
    lined = [None] * len(optimizer)
    for own_place, item in enumerate(given):
        if item is None:
            continue
        place = places.get(id(item.optimizer)) if hasattr(item, "optimizer") else own_place
        if place is None or place >= len(lined) or lined[place] is not None:
            raise InputError(
                f"The {type(item).__name__} must belong to an optimizer in the list that has no "
                "other scheduler. To give one several, use torch's ChainedScheduler."
            )
        lined[place] = item
    return lined


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def parameters_of_all(optimizers: Any) -> list[torch.Tensor]:
    """`optimizers` is as a TrainState holds them: one, a list or a dict."""
    return [p for optimizer in by_name(optimizers).values() for p in parameters_of(optimizer)]


def settings_of(optimizer: Any) -> dict[str, Any]:
    """Its kind and hyperparameters, for people to read. Further groups show only what differs."""
    first, *others = map(_settings_of_group, optimizer.param_groups or [{}])
    groups = {
        f"group_{place}": {key: value for key, value in group.items() if first.get(key) != value}
        for place, group in enumerate(others, 1)
    }
    return {"kind": type(optimizer).__name__, **first, **{k: v for k, v in groups.items() if v}}


def _settings_of_group(group: Mapping[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple) and len(value) <= _MOST_VALUES:
            return [*map(plain, value)]
        if isinstance(value, torch.Tensor | np.generic) and value.ndim == 0:
            return value.item()
        # Any other object's text may hold its address, which differs from run to run.
        return value if isinstance(value, int | float | str | None) else type(value).__name__

    settings = {str(k): plain(v) for k, v in group.items() if not str(k).startswith("param")}
    # By now a scheduler has put its first rate in place of the one that the optimizer was given.
    if "initial_lr" in settings:
        settings["lr"] = settings.pop("initial_lr")
    return settings


def needs_closure(optimizer: Any) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty
