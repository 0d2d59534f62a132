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

PENDING = "_onward_pending"
"""The metric's attribute, and the key in its state dict: a list of places and their states."""


def call(method: Any, metric: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`method` is as its class holds it, and needn't be a plain function."""
    bound = method.__get__(metric, type(metric)) if hasattr(method, "__get__") else method
    return bound(*args, **kwargs)


def by_batch(update: Any) -> Callable[..., Any]:
    """Within a batch, `update` works on empty states, which are then set aside."""

    @functools.wraps(update)
    def wrapped(metric: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not invariance.is_required() or metric._onward_updating:  # by a subclass's update
            return call(update, metric, *args, **kwargs)
        if (place := invariance.current_batch()) is None:
            _warn_of_an_update_on_each_rank(metric)
            return call(update, metric, *args, **kwargs)
        own = {name: getattr(metric, name) for name in metric._reductions}
        for name, kind in metric._reductions.items():
            metric._set(name, _empty(metric._defaults[name](), kind))
        metric._onward_updating = True
        try:
            result = call(update, metric, *args, **kwargs)
            if place != invariance.TRIAL:
                _set_aside(metric, own, place)
            return result
        finally:
            vars(metric).update(own, _onward_updating=False)

    return wrapped


def _set_aside(metric: Any, own: dict[str, Any], place: invariance.Place) -> None:
    """Counts, such as a confusion matrix, are the same in any order, and go to `own` at once."""
    added = detach({name: getattr(metric, name) for name in own})
    for name, kind in metric._reductions.items():
        if kind == "sum" and _holds_counts(own[name]) and _holds_counts(added[name]):
            own[name] = own[name] + added.pop(name)
    if added:
        metric._onward_pending.append((place, added))


def _holds_counts(state: Any) -> bool:
    if isinstance(state, np.ndarray):
        return state.dtype.kind in "iu"
    return torch.is_tensor(state) and not (state.is_floating_point() or state.is_complex())


def dropping_pending(reset: Any) -> Callable[..., Any]:
    @functools.wraps(reset)
    def wrapped(metric: Any, /, *args: Any, **kwargs: Any) -> Any:
        metric._onward_pending = []
        return call(reset, metric, *args, **kwargs)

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
