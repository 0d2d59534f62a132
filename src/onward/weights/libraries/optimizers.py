"""Turning another library's saved optimizers into state dicts for those of the script."""

import copy
import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import LBFGS

from onward.distributed import is_sharded
from onward.errors import CheckpointError, some
from onward.state.schedule import needs_metric, required_by_step
from onward.state.train_state import TrainState
from onward.torchutil.modules import bare_name
from onward.torchutil.optimizers import by_name, parameters_of
from onward.weights.fitting import fit_tensor
from onward.weights.libraries import hyperparameters
from onward.weights.libraries.hyperparameters import Group
from onward.weights.libraries.names import Match
from onward.weights.libraries.positions import Owner, Reading, Slot, owners_of_slots
from onward.weights.libraries.saved import USE_INIT_FROM, Foreign
from onward.weights.pickles import has_unread


@dataclass
class Converted:
    state_dicts: dict[str, Any] = field(default_factory=dict)
    """By the optimizer's name."""
    changes: list[str] = field(default_factory=list)
    left_behind: list[str] = field(default_factory=list)


def convert_optimizers(foreign: Foreign, match: Match, state: TrainState) -> Converted:
    """Nothing in `state` is changed."""
    optimizers, result = by_name(state.optimizer), Converted()
    for optimizer in optimizers.values():  # First, as another kind's state may fit no parameter.
        _origins(foreign, optimizer)
        if isinstance(optimizer, LBFGS):
            raise CheckpointError(
                f"L-BFGS keeps one history for all its parameters, so that in {foreign.path} can't "
                f"be matched to them. {USE_INIT_FROM}"
            )
    reading = owners_of_slots(foreign, match, state.model, [*optimizers.values()])
    used: set[Slot] = set()
    for name, optimizer in optimizers.items():
        slots = _slots_for(optimizer, reading, foreign)
        used |= {*slots.values()}
        pairs = _paired_groups(foreign, optimizer, slots, reading, [*optimizers].index(name))
        result.state_dicts[name] = _state_dict(foreign, match, optimizer, slots, reading, pairs)
        of = f" of the optimizer {name!r}" if name else ""
        result.changes += _changed_settings(optimizer, pairs, of)
        if (slots or not pairs) and (fresh := _untrained(state, optimizer, slots)):
            result.changes.append(f"the state{of or ' of the optimizer'} is new for {some(fresh)}")
        if schedule := _other_schedule(foreign, state, name, pairs):
            result.left_behind.append(f"the schedule{of} ({schedule})")
    if unused := [owner.name for slot, owner in reading.items() if slot not in used]:
        result.left_behind.append(f"the optimizer's state for {some(sorted({*unused}))}")
    return result


Pairs = list[tuple[Group, int]]
"""Saved groups, each with the number of a present group that has some of its parameters."""


def _origins(foreign: Foreign, optimizer: Any) -> list[int]:
    """The numbers of the saved optimizers that are of this one's kind."""
    reasons = {
        number: [
            hyperparameters.other_kind(saved, now, optimizer)
            for saved in state_dict["param_groups"]
            for now in optimizer.param_groups[:1]  # The others are checked once they are paired.
        ]
        for number, state_dict in enumerate(foreign.optimizers)
    }
    if alike := [number for number, found in reasons.items() if None in found]:
        return alike
    raise _other_kind(foreign, optimizer, next(iter(reasons[0]), None) or "it has no groups")


def _other_kind(foreign: Foreign, optimizer: Any, reason: str) -> CheckpointError:
    return CheckpointError(
        f"The optimizer in {foreign.path} is of another kind than this job's "
        f"{type(optimizer).__name__}: {reason}. Build the one that it used. {USE_INIT_FROM}"
    )


def _slots_for(optimizer: Any, reading: Reading, foreign: Foreign) -> dict[int, Slot]:
    """By the id of each of the optimizer's parameters that has a saved state."""
    held = {*map(id, parameters_of(optimizer))}
    by_origin: dict[int, dict[int, Slot]] = defaultdict(dict)
    for slot, owner in reading.items():
        if id(owner.parameter) in held:
            by_origin[slot.optimizer][id(owner.parameter)] = slot
    merged = {key: slot for slots in by_origin.values() for key, slot in slots.items()}
    if len(merged) == sum(map(len, by_origin.values())):
        return merged
    # Saved optimizers shared a parameter, so this one has to be one of them as a whole.
    whole = [
        slots
        for number, slots in by_origin.items()
        if len(slots) == len(merged) == sum(slot.optimizer == number for slot in reading)
    ]
    if len(whole) != 1:
        raise CheckpointError(
            f"Several optimizers in {foreign.path} trained the same parameters, and it is "
            f"ambiguous which this job's {type(optimizer).__name__} continues. {USE_INIT_FROM}"
        )
    return whole[0]


def _paired_groups(
    foreign: Foreign, optimizer: Any, slots: Mapping[int, Slot], reading: Reading, place: int
) -> Pairs:
    groups = optimizer.param_groups
    shared = {
        (id(slot.group), at): (slot.group, at)
        for at, group in enumerate(groups)
        for parameter in group["params"]
        if (slot := slots.get(id(parameter)))
    }
    for saved, at in shared.values():
        if reason := hyperparameters.other_kind(saved, groups[at], optimizer):
            raise _other_kind(foreign, optimizer, reason)
    # Plain SGD has no state that would tell its parameters, so its groups are taken in order.
    stateless = {*_origins(foreign, optimizer)} - {slot.optimizer for slot in reading}
    if shared or not stateless:
        return [*shared.values()]
    before = foreign.optimizers[place if place in stateless else min(stateless)]["param_groups"]
    if len(before) == len(groups):
        return [(saved, at) for at, saved in enumerate(before)]
    return [(saved, at) for saved in before for at in range(len(groups))]


