"""Working out which parameter each position of a saved optimizer stands for.

torch saves an optimizer's state by position, and names the parameters only if it was given names.
What is left to go by is the shape of each state, the order of the saved module's parameters, and
the groups that the user's script has built.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from onward.errors import CheckpointError
from onward.torchutil.modules import bare_name
from onward.torchutil.optimizers import parameters_of
from onward.weights.files import without_wrappers
from onward.weights.libraries.hyperparameters import changed_settings
from onward.weights.libraries.names import Match, identity_of
from onward.weights.libraries.saved import USE_INIT_FROM, Foreign

_MAX_PARTIAL_READINGS = 2000
# transformers' Trainer puts these in its second group, with the parameters of nn.LayerNorm.
_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Slot:
    """One position of a saved optimizer."""

    optimizer: int
    group: Mapping[str, Any]
    state: Mapping[str, Any]
    shapes: frozenset[tuple[int, ...]]
    """Its parameter has one of these. There are none if it has no state, as when it is frozen."""

    def fits(self, owner: "Owner") -> bool:
        return not self.shapes or owner.shape in self.shapes


@dataclass(frozen=True, eq=False)
class Owner:
    """A tensor that an optimizer may have held."""

    name: str
    shape: tuple[int, ...]
    parameter: Tensor | None
    """None if it lies outside the model."""


Groups = Sequence[Sequence[Slot]]
Reading = dict[Slot, Owner]
"""The owner of each slot that has a state."""


def owners_of_slots(
    foreign: Foreign, match: Match, model: nn.Module, optimizers: Sequence[Any]
) -> Reading:
    groups = [*_saved_groups(foreign)]
    if not any(slot.state for group in groups for slot in group):
        return {}
    owners, aliases = _owners(foreign, match, model)
    held = {id(p) for optimizer in optimizers for p in parameters_of(optimizer)}
    inside = [owner for owner in owners if owner.parameter is not None]
    in_use = [owner for owner in inside if id(owner.parameter) in held]
    trained = [o for o in in_use if o.parameter is not None and o.parameter.requires_grad]

    readings = _by_saved_names(groups, aliases)
    if not readings and foreign.library == "transformers":
        readings = _by_decay(groups, trained, model)
    if not readings:
        count = sum(map(len, groups))
        pools = [pool for pool in (trained, in_use, inside) if len(pool) == count]
        in_order = next(filter(None, (_in_order(groups, pool) for pool in (*pools, owners))), [])
        as_built = _as_built(groups, inside, optimizers)
        if len(in_order) == 1:
            readings = in_order if as_built in ([], in_order) else [*in_order, *as_built]
        else:
            readings = as_built or in_order or _by_shape_alone(groups, owners)
    if len(readings) != 1:
        raise _refusal(foreign, readings)
    return readings[0]


def _refusal(foreign: Foreign, readings: list[Reading]) -> CheckpointError:
    problem = "their number, shapes and order fit no choice of the model's parameters"
    if readings:
        pairs = ((owner, readings[1].get(slot, owner)) for slot, owner in readings[0].items())
        examples = (f": one may be {a.name} or {b.name}" for a, b in pairs if a is not b)
        problem = f"which is which is ambiguous{next(examples, '')}"
    return CheckpointError(
        f"The optimizer in {foreign.path} doesn't name its parameters, and {problem}. Freeze, "
        "group and order the parameters as that run did, with the same settings for each group. "
        f"Or resume it in {foreign.library} with an optimizer that is built from "
        f"named_parameters(), and save again. {USE_INIT_FROM}"
    )


def _saved_groups(foreign: Foreign) -> Iterator[list[Slot]]:
    for number, saved in enumerate(foreign.optimizers):
        for group in saved["param_groups"]:
            states = [saved["state"].get(position, {}) for position in group["params"]]
            yield [Slot(number, group, state, _shapes_in(state)) for state in states]


def _shapes_in(state: Mapping[str, Any]) -> frozenset[tuple[int, ...]]:
    shapes = {k: tuple(v.shape) for k, v in state.items() if isinstance(v, Tensor) and k != "step"}
    # Adafactor keeps a row and a column for a matrix, in torch's form or in that of transformers.
    for row, column in (("row_var", "col_var"), ("exp_avg_sq_row", "exp_avg_sq_col")):
        if row in shapes and column in shapes:
            rows = shapes[row][:-1] if row == "row_var" else shapes[row]
            return frozenset([(*rows, *shapes[column][-1:])])
    return frozenset(filter(None, shapes.values())) or frozenset(shapes.values())


def _owners(
    foreign: Foreign, match: Match, model: nn.Module
) -> tuple[list[Owner], dict[str, Owner]]:
    """Every tensor that may have been trained, once and in the saved module's order. And the same
    under each name that they have, in the checkpoint or in the model."""
    named = {bare_name(model, k): p for k, p in model.named_parameters(remove_duplicate=False)}
    by_parameter: dict[int, Owner] = {}
    for name, parameter in named.items():
        by_parameter.setdefault(id(parameter), Owner(name, tuple(parameter.shape), parameter))
    aliases = {name: by_parameter[id(parameter)] for name, parameter in named.items()}
    if foreign.library != "Lightning":  # Its files are sorted, so the model has to give the order.
        return [*by_parameter.values()], aliases
    taken = {saved: aliases[name] for saved, name in match.names.items() if name in named}
    by_identity = {identity_of(foreign.weights[saved]): owner for saved, owner in taken.items()}
    outside, as_saved = {*match.outside}, {}
    for saved, value in foreign.weights.items():
        if saved in taken:
            as_saved[saved] = taken[saved]
        elif saved in outside and _can_be_trained(value):
            stranger = Owner(saved, tuple(value.shape), None)
            as_saved[saved] = by_identity.setdefault(identity_of(value), stranger)
    return [*dict.fromkeys(as_saved.values())], aliases | as_saved


def _can_be_trained(value: Any) -> bool:
    return torch.is_tensor(value) and (value.is_floating_point() or value.is_complex())


def _paired(slots: Sequence[Slot], owners: Sequence[Owner | None]) -> Reading | None:
    """The slots with those owners, in that order, if they fit."""
    if len(slots) != len(owners):
        return None
    reading = {}
    for slot, owner in zip(slots, owners, strict=True):
        if slot.state:
            if owner is None or not slot.fits(owner):
                return None
            reading[slot] = owner
    return reading


def _by_saved_names(groups: Groups, aliases: Mapping[str, Owner]) -> list[Reading]:
    reading: Reading = {}
    for group in filter(None, groups):
        given = group[0].group.get("param_names")
        if not isinstance(given, list) or not given or not all(isinstance(n, str) for n in given):
            return []
        # They are relative to whichever module's named_parameters() was called.
        names = [without_wrappers(name) for name in given]
        first = f".{names[0]}"
        prefixes = [key.removesuffix(names[0]) for key in aliases if f".{key}".endswith(first)]
        found = [_paired(group, [aliases.get(prefix + n) for n in names]) for prefix in prefixes]
        fitting = [pairs for pairs in found if pairs is not None]
        if not fitting or any(pairs != fitting[0] for pairs in fitting):
            return []
        reading |= fitting[0]
    return [reading]


def _by_decay(groups: Groups, trained: Sequence[Owner], model: nn.Module) -> list[Reading]:
    """The two groups that transformers' Trainer builds."""
    norms = {id(p) for m in model.modules() if isinstance(m, nn.LayerNorm) for p in m.parameters()}
    spared = {o for o in trained if id(o.parameter) in norms or _NO_DECAY.search(o.name)}
    if len(groups) != 2 or any(slot.group.get("weight_decay") != 0 for slot in groups[1]):
        return []
    first = _paired(groups[0], [owner for owner in trained if owner not in spared])
    second = _paired(groups[1], [owner for owner in trained if owner in spared])
    return [] if first is None or second is None else [first | second]


