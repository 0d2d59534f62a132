"""The base class: named states, reduced over the ranks for the length of `compute`."""

import copy
import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from onward.distributed import World, invariance
from onward.distributed.mesh import data_world
from onward.errors import InputError
from onward.metrics.pending import PENDING, by_batch, call, dropping_pending, in_order
from onward.torchutil.tree import detach, digest, is_opaque, to_device

_HOST = torch.device("cpu")


def _extreme(on_tensors: Any, on_arrays: Any, on_others: Any) -> Callable[[Any, Any], Any]:
    def combine(a: Any, b: Any) -> Any:
        if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor):
            return on_tensors(torch.as_tensor(a), torch.as_tensor(b))
        return on_arrays(a, b) if isinstance(a, np.ndarray) else on_others(a, b)

    return combine


def _join(a: Any, b: Any) -> Any:
    if isinstance(a, torch.Tensor):
        # A rank that saw nothing still has the default, whose shape and dtype may be anything.
        parts = [torch.atleast_1d(part) for part in (a, b) if part.numel()]
        return torch.cat(parts) if parts else a
    return np.concatenate([a, b]) if isinstance(a, np.ndarray) else a + b


_REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "min": _extreme(torch.minimum, np.minimum, min),
    "max": _extreme(torch.maximum, np.maximum, max),
    "cat": _join,
}


class Metric(ABC):
    """The base class of metrics that are exact on any number of ranks.

    Declare states with `add_state`, change them in `update`, and read them in `compute`. Inside
    `compute`, each state is its reduction over the ranks. Afterwards it is this rank's own again,
    so `compute` changes nothing. Call it on every rank.

    Args:
        device: where to keep the states that are tensors. By default they aren't moved.
        group: the process group to reduce over. By default, the ranks that divide the data.
    """

    def __init__(self, device: torch.device | str | None = None, group: Any = None) -> None:
        self.device = None if device is None else torch.device(device)
        self.group = group
        self._defaults: dict[str, Callable[[], Any]] = {}
        self._reductions: dict[str, str] = {}
        self._reduced = self._onward_updating = False
        self._onward_pending: list[Any] = []

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        wrappers = {"compute": _over_ranks, "update": by_batch, "reset": dropping_pending}
        for name, wrap in wrappers.items():
            owner = next(kind for kind in cls.__mro__ if name in vars(kind))
            if owner is cls or not issubclass(owner, Metric):  # Nobody has wrapped a mixin's yet.
                setattr(cls, name, wrap(vars(owner)[name]))

    def add_state(
        self,
        name: str,
        default: Any = None,
        default_factory: Callable[[], Any] | None = None,
        reduce: str | None = None,
    ) -> None:
        """Declare a state.

        Args:
            name: the attribute that holds it.
            default: its value at first and after each `reset`, of which it gets a copy.
            default_factory: a function that makes that value, in place of `default`.
            reduce: how the ranks' states combine: "sum", "min", "max" or "cat". With None, the
                state stays with its rank.
        """
        if default is not None and default_factory is not None:
            raise InputError(f"Give the state {name!r} a default or a default_factory, not both.")
        if reduce is not None and reduce not in _REDUCTIONS:
            raise InputError(f'reduce must be "sum", "min", "max", "cat" or None, not {reduce!r}.')
        self._defaults[name] = default_factory or functools.partial(
            copy.deepcopy, copy.deepcopy(default)
        )
        if reduce is not None:
            self._reductions[name] = reduce
        self._set(name, self._defaults[name]())

    def _set(self, name: str, value: Any) -> None:
        setattr(self, name, value if self.device is None else to_device(value, self.device))

    @dropping_pending
    def reset(self) -> None:
        """Give each state its default again."""
        for name, make in self._defaults.items():
            self._set(name, make())

    @abstractmethod
    def update(self, *args: Any, **kwargs: Any) -> None:
        """Add a batch to this rank's states. Calling the metric does the same."""

    @abstractmethod
    def compute(self) -> dict[str, Any]:
        """Return the figures so far, by name. A lone figure has the name "value"."""

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.update(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        """This rank's states, so that a metric can be among a TrainState's extras."""
        states = {name: getattr(self, name) for name in self._defaults}
        return states | {PENDING: self._onward_pending} if self._onward_pending else states

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` returned."""
        for name in self._defaults:
            self._set(name, state[name])
        self._onward_pending = [*state.get(PENDING, ())]

    def _states_over_ranks(self) -> dict[str, Any]:
        world = data_world() if self.group is None else World(self.group)
        mine: dict[str, Any] = detach({name: getattr(self, name) for name in self._reductions})
        if not mine or (world.size == 1 and not self._onward_pending):
            return mine
        # With rank_invariant, a default counts once, and not once for each rank.
        keeps_defaults = world.rank == 0 or not invariance.is_required()
        counted = {k: v for k, v in mine.items() if keeps_defaults or not self._is_default(k, v)}
        message = counted, self._onward_pending
        (first, *others), pending = zip(*world.gather(to_device(message, _HOST)), strict=True)
        if batches := in_order(pending):
            # Rank 0 takes them all, so that the reduction over ranks has nothing left to round.
            first, self._onward_pending = self._combined([first, *batches]), []
            if world.rank == 0:
                vars(self).update(self._beside(mine, first))
        return self._beside(mine, self._combined([first, *others]))

    def _combined(self, parts: list[dict[str, Any]]) -> dict[str, Any]:
        combined = {}
        for name, kind in self._reductions.items():
            values = [states[name] for states in parts if states.get(name) is not None]
            combined[name] = functools.reduce(_REDUCTIONS[kind], values) if values else None
        return combined

    def _beside(self, own: Mapping[str, Any], states: Mapping[str, Any]) -> dict[str, Any]:
        """Each of `states` on the device of this rank's `own`."""
        homes = {
            k: v.device if isinstance(v, torch.Tensor) else self.device for k, v in own.items()
        }
        return {name: to_device(value, homes[name] or _HOST) for name, value in states.items()}

    def _is_default(self, name: str, state: Any) -> bool:
        return not is_opaque(state) and digest(state) == digest(self._defaults[name]())


def _over_ranks(compute: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compute)
    def wrapped(self: Metric, /, *args: Any, **kwargs: Any) -> Any:
        if self._reduced:  # A subclass is calling its parent's compute.
            return call(compute, self, *args, **kwargs)
        reduced = copy.deepcopy(self._states_over_ranks())
        own = self.state_dict()
        vars(self).update(reduced, _reduced=True)
        try:
            return call(compute, self, *args, **kwargs)
        finally:
            vars(self).update(own, _reduced=False)

    return wrapped


def merge_states(metric: Metric, other: Mapping[str, Any]) -> None:
    """Add to `metric` another rank's states, as `compute` would."""
    metric._onward_pending = [*metric._onward_pending, *other.get(PENDING, ())]
    for name, kind in metric._reductions.items():
        if other.get(name) is not None and not metric._is_default(name, other[name]):
            mine = getattr(metric, name)
            metric._set(name, other[name] if mine is None else _REDUCTIONS[kind](mine, other[name]))
