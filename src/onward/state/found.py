"""The state that no state dict holds: whatever a run has changed in the job's objects.

That is plain attributes, buffers that aren't persistent or have changed their layout, and which
parts are frozen or in eval mode. Only changes are saved. So the rest costs no space, and an edit to
the script still takes effect.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.optim import Optimizer

from onward.errors import warn
from onward.state.attributes import Opaque, fingerprint, layout_of, refill
from onward.state.inventory import OF_EVERY_MODULE, Inventory, is_optimizer, joined
from onward.state.portable import Portable
from onward.torchutil.modules import set_modes
from onward.torchutil.optimizers import by_name

_OF_A_CACHE = re.compile("cach|len|size|shape|init|built|ready")
_IN_THE_STATE_DICT = frozenset({"state", "param_groups", "defaults"})
# A frozen parameter changes as a whole, if at all, and a teacher may have billions of numbers.
_PARAMETER_SAMPLE = 2**12

Key = tuple[str, str]
"""An owner's name, and an attribute's."""
Saved = dict[str, dict[str, dict[str, Any]]]
"""By owner and attribute: the "value", and the flags that `FoundState.state_dict` describes."""


class _Look(NamedTuple):
    fingerprint: Any
    """None for an attribute that can't be saved."""
    identity: int = 0
    persistent: bool | None = None
    """None for anything but a buffer."""


_ABSENT = _Look("absent")
_NONE = fingerprint(None)


class FoundState:
    def __init__(self, inventory: Inventory) -> None:
        self._built = self._started = _looks(inventory)
        self._owners = {*inventory.owners, *inventory.parameters}
        self._hooks = _hook_counts(inventory)

    def note_start(self, inventory: Inventory) -> None:
        """Call this after `on_fit_start`."""
        self._started = _looks(inventory)
        self._owners |= {*inventory.owners, *inventory.parameters}
        self._hooks = _hook_counts(inventory)

    def state_dict(self, inventory: Inventory) -> Saved:
        """Each changed value. "in_place" marks one that is still the object that was built,
        "at_start" one that only `on_fit_start` changed, and "persistent" is a buffer's flag.
        "late" marks a tensor of a module that the run has added."""
        now = {key: (value, look) for key, value, look in _attributes(inventory)}
        portable = Portable(inventory)
        for key, (value, look) in now.items():
            # An object that was there at the start is an owner. One made since is saved whole.
            if look.fingerprint is None and self._started.get(key, _ABSENT).fingerprint is not None:
                value = portable.pack(value, objects=True)
                now[key] = value, look._replace(fingerprint=_or_none(fingerprint, value))
        for (name, attribute), look in self._started.items():
            gone = look.persistent is not None and (name, attribute) not in now
            if gone and getattr(inventory.owners.get(name), attribute, True) is None:
                now[name, attribute] = None, _Look(_NONE)  # torch lists no buffer that is None.
        guarding = self._with_late_parts(inventory, now)

        saved: Saved = {}
        for key, (value, look) in now.items():
            name, attribute = key
            started = self._started.get(key, _ABSENT)
            changed = look.fingerprint not in (None, self._built.get(key, _ABSENT).fingerprint)
            is_flag = isinstance(value, bool) and attribute != "training"
            is_guard = is_flag or (not _is_mutable(value) and _OF_A_CACHE.search(attribute))
            will_exist = name in self._owners or name in inventory.parameters
            owner = inventory.owners.get(name)
            added = not will_exist and isinstance(owner, nn.Module) and not look.persistent
            if look.fingerprint is None and attribute == "state" and is_optimizer(owner):
                warn(
                    f"The state of {name} is left out of the optimizer's state_dict() and can't "
                    "be saved otherwise, so a resume would lose it. Add it to state_dict()."
                )
            if changed and (will_exist or added) and not (is_guard and name in guarding):
                saved.setdefault(name, {})[attribute] = {
                    "value": value,
                    "in_place": look.identity == started.identity and _is_mutable(value),
                    "at_start": look.fingerprint == started.fingerprint,
                    "persistent": look.persistent,
                }
                # By torch's convention, a buffer that isn't persistent can be computed again.
                if added and look.persistent is None and _tensors_in(value):
                    saved[name][attribute]["late"] = True
        return saved

    def _with_late_parts(self, inventory: Inventory, now: Mapping[Key, Any]) -> set[str]:
        """The owners that have gained what a resume won't have: an object that can't be saved, a
        module, or hooks on their parts. A flag or a cache's length may say that it is there."""
        owners = {
            key[0]
            for key, (_, look) in now.items()
            if look.fingerprint is None
            and self._started.get(key, _ABSENT).fingerprint in (_NONE, _ABSENT.fingerprint)
        }
        for name, count in _hook_counts(inventory).items():
            if name not in self._hooks:
                owners.add(name.rpartition(".")[0])
            elif count > self._hooks[name]:
                parts = name.split(".")
                first = int(name.startswith(("extras/", "loss/")))  # The model's own name is "".
                owners |= {".".join(parts[:end]) for end in range(first, len(parts) + 1)}
        return owners

    def load_state_dict(
        self, inventory: Inventory, saved: Saved, *, switches: bool = True
    ) -> list[str]:
        """Without `switches`, what is frozen or in eval mode stays as it is. Returns the names of
        what the run had made and this process can't make again."""
        modes, portable, lost = {}, Portable(inventory), []
        for name, entries in saved.items():
            owner = inventory.owners.get(name, inventory.parameters.get(name))
            if owner is None and any(entry.get("late") for entry in entries.values()):
                lost.append(name)
            for attribute, entry in entries.items() if owner is not None else ():
                # What on_fit_start has set again may depend on the rank or the run's length.
                if entry["at_start"] and self._start_changed((name, attribute)):
                    continue
                if attribute == "training" and isinstance(owner, nn.Module):
                    modes[name] = entry["value"]
                elif switches or not isinstance(owner, Tensor):
                    try:
                        _set(owner, attribute, {**entry, "value": portable.unpack(entry["value"])})
                    except Opaque:
                        lost.append(joined(name, attribute))
        if switches and modes:
            modules = {n: m for n, m in inventory.owners.items() if isinstance(m, nn.Module)}
            set_modes([(module, modes.get(n, module.training)) for n, module in modules.items()])
        return lost

    def _start_changed(self, key: Key) -> bool:
        built, started = self._built.get(key, _ABSENT), self._started.get(key, _ABSENT)
        return bool(built.fingerprint != started.fingerprint)

    def keep_saving(self, inventory: Inventory, saved: Saved) -> None:
        """Call this once `saved` is restored. A second fit in one process begins with objects that
        the first has changed, and a new process would not."""
        for key, look in _looks(inventory).items() if saved else ():
            was_built_so = look.fingerprint == self._built.get(key, _ABSENT).fingerprint
            if was_built_so and key[1] in saved.get(key[0], ()):
                self._built[key] = self._started[key] = self._started[key]._replace(fingerprint="")


