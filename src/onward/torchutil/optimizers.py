"""What Onward needs to know about an optimizer."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch


def by_name(part: Any) -> dict[str, Any]:
    """Optimizers, schedulers or losses as a dict, in which a lone one has the name ""."""
    named = part if isinstance(part, Mapping) else {"": part}
    return {name: item for name, item in named.items() if item is not None}


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def needs_closure(optimizer: Any) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty
