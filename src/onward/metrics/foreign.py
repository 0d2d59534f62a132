"""Feeding a metric so that several ranks compute what one process would, torchmetrics' too."""

import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from onward.distributed import World, invariance
from onward.distributed.mesh import data_world
from onward.metrics.aside import set_states_aside
from onward.torchutil import rng
from onward.torchutil.tree import to_device

_ORDERLESS = ("dim_zero_sum", "dim_zero_min", "dim_zero_max")


def torchmetrics_in(metric: Any) -> list[Any]:
    """The torchmetrics metrics that `metric` is, wraps or collects."""
    package = sys.modules.get("torchmetrics")
    if package is None or not isinstance(metric, torch.nn.Module):
        return []
    return [part for part in metric.modules() if isinstance(part, package.Metric)]


def sync_over_data_ranks(metric: Any) -> None:
    """By itself, torchmetrics also adds up the ranks that share a model, and so its examples."""
    for member in torchmetrics_in(metric):
        if member.dist_sync_fn is None:
            vars(member)["dist_sync_fn"] = _gather_state


@contextmanager
def replaced(member: Any, **attributes: Any) -> Iterator[None]:
    # Through vars(), because some wrappers pass what is set on to the metric inside.
    before = {name: vars(member)[name] for name in attributes}
    vars(member).update(attributes)
    try:
        yield
    finally:
        vars(member).update(before)


class Feeder:
    """Hands outputs straight to a metric. That serves one process, and a metric that combines its
    ranks itself, as Onward's do."""

    def __init__(self, metric: Any) -> None:
        self._metric = metric

    def update(self, outputs: Any) -> None:
        if isinstance(outputs, Mapping):
            self._metric.update(**outputs)
        else:
            self._metric.update(*(outputs if isinstance(outputs, tuple | list) else (outputs,)))

    def complete(self) -> AbstractContextManager[object]:
        """In this block, the metric's `compute` covers all ranks."""
        return nullcontext()


class _OverRanks(Feeder):
    def __init__(self, metric: Any, world: World, device: torch.device) -> None:
        super().__init__(metric)
        self._world, self._device = world, device
        self._kept: list[bytes] = []
        sync_over_data_ranks(metric)

    def _keep(self, outputs: Any) -> None:
        """As bytes, so that later batches can't change them. They only go to this job's ranks."""
        on_host = to_device(outputs, torch.device("cpu"))
        self._kept.append(pickle.dumps((on_host, torch.get_rng_state())))

    def _update_from(self, kept: bytes) -> None:
        outputs, generator = pickle.loads(kept)
        with rng.preserved(self._device):
            torch.set_rng_state(generator)  # A BootStrapper draws in its update.
            Feeder.update(self, to_device(outputs, self._device))

    @contextmanager
    def _members_with(self, **attributes: Any) -> Iterator[None]:
        with ExitStack() as stack:
            for member in torchmetrics_in(self._metric):
                stack.enter_context(replaced(member, **attributes))
            yield


class _ByStates(_OverRanks):
    """Each rank updates with its own batches, and torchmetrics adds the states up."""

    def update(self, outputs: Any) -> None:
        if not self._kept:
            self._keep(outputs)
        super().update(outputs)

    def complete(self) -> AbstractContextManager[object]:
        if not all(self._world.gather(bool(self._kept))):
            # Many metrics learn their states' shapes from a first batch. So a rank that had none
            # borrows one, and then leaves its states out.
            firsts = [kept for each in self._world.gather(self._kept) for kept in each]
            if firsts and not self._kept:
                self._update_from(firsts[0])
            if firsts:
                gather = partial(_gather_state, counts=bool(self._kept))
                return self._members_with(dist_sync_fn=gather)
        return nullcontext()


def _gather_state(state: torch.Tensor, group: Any = None, *, counts: bool = True) -> list[Any]:
    """torchmetrics' own gather fails when a rank had no batch, and so can't know the dtype."""
    world = data_world() if group is None else World(group)
    parts = world.gather(state.cpu() if counts and state.numel() else None)
    return [part.to(state.device) for part in parts if part is not None] or [state]


class _ByOutputs(_OverRanks):
    """Every rank starts again with all batches, in the dataset's order, which suits any metric.

    That waits for the end, because the ranks' numbers of batches differ. Until then the metric
    holds this rank's batches, for any callback that reads it.
    """

    def __init__(self, metric: Any, world: World, device: torch.device) -> None:
        super().__init__(metric, world, device)
        self._start_again = set_states_aside(metric)  # reset() may keep some states on purpose.

    def update(self, outputs: Any) -> None:
        self._keep(outputs)
        super().update(outputs)

    def complete(self) -> AbstractContextManager[object]:
        mine, self._kept = self._kept, []
        if not (rounds := max(self._world.gather(len(mine)))):
            return nullcontext()  # A subclass of the callback has updated the metric itself.
        self._start_again()
        for turn in range(rounds):
            for kept in self._world.gather(mine[turn] if turn < len(mine) else None):
                if kept is not None:
                    self._update_from(kept)
        return self._members_with(distributed_available_fn=lambda: False)


def feeder_for(metric: Any, device: torch.device) -> Feeder:
    """For one validation."""
    world, members = data_world(), torchmetrics_in(metric)
    if World().size == 1 or not members:
        return Feeder(metric)
    # With a group of its own, a metric isn't meant to cover all ranks.
    grouped = any(_has_own_group(member, world) for member in members)
    adds_up = all(map(_adds_up, members)) and not invariance.is_required()  # Sums round.
    kind = _ByStates if grouped or adds_up else _ByOutputs
    return kind(metric, world, device)


def _has_own_group(member: Any, world: World) -> bool:
    return member.process_group is not None and World(member.process_group).size < world.size


def _adds_up(member: Any) -> bool:
    """Whether its states are tensors that combine to the same value in any order."""
    states, wraps = vars(member).get("_reductions"), len(torchmetrics_in(member)) > 1
    if states is None or not member.sync_on_compute:
        return False
    if wraps or not states:  # A wrapper's own states, such as Running's window, are never synced.
        return wraps and not states
    return all(
        getattr(reduce, "__name__", None) in _ORDERLESS and torch.is_tensor(getattr(member, name))
        for name, reduce in states.items()
    )
