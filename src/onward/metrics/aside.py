"""Using a metric for a while, without losing what it holds."""

import copy
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch


def set_states_aside(metric: Any) -> Callable[[], None]:
    """Let the metric work on copies of its states. Calling the result gives it its own again.

    It stays the same object, since a user's callback may read it too. A deep copy would also
    duplicate whatever network or process group it refers to.
    """
    originals: dict[int, tuple[Any, dict[str, Any]]] = {}

    def lend(owner: Any) -> None:
        if id(owner) not in originals and hasattr(owner, "__dict__"):
            originals[id(owner)] = owner, dict(vars(owner))
            vars(owner).update({name: copied(value) for name, value in vars(owner).items()})

    def copied(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value if isinstance(value, torch.nn.Parameter) else value.detach().clone()
        if isinstance(value, dict):
            twin = copy.copy(value)
            for key, item in value.items():
                twin[key] = copied(item)
            return twin
        if isinstance(value, list | set | deque | np.ndarray):
            return [*map(copied, value)] if type(value) is list else copy.copy(value)
        if isinstance(value, torch.nn.Module) or _is_metric(value):
            lend(value)
        return value

    def restore() -> None:
        for owner, attributes in originals.values():
            vars(owner).clear()
            vars(owner).update(attributes)

    lend(metric)
    return restore


def _is_metric(value: Any) -> bool:
    return hasattr(type(value), "update") and hasattr(type(value), "reset")
