"""Finding what one batch's pass leaves behind for the next, beside the buffers.

That depends on which batches a rank has. Most attributes that a pass changes are harmless, such as
a cache, or an output that is kept for the loss. So every rank runs the first batch twice more. The
harmless ones are alike after both passes, and leave the loss as it was the first time.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from onward.data.batching import Microbatch
from onward.distributed import World
from onward.distributed.shards import local
from onward.errors import InputError, some, warn
from onward.metrics import Metric
from onward.state.attributes import fingerprint, layout_of
from onward.state.census import Census
from onward.state.inventory import Inventory, joined
from onward.state.undo import undoing_changes
from onward.step.loss import Measured
from onward.torchutil import rng
from onward.torchutil.modules import Buffers, reshard
from onward.torchutil.tree import copied_to_host, leaves, to_device

_PARAMETER_SAMPLE = 2**16
_LONGEST_GAP = 1024
_REMEDY = (
    "Keep such state in a persistent buffer of the model or of a module among the extras, with a "
    "value from the start. Or change it in a callback's hook. Draw random numbers from torch's "
    "global generator."
)

Trial = Callable[[Microbatch], Sequence[Measured]]


def is_checked(count: int) -> bool:
    """Whether to check the step or validation with this number, counted since the start. A pass may
    begin to leave state behind at any time, so the checks grow rare but never end."""
    return count.bit_count() == 1 or count % _LONGEST_GAP == 0


class FirstBatch:
    """Keeps the first microbatch that it is shown, and its losses, if that is `wanted`."""

    def __init__(self, *, wanted: bool) -> None:
        self._wanted = wanted
        self.pickled: bytes | None = None
        self.losses: set[str] = set()

    def note(self, microbatch: Microbatch | None) -> None:
        """Before its pass, since a loss may take a batch apart."""
        if self._wanted and microbatch is not None:
            self.pickled = _pickled(microbatch)

    def note_result(self, measured: Sequence[Measured]) -> None:
        if self._wanted and self.pickled:
            self.losses = {_as_text(measured)}
        self._wanted = False


class _Look(NamedTuple):
    fingerprint: str
    buffer_layout: str | None = None
    """For a buffer that isn't persistent."""


class _Findings(NamedTuple):
    parameters: list[str]
    changed: list[str]
    """The attributes that the passes have changed."""
    carried: list[str]
    """Those that are not the same after a batch has run once and twice."""
    losses: set[str]


class CarryOver:
    def __init__(
        self,
        inventory: Callable[[], Inventory],
        others: Mapping[str, Any],
        buffers: Buffers,
        world: World,
        device: torch.device,
    ) -> None:
        """`others` are further objects to watch, by name."""
        self._inventory, self._others, self._buffers = inventory, others, buffers
        self._world, self._device = world, device
        self._warned_of: set[str] = set()

    @contextmanager
    def checking(self, trial: Trial) -> Iterator[FirstBatch]:
        """Around some passes, on every rank. `trial` is called only if they change an attribute,
        and what it does is undone."""
        inventory, world = self._inventory(), self._world
        parameters, attributes = _parameters(inventory), self._attributes(inventory)
        buffers = self._buffers.copies()
        yield (first := FirstBatch(wanted=world.rank == 0))
        now = self._attributes(inventory)
        changed = _changed(attributes, now)
        news = [name for name in changed if name not in self._warned_of]
        own = _Findings(_changed(parameters, _parameters(inventory)), changed, news, set())
        if world.any(bool(news)) and (pickled := world.on_first(lambda: first.pickled)):
            carried, losses = self._run_twice(inventory, buffers, pickled, trial)
            carried += [name for name in news if _is_rewritten(attributes.get(name), now[name])]
            own = _Findings(own.parameters, changed, carried, losses | first.losses)
        self._warned_of |= _refuse_or_warn(world.gather(own))

    def warn_of_loose_gradients(self) -> None:
        inventory = self._inventory()
        untrained = (
            (name, p) for name, p in inventory.parameters.items() if not inventory.is_trained(p)
        )
        if loose := [name for name, p in untrained if p.requires_grad and p.grad is not None]:
            warn(
                f"No optimizer has {some(loose, 3)}, so its gradient is only that of this rank's "
                "batches, and isn't rank_invariant. If nothing reads it, freeze it."
            )

    def _run_twice(
        self, inventory: Inventory, buffers: list[Any], pickled: bytes, trial: Trial
    ) -> tuple[list[str], set[str]]:
        losses, attributes, parameters = set(), [], inventory.parameters.values()
        holders = [*inventory.owners.values(), *parameters, *self._others.values()]
        reshard(inventory.state.model)  # FSDP2 frees whole weights, so none can be put back.
        with rng.preserved(self._device), undoing_changes(holders):
            for _ in range(2):
                for parameter in parameters:
                    parameter.grad = None
                self._buffers.put_back(buffers)
                microbatch = pickle.loads(pickled)  # It comes from this job's rank 0.
                microbatch.batch = to_device(microbatch.batch, self._device)
                losses.add(_as_text(trial(microbatch)))
                reshard(inventory.state.model)
                attributes.append(self._attributes(inventory))
        return _changed(*attributes), losses

    def _attributes(self, inventory: Inventory) -> dict[str, _Look]:
        """A Metric puts its updates in order by itself. Objects are told apart only by their
        identity, and each pass may well make a new one."""
        census = Census(inventory)
        found = {
            joined(*key): _Look(
                look.fingerprint,
                layout_of(census.values[key]) if look.persistent is False else None,
            )
            for key, look in census.looks.items()
            if not (look.objects or isinstance(inventory.owners.get(key[0]), Metric))
        }
        for name, other in self._others.items():
            for key, value in getattr(other, "__dict__", {}).items():
                text, objects = fingerprint(value)
                found |= {} if objects else {joined(name, key): _Look(text)}
        return found


def _is_rewritten(before: _Look | None, after: _Look) -> bool:
    """A cache appears or grows. A buffer that has other values in the same shape is state, even if
    the first batch doesn't show that, as with the frequencies of dynamic RoPE."""
    return bool(before and before.buffer_layout and before.buffer_layout == after.buffer_layout)


def _as_text(batches: Iterable[Measured]) -> str:
    """As text, one NaN equals another."""
    return repr([[float(it.weight), *map(float, it.figures.values())] for it in batches])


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


def _changed(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    return [name for name, value in after.items() if before.get(name) != value]


def _refuse_or_warn(everyone: list[_Findings]) -> set[str]:
    """Returns the attributes that it has warned of."""
    if parameters := sorted({name for found in everyone for name in found.parameters}):
        raise InputError(
            f"The forward pass changes the parameter {some(parameters, 3)}, which rank_invariant "
            f"doesn't cover: each rank would change it by its own batches. {_REMEDY}"
        )
    carried = sorted({name for found in everyone for name in found.carried})
    if len({loss for found in everyone for loss in found.losses}) > 1:
        names = carried or sorted({name for found in everyone for name in found.changed})
        raise InputError(
            f"A batch's pass changes {some(names, 3)}, by the batches that its rank has. The "
            f"next batch's loss depends on that, which rank_invariant doesn't cover. {_REMEDY}"
        )
    if carried:
        warn(
            f"The passes change {some(carried, 3)}, by the batches that each rank has. If "
            f"training or the log comes to use that, it isn't rank_invariant. {_REMEDY}"
        )
    return {*carried}