def _hook_counts(inventory: Inventory) -> dict[str, int]:
    """But for pruning's, which a resume puts back."""
    kinds = [key for key in OF_EVERY_MODULE if key.endswith("hooks")]
    return {
        name: sum(
            not isinstance(hook, prune.BasePruningMethod)
            for kind in kinds
            for hook in vars(module).get(kind, {}).values()
        )
        for name, module in inventory.owners.items()
        if isinstance(module, nn.Module)
    }


def _is_mutable(value: Any) -> bool:
    return not isinstance(value, int | float | complex | str | bytes | tuple | torch.dtype | None)


def _looks(inventory: Inventory) -> dict[Key, _Look]:
    return {key: look for key, _, look in _attributes(inventory)}


def _attributes(inventory: Inventory) -> Iterator[tuple[Key, Any, _Look]]:
    extras = {*map(id, inventory.state.extras.values())}
    portable, left_out = Portable(inventory), _states_left_out(inventory)
    for name, owner in inventory.owners.items():
        attributes = vars(owner)
        if isinstance(owner, nn.Module):
            attributes = {k: attributes[k] for k in attributes if k not in OF_EVERY_MODULE}
            yield from _tensors(name, owner, inventory)
        elif is_optimizer(owner):
            attributes = {k: attributes[k] for k in attributes if k not in _IN_THE_STATE_DICT}
            attributes |= {"state": owner.state} if name in left_out else {}
        elif id(owner) in extras:
            # Its own state_dict() has the last word, and saving its tensors twice would be a waste.
            plain = (k for k, v in attributes.items() if isinstance(v, int | float) and k[0] != "_")
            attributes = {key: attributes[key] for key in plain}
        for key, value in attributes.items():
            packed = portable.pack(value, objects=False)
            yield (name, key), packed, _Look(_or_none(fingerprint, packed), id(value))
    for name, parameter in inventory.parameters.items():
        yield (name, "requires_grad"), parameter.requires_grad, _Look(parameter.requires_grad)


def _states_left_out(inventory: Inventory) -> set[str]:
    """Where one optimizer wraps another, its state dict may have only one of their states."""
    left_out = set()
    for key, outer in by_name(inventory.state.optimizer).items():
        states = {
            name: _tensors_in(vars(owner).get("state"))
            for name, owner in inventory.owners.items()
            if f"{name}.".startswith(f"optimizer/{key}.") and is_optimizer(owner)
        }
        usual = len(states) == 1 and type(outer).state_dict is Optimizer.state_dict
        if not usual and any(states.values()):
            saved = _tensors_in(outer.state_dict())
            left_out |= {name for name, held in states.items() if held and not held & saved}
    return left_out


def _tensors_in(tree: Any) -> set[int]:
    if isinstance(tree, Mapping | list | tuple):  # Not leaves(), which would print each parameter.
        items = tree.values() if isinstance(tree, Mapping) else tree
        return {identity for item in items for identity in _tensors_in(item)}
    return {id(tree)} if isinstance(tree, Tensor) else set()


def _tensors(
    name: str, module: nn.Module, inventory: Inventory
) -> Iterator[tuple[Key, Any, _Look]]:
    """Of a tensor that a state dict holds, only a change of its layout counts."""
    for key, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        persistent = inventory.is_in_a_state_dict(joined(name, key), buffer)
        described = _or_none(layout_of if persistent else fingerprint, buffer)
        yield (name, key), buffer, _Look(described, id(buffer), persistent)
    for key, parameter in module.named_parameters(recurse=False):
        saved = inventory.is_in_a_state_dict(joined(name, key), parameter)
        if not (saved or inventory.is_trained(parameter) or nn.parameter.is_lazy(parameter)):
            value = parameter.detach()
            yield (name, key), value, _Look(_or_none(fingerprint, value, _PARAMETER_SAMPLE))


def _or_none(describe: Any, *arguments: Any) -> Any:
    try:
        return describe(*arguments)
    except Opaque:
        return None


def _set(owner: Any, key: str, entry: Mapping[str, Any]) -> None:
    current, value = getattr(owner, key, None), entry["value"]
    if isinstance(current, nn.Parameter):
        if not refill(current, value):
            current.data = value
    elif entry["in_place"] and refill(current, value):
        pass
    elif entry.get("persistent") is not None and not hasattr(owner, key):
        owner.register_buffer(key, value, entry["persistent"])
    elif key in vars(owner):  # Past any __setattr__, which may refuse what the class did itself.
        vars(owner)[key] = value
    else:
        setattr(owner, key, value)
