"""Saving and restoring an optimizer by its parameters' names, and exactly."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from onward.checkpoint.reader import Checkpoint
from onward.errors import CheckpointError, some
from onward.state.inventory import Inventory, is_optimizer, section
from onward.state.portable import Portable, Unknown
from onward.torchutil.optimizers import by_name, parameters_of
from onward.torchutil.tree import leaves

Descriptions = Mapping[str, Mapping[str, Any]]
"""By optimizer: its "kind", "group_sizes" and "names". Format 1 has None for the names."""


def describe(inventory: Inventory) -> Descriptions:
    return {
        name: {
            "kind": type(optimizer).__name__,
            "group_sizes": [len(group["params"]) for group in optimizer.param_groups],
            "names": [
                [inventory.names[id(p)] for p in g["params"]] for g in optimizer.param_groups
            ],
        }
        for name, optimizer in by_name(inventory.state.optimizer).items()
    }


def renames(inventory: Inventory, saved: Mapping[str, Any]) -> dict[str, str]:
    """The saved name of each tensor that is trained outside the state dicts. A variable's name is
    no part of the job, so those that don't match are paired by their shapes, in order."""
    now, spare = inventory.trained_elsewhere(), defaultdict(list)
    for name in saved:
        if name not in now or now[name].shape != saved[name].shape:
            spare[saved[name].shape].append(name)
    found = {}
    for name, parameter in now.items():
        if name in saved and saved[name].shape == parameter.shape:
            found[name] = name
        elif spare[parameter.shape]:
            found[name] = spare[parameter.shape].pop(0)
    return found


def put_in_saved_order(
    inventory: Inventory, saved: Descriptions, renamed: Mapping[str, str]
) -> None:
    """An optimizer that is built from a set has another order at each start. Its state goes by
    position, and so does the order in which gradients are added up."""
    state = inventory.state
    for name, optimizer in by_name(state.optimizer).items():
        groups, wanted = optimizer.param_groups, saved.get(name, {}).get("names") or []
        members = [
            {renamed.get(key := inventory.names[id(p)], key): p for p in group["params"]}
            for group in groups
        ]
        places = {frozenset(names): place for place, names in enumerate(members)}
        order = [places.get(frozenset(names)) for names in wanted[: len(groups)]]
        if {*order} != {*range(len(groups))}:
            order = [*range(len(groups))]
        for place, names in zip(order, wanted, strict=False):
            assert place is not None
            if members[place].keys() == {*names}:
                groups[place]["params"][:] = [members[place][key] for key in names]
        if order != [*range(len(groups))]:
            groups[:] = [groups[place] for place in order]
            _reorder_scheduler(by_name(state.scheduler).get(name), order)


def _reorder_scheduler(scheduler: Any, order: list[Any]) -> None:
    """A scheduler has lists with an entry for each group, such as `base_lrs` and `lr_lambdas`."""
    for key, value in getattr(scheduler, "__dict__", {}).items():
        if isinstance(value, list | tuple) and value and isinstance(value[0], LRScheduler):
            for part in value:
                _reorder_scheduler(part, order)
        elif isinstance(value, list) and len(value) == len(order) and re.search("lr|momentum", key):
            value[:] = [value[place] for place in order]


def differences(inventory: Inventory, saved: Descriptions, renamed: Mapping[str, str]) -> list[str]:
    now, problems = describe(inventory), []
    for name in {**saved, **now}:
        before, after = _in_words(saved.get(name)), _in_words(now.get(name))
        if before != after:
            problems.append(f"{section('optimizer', name)} was {before} but is now {after}")
            continue
        for was, names in zip(saved[name]["names"] or (), now[name]["names"], strict=False):
            if other := [a for a, b in zip(was, names, strict=True) if a != renamed.get(b, b)]:
                problems.append(
                    f"{section('optimizer', name)} no longer has {some(other, 3)} there"
                )
    return problems


