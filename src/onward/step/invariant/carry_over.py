"""Finding what one batch's pass leaves behind for the next, beside the buffers.

That depends on which batches a rank has. Most attributes that a pass changes are harmless, such as
a cache, or an output that is kept for the loss. Those are the same after a batch has run once and
twice, where a counter, a generator or a running mean is not.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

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

_PARAMETER_SAMPLE = 2**16
_REMEDY = (
    "Keep such state in a buffer of the model or of a module among the extras, change it in a "
    "callback, and draw random numbers from torch's global generator."
)


class _Findings(NamedTuple):
    parameters: list[str]
    carried: list[str]
    changes_the_loss: bool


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
    def checking(self, try_again: Callable[[], list[float]]) -> Iterator[None]:
        """Around a step's passes, on every rank. `try_again` is called only if they change an
        attribute, and what it does is undone."""
        inventory = self._inventory()
        parameters, attributes = _parameters(inventory), _attributes(inventory)
        yield
        own = _Findings(_changed(parameters, _parameters(inventory)), [], False)
        if self._world.any(bool(_changed(attributes, _attributes(inventory)))):  # as FSDP2 needs
            own = _Findings(own.parameters, *self._run_twice(inventory, try_again))
        _report(self._world.gather(own))

    def _run_twice(
        self, inventory: Inventory, try_again: Callable[[], list[float]]
    ) -> tuple[list[str], bool]:
        figures, attributes, buffers = [], [], self._buffers.copies()
        with rng.preserved(self._device), undoing_changes(inventory.owners.values()):
            for _ in range(2):
                figures.append(repr(try_again()))  # As text, one NaN equals another.
                self._buffers.put_back(buffers)
                reshard(inventory.state.model)
                attributes.append(_attributes(inventory))
        carried = _changed(*attributes)
        return carried, bool(carried) and figures[0] != figures[1]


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
    if not (carried := sorted({name for found in everyone for name in found.carried})):
        return
    problem = f"Each forward pass changes {some(carried, 3)}, by the batches that its rank has."
    if any(found.changes_the_loss for found in everyone):
        raise InputError(
            f"{problem} The next batch's loss depends on that, which rank_invariant doesn't "
            f"cover. {_REMEDY}"
        )
    warn(f"{problem} If training or the log comes to use that, it isn't rank_invariant. {_REMEDY}")