def _in_order(groups: Groups, pool: Sequence[Owner]) -> list[Reading]:
    """Up to two ways to deal `pool` out to the groups, so that each keeps the module's order.

    This goes through the pool once. For each way in which the groups can be partly filled by then,
    it keeps two histories. A history is a number that stands for (earlier history, slot, owner).
    """
    numbers: dict[tuple[int, Slot, Owner], int] = {}
    sizes = tuple(map(len, groups))
    partial: dict[tuple[int, ...], set[int]] = {(0,) * len(groups): {0}}
    for index, owner in enumerate(pool):
        following: dict[tuple[int, ...], set[int]] = {}
        for filled, histories in partial.items():
            moves = [(filled, histories)] if sum(sizes) - sum(filled) < len(pool) - index else []
            for at, (group, count) in enumerate(zip(groups, filled, strict=True)):
                if count < len(group) and (slot := group[count]).fits(owner):
                    longer = histories
                    if slot.state:
                        longer = {
                            numbers.setdefault((old, slot, owner), len(numbers) + 1)
                            for old in histories
                        }
                    moves.append(((*filled[:at], count + 1, *filled[at + 1 :]), longer))
            for after, found in moves:
                following[after] = {*sorted(following.get(after, set()) | found)[:2]}
            if len(following) > _MAX_PARTIAL_READINGS:
                return [{}, {}]  # Too many to tell apart.
        partial = following
    steps, readings = [*numbers], []
    for history in partial.get(sizes, ()):
        reading = {}
        while history:
            history, slot, owner = steps[history - 1]
            reading[slot] = owner
        readings.append(reading)
    return readings


def _as_built(groups: Groups, inside: Sequence[Owner], optimizers: Sequence[Any]) -> list[Reading]:
    """Each saved group as one of the script's. Their settings tell apart those of equal shapes."""
    by_parameter = {id(owner.parameter): owner for owner in inside}
    built = [group for optimizer in optimizers for group in optimizer.param_groups]
    members = [[by_parameter.get(id(p)) for p in group["params"]] for group in built]
    reading: Reading = {}
    used: set[int] = set()
    for group in groups:
        if not any(slot.state for slot in group):
            continue
        found = {at: it for at, owners in enumerate(members) if (it := _paired(group, owners))}
        if len(found) > 1:
            same = (at for at in found if not changed_settings(group[0].group, built[at]))
            found = {at: found[at] for at in same}
        if len(found) != 1 or used & found.keys():
            return []
        used |= found.keys()
        reading |= next(iter(found.values()))
    return [reading]


def _by_shape_alone(groups: Groups, owners: Sequence[Owner]) -> list[Reading]:
    """In whatever order, where no two tensors have the same shape."""
    slots = [slot for group in groups for slot in group if slot.state]
    options = {slot: [owner for owner in owners if slot.fits(owner)] for slot in slots}
    if not all(options.values()):
        return []
    first, last = ({slot: them[at] for slot, them in options.items()} for at in (0, -1))
    if first != last:
        return [first, last]
    distinct = len({(slot.optimizer, owner) for slot, owner in first.items()}) == len(slots)
    return [first] if distinct else []
