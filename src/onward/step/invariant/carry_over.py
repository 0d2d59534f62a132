"""Finding what one batch's pass leaves behind for the next, beside the buffers.

That depends on which batches a rank has. Most attributes that a pass changes are harmless, such as
a cache, or an output that is kept for the loss. So every rank runs one and the same batch twice.
The harmless ones are alike after both passes, and leave all those losses equal.
"""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch

from onward.data.batching import Microbatch, Microbatches
from onward.distributed import World
from onward.distributed.shards import local
from onward.errors import InputError, some, warn
from onward.metrics import Metric
from onward.state.attributes import fingerprint
from onward.state.census import Census
from onward.state.inventory import Inventory, joined
from onward.state.undo import undoing_changes
from onward.torchutil import rng
from onward.torchutil.modules import Buffers, reshard
from onward.torchutil.tree import copied_to_host, leaves, to_device

_PARAMETER_SAMPLE = 2**16
_REMEDY = (
    "Keep such state in a buffer of the model or of a module among the extras, change it in a "
    "callback, and draw random numbers from torch's global generator."
)


Trial = Callable[[Microbatch], list[float]]


class _Findings(NamedTuple):
    parameters: list[str]
    changed: list[str]
    """The attributes that the step's passes have changed."""
    carried: list[str]
    """Those that are not the same after a batch has run once and twice."""
    losses: set[str]
    """The figures of those two passes. As text, one NaN equals another."""


class CarryOver:
    def __init__(
        self,
        inventory: Callable[[], Inventory],
        buffers: Buffers,
        world: World,
        device: torch.device,
    ) -> None:
        self._inventory, self._buffers, self._world = inventory, buffers, world
        self._device = device

    @contextmanager
    def checking(self, microbatches: Microbatches, trial: Trial) -> Iterator[None]:
        """Around a step's passes, on every rank. `trial` is called only if they change an
        attribute, and what it does is undone."""
        inventory, world = self._inventory(), self._world
        parameters, attributes = _parameters(inventory), _attributes(inventory)
        # Beforehand, since a loss may take its batch apart.
        first = _pickled(next(iter(microbatches))) if world.rank == 0 else None
        yield
        changed = _changed(attributes, _attributes(inventory))
        own = _Findings(_changed(parameters, _parameters(inventory)), changed, changed, set())
        if world.any(bool(changed)) and (first := world.on_first(lambda: first)):
            own = _Findings(own.parameters, changed, *self._run_twice(inventory, first, trial))
        _report(world.gather(own))

    def _run_twice(
        self, inventory: Inventory, pickled: bytes, trial: Trial
    ) -> tuple[list[str], set[str]]:
        losses, attributes, buffers = set(), [], self._buffers.copies()
        with rng.preserved(self._device), undoing_changes(inventory.owners.values()):
            for _ in range(2):
                microbatch = pickle.loads(pickled)  # It comes from this job's rank 0.
                microbatch.batch = to_device(microbatch.batch, self._device)
                losses.add(repr(trial(microbatch)))
                self._buffers.put_back(buffers)
                reshard(inventory.state.model)
                attributes.append(_attributes(inventory))
        return _changed(*attributes), losses


def _pickled(microbatch: Microbatch) -> bytes | None:
    try:
        batch = copied_to_host(microbatch.batch)  # Of a view, pickle would take the whole dataset.
        for (_, given), (_, copied) in zip(leaves(microbatch.batch), leaves(batch), strict=True):
            if torch.is_tensor(given):
                copied.requires_grad_(given.requires_grad)
        return pickle.dumps(replace(microbatch, batch=batch))
    except (pickle.PicklingError, AttributeError, TypeError):
        return None  # Without a trial, whatever has changed is warned of.


def _parameters(inventory: Inventory) -> dict[str, str]:
    named = inventory.parameters.items()
    return {name: fingerprint(local(p), _PARAMETER_SAMPLE)[0] for name, p in named}


def _attributes(inventory: Inventory) -> dict[str, str]:
    """A Metric puts its updates in order by itself. Objects are told apart only by their identity,
    and each pass may well make a new one."""
    return {
        joined(*key): look.fingerprint
        for key, look in Census(inventory).looks.items()
        if not (look.objects or isinstance(inventory.owners.get(key[0]), Metric))
    }


def _changed(before: dict[str, str], after: dict[str, str]) -> list[str]:
    return [name for name, value in after.items() if before.get(name) != value]


def _report(everyone: list[_Findings]) -> None:
    if parameters := sorted({name for found in everyone for name in found.parameters}):
        raise InputError(
            f"The forward pass changes the parameter {some(parameters, 3)}, which rank_invariant "
            f"doesn't cover: each rank would change it by its own batches. {_REMEDY}"
        )
    carried = sorted({name for found in everyone for name in found.carried})
    if len({loss for found in everyone for loss in found.losses}) > 1:
        names = carried or sorted({name for found in everyone for name in found.changed})
        raise InputError(
            f"The forward pass changes {some(names, 3)}, by the batches that its rank has. The "
            f"next batch's loss depends on that, which rank_invariant doesn't cover. {_REMEDY}"
        )
    if carried:
        warn(
            f"Each forward pass changes {some(carried, 3)}, by the batches that its rank has. If "
            f"training or the log comes to use that, it isn't rank_invariant. {_REMEDY}"
        )
