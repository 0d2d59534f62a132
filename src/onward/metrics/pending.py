"""With rank_invariant, what each batch adds to a metric waits to be added in order."""

import functools
from collections.abc import Callable, Iterable
from numbers import Number
from typing import Any

import numpy as np
import torch

from onward.distributed import World, invariance
from onward.errors import warn
from onward.torchutil.tree import detach

PENDING = "_pending"
"""The metric's attribute, and the key in its state dict: a list of places and their states."""


def by_batch(update: Callable[..., Any]) -> Callable[..., Any]:
    """Within a batch, `update` works on empty states, which are then set aside."""

    @functools.wraps(update)
    def wrapped(metric: Any, *args: Any, **kwargs: Any) -> Any:
        if not invariance.is_required() or metric._updating:  # by a subclass's update
            return update(metric, *args, **kwargs)
        if (place := invariance.current_batch()) is None:
            _warn_of_an_update_on_each_rank(metric)
            return update(metric, *args, **kwargs)
        own = {name: getattr(metric, name) for name in metric._reductions}
        for name, kind in metric._reductions.items():
            metric._set(name, _empty(metric._defaults[name](), kind))
        metric._updating = True
        try:
            result = update(metric, *args, **kwargs)
            if place != invariance.TRIAL:
                added = detach({name: getattr(metric, name) for name in own})
                metric._pending.append((place, added))
            return result
        finally:
            vars(metric).update(own, _updating=False)

    return wrapped


def dropping_pending(reset: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(reset)
    def wrapped(metric: Any, *args: Any, **kwargs: Any) -> Any:
        metric._pending = []
        return reset(metric, *args, **kwargs)

    return wrapped


def _empty(default: Any, kind: str) -> Any:
    """A sum's default counts once, and not once for each batch."""
    is_numeric = isinstance(default, torch.Tensor | np.ndarray | Number)
    return default * 0 if kind == "sum" and is_numeric else default


def _warn_of_an_update_on_each_rank(metric: Any) -> None:
    if World().size > 1:
        warn(
            f"A {type(metric).__name__} is updated outside loss_fn and on_validation_step. Each "
            "rank's update counts, so its result isn't rank_invariant."
        )


def in_order(by_rank: Iterable[list[Any]]) -> list[dict[str, Any]]:
    """The states that the ranks have set aside. Updates at one place are all from one rank."""
    entries = (entry for entries in by_rank for entry in entries)
    return [states for _, states in sorted(entries, key=lambda entry: tuple(entry[0]))]