def _state_dict(
    foreign: Foreign,
    match: Match,
    optimizer: Any,
    slots: Mapping[int, Slot],
    reading: Reading,
    pairs: Pairs,
) -> dict[str, Any]:
    own = optimizer.state_dict()
    states, groups = dict(own["state"]), [dict(group) for group in own["param_groups"]]
    for index, parameter in enumerate(parameters_of(optimizer)):
        if slot := slots.get(id(parameter)):
            states[index] = _fitted_state(foreign, match, slot, reading[slot], parameter)
    for saved, at in pairs:
        groups[at] |= hyperparameters.running_values(saved, groups[at], optimizer)
    return {**own, "state": states, "param_groups": groups}


def _fitted_state(
    foreign: Foreign, match: Match, slot: Slot, owner: Owner, parameter: Tensor
) -> dict[str, Any]:
    if has_unread(slot.state):
        raise CheckpointError(
            f"The optimizer's state for {owner.name} in {foreign.path} holds objects that can't be "
            f"read with weights_only=True. {USE_INIT_FROM}"
        )
    state, saved_dtype = dict(slot.state), match.weights[owner.name].dtype
    for key, value in slot.state.items():
        if not isinstance(value, Tensor):
            continue
        if key == "step" or value.shape != parameter.shape:
            if value.dim() and is_sharded(parameter):
                raise CheckpointError(
                    f"The optimizer's {key} for {owner.name} in {foreign.path} hasn't the shape of "
                    f"its parameter, so it can't be sharded with it. {USE_INIT_FROM}"
                )
            state[key] = value.clone()  # The file is mapped, and training would write to the map.
        else:
            # A state in its weight's precision follows the weight. One in another keeps that.
            dtype = parameter.dtype if value.dtype == saved_dtype else value.dtype
            state[key] = fit_tensor(value, parameter).to(dtype, copy=True)
    return state


def _untrained(state: TrainState, optimizer: Any, slots: Mapping[int, Slot]) -> list[str]:
    names = {id(p): bare_name(state.model, name) for name, p in state.model.named_parameters()}
    return [
        names.get(id(p), f"a tensor of shape {[*p.shape]} outside the model")
        for p in parameters_of(optimizer)
        if p.requires_grad and id(p) not in slots
    ]


def _changed_settings(optimizer: Any, pairs: Pairs, of: str) -> list[str]:
    counts: Counter[str] = Counter()
    for saved, at in pairs:
        now = optimizer.param_groups[at]
        running = hyperparameters.running_values(saved, now, optimizer)
        for key, (before, after) in hyperparameters.changed_settings(saved, now).items():
            if key not in running:
                counts[f"{key}{of} from {_shown(before)} to {_shown(after)}"] += 1
    return [
        phrase if count == len(pairs) else f"{phrase} for some parameters"
        for phrase, count in counts.items()
    ]


def _shown(value: Any) -> str:
    return f"{value:.8g}" if type(value) in (int, float) else str(value)


def _other_schedule(foreign: Foreign, state: TrainState, name: str, pairs: Pairs) -> str | None:
    """How the script's schedule differs from the saved one, as far as the saved rate shows."""
    optimizer, scheduler = by_name(state.optimizer)[name], by_name(state.scheduler).get(name)
    rates = [(hyperparameters.plain(saved.get("lr")), saved, at) for saved, at in pairs]
    rates = [entry for entry in rates if isinstance(entry[0], int | float)]
    if not rates or (scheduler is None and not foreign.has_scheduler):
        return None
    if scheduler is None:
        return f"the rate was at {rates[0][0]:.3g}, and this job's TrainState has no scheduler"
    if needs_metric(scheduler) or required_by_step(scheduler):
        return f"the rate was at {rates[0][0]:.3g}, and this job's scheduler starts afresh"
    try:
        groups = _groups_at(foreign.step, optimizer, scheduler, state)
    except Exception as error:  # The scheduler is anyone's code, and this is only a comparison.
        return f"a copy of this job's scheduler failed before step {foreign.step}: {error}"
    for before, saved, at in rates:
        now = float(groups[at]["lr"])
        old_base, new_base = hyperparameters.changed_settings(saved, groups[at]).get("lr", (1, 1))
        # Another base rate is a change of its own, so it is the two factors that are compared.
        if not math.isclose(before * new_base, now * old_base, rel_tol=1e-6, abs_tol=1e-15):
            return f"the rate was at {before:.3g}, where this job's scheduler has {now:.3g}"
    return None


def _groups_at(step: int, optimizer: Any, scheduler: Any, state: TrainState) -> Any:
    """The optimizer's groups as a copy of the scheduler leaves them after `step` steps."""
    kept = (*parameters_of(optimizer), *state.model.modules())
    optimizer, scheduler = copy.deepcopy((optimizer, scheduler), {id(it): it for it in kept})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # No update comes between these steps.
        for _ in range(step):
            scheduler.step()
    return optimizer.param_groups