def _in_words(optimizer: Mapping[str, Any] | None) -> str:
    if optimizer is None:
        return "absent"
    return f"{optimizer['kind']} with groups of {optimizer['group_sizes']} tensors"


def restore(inventory: Inventory, optimizer: Any, checkpoint: Checkpoint, name: str) -> None:
    saved = checkpoint.read(name, like={"state": dict(enumerate(parameters_of(optimizer)))})
    try:
        saved = Portable(inventory).unpack(saved)
    except Unknown as error:
        raise CheckpointError(
            f"The {name} in {checkpoint.path} refers to {error}, which this job doesn't have. "
            "Resume with the code and the version of the optimizer that saved it."
        ) from None
    load(inventory, optimizer, saved)


def load(inventory: Inventory, optimizer: Any, saved: Any) -> None:
    """`optimizer.load_state_dict(saved)`, with every value kept as it is."""
    with _still_sharing([*filter(is_optimizer, inventory.owners.values())]):
        _load(optimizer, saved)


@contextmanager
def _still_sharing(optimizers: list[Any]) -> Iterator[None]:
    """A wrapper often shares its groups or its state with the optimizer inside. Loading gives one
    of them new ones, and the other would go on with the old."""
    held = [
        (vars(optimizer), key, vars(optimizer)[key])
        for optimizer in optimizers
        for key in ("param_groups", "state")
        if key in vars(optimizer)
    ]
    yield
    loaded = {id(old): holder[key] for holder, key, old in held if holder[key] is not old}
    for holder, key, old in held:
        if holder[key] is old:
            holder[key] = loaded.get(id(old), old)


def _load(optimizer: Any, saved: Any) -> None:
    parameters = parameters_of(optimizer)
    states = saved.get("state") if isinstance(saved, Mapping) else None
    by_index = {
        index: entries
        for index, entries in (states.items() if isinstance(states, Mapping) else ())
        if isinstance(index, int) and index < len(parameters) and isinstance(entries, Mapping)
    }
    # torch casts all state but "step" to its parameter's dtype, which would round float32 moments
    # of bfloat16 weights, and indices too. And it can't rebuild a string, an array or a deque.
    if type(optimizer).load_state_dict is Optimizer.load_state_dict:
        simple = {
            index: {k: v for k, v in entries.items() if isinstance(v, Tensor | int | float)}
            for index, entries in by_index.items()
        }
        optimizer.load_state_dict({**saved, "state": {**saved["state"], **simple}})
    else:
        optimizer.load_state_dict(saved)
    fused = {id(p) for g in optimizer.param_groups if g.get("fused") for p in g["params"]}
    for index, entries in by_index.items():
        parameter = parameters[index]
        loaded = optimizer.state[parameter]
        for key, value in entries.items():
            cast = loaded.get(key)
            if isinstance(cast, Tensor) and isinstance(value, Tensor):
                if cast.dtype != value.dtype and key != "step":
                    loaded[key] = cast = value.to(cast.device)
                # Its kernel assumes the parameter's layout, which the script may have changed.
                alike = id(parameter) in fused and cast.shape == parameter.shape
                if alike and cast.stride() != parameter.stride():
                    loaded[key] = torch.empty_like(parameter, dtype=cast.dtype).copy_(cast)
            elif type(optimizer).load_state_dict is Optimizer.load_state_dict:
                loaded.setdefault(key, value)
            elif _was_cast(value, cast):
                loaded[key] = value
        if entries.keys() == loaded.keys():  # The same order makes the same checkpoint.
            loaded.update({key: loaded.pop(key) for key in entries})


def _was_cast(saved: Any, loaded: Any) -> bool:
    def dtypes(tree: Any) -> list[Any]:
        return [leaf.dtype for _, leaf in leaves(tree) if isinstance(leaf, Tensor)]

    return type(saved) is type(loaded) and (
        isinstance(saved, str) or dtypes(saved) != dtypes(loaded)
    )
