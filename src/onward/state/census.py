"""One look at every attribute, buffer and switch of a job's objects."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from torch import nn
from torch.optim import Optimizer

from onward.state.attributes import Place, fingerprint, layout_of, mutable_parts, tensor_ids_in
from onward.state.inventory import OF_EVERY_MODULE, Inventory, is_optimizer, joined
from onward.state.late_parts import is_blank, modules_and_hooks, parts_among
from onward.state.portable import Portable
from onward.torchutil.optimizers import by_name

# The state dict holds the first three. A scheduler sets the last, to learn that it was called.
_OF_EVERY_OPTIMIZER = frozenset({"state", "param_groups", "defaults", "step"})
# A frozen parameter changes as a whole, if at all, and a teacher may have billions of numbers.
_PARAMETER_SAMPLE = 2**12

Key = tuple[str, str]
"""An owner's name, and an attribute's."""


@dataclass(frozen=True, slots=True)
class Look:
    fingerprint: str
    blank: bool = False
    mutable_parts: dict[Place, Any] = field(default_factory=dict)
    """The objects themselves: once one is freed, a new one may get its id()."""
    objects: list[Any] = field(default_factory=list)
    persistent: bool | None = None
    """None for anything but a buffer."""
    is_parameter: bool = False


ABSENT = Look("absent", blank=True)


def look_at(value: Any, *, persistent: bool | None = None) -> Look:
    """Of a buffer that a state dict holds, only a change of its layout counts."""
    if type(value) in (bool, int, type(None)):
        return _look_at_a_setting(value)
    text, objects = (str(layout_of(value)), []) if persistent else fingerprint(value)
    return Look(text, is_blank(value), dict(mutable_parts(value)), objects, persistent)


@lru_cache(maxsize=1024, typed=True)
def _look_at_a_setting(value: int | None) -> Look:
    """Most attributes are the same few sizes and flags, and a save pauses training for them all."""
    return Look(fingerprint(value)[0], is_blank(value))


class Census:
    def __init__(self, inventory: Inventory) -> None:
        self.values: dict[Key, Any] = {}
        self.looks: dict[Key, Look] = {}
        self.modules_and_hooks = {*modules_and_hooks(inventory)}
        self.parts = {*self.modules_and_hooks}
        for key, value, look in _everything(inventory):
            self.values[key], self.looks[key] = value, look
            if look.objects:
                self.parts |= parts_among(*key, look.objects)

    def packed(self, key: Key, portable: Portable) -> Any:
        by_value = self.looks.get(key, ABSENT).is_parameter
        return portable.pack(self.values.get(key), by_value=by_value)


def _everything(inventory: Inventory) -> Iterator[tuple[Key, Any, Look]]:
    extras = {*map(id, inventory.state.extras.values())}
    left_out = _states_left_out(inventory)
    for name, owner in inventory.owners.items():
        attributes = vars(owner)
        if isinstance(owner, nn.Module):
            attributes = {k: attributes[k] for k in attributes if k not in OF_EVERY_MODULE}
            yield from _tensors(name, owner, inventory)
        elif is_optimizer(owner) and name.startswith("optimizer/"):
            attributes = {k: attributes[k] for k in attributes if k not in _OF_EVERY_OPTIMIZER}
            attributes |= {"state": owner.state} if name in left_out else {}
        elif id(owner) in extras:
            # Its own state_dict() has the last word, and saving its tensors twice would be a waste.
            plain = (k for k, v in attributes.items() if isinstance(v, int | float) and k[0] != "_")
            attributes = {key: attributes[key] for key in plain}
        for key, value in attributes.items():
            # Such a flag says that a library has put in its hooks, as transformers does.
            if not (type(value) is bool and key.startswith("_") and "hook" in key):
                yield (name, key), value, look_at(value)
    for name, parameter in inventory.parameters.items():
        yield (name, "requires_grad"), parameter.requires_grad, look_at(parameter.requires_grad)


def _states_left_out(inventory: Inventory) -> set[str]:
    """Where one optimizer wraps another, its state dict may have only one of their states."""
    left_out = set()
    for key, outer in by_name(inventory.state.optimizer).items():
        inner = {
            name: owner
            for name, owner in inventory.owners.items()
            if f"{name}.".startswith(f"optimizer/{key}.") and is_optimizer(owner)
        }
        if len(inner) == 1 and type(outer).state_dict is Optimizer.state_dict:
            continue
        states = {name: tensor_ids_in(vars(owner).get("state")) for name, owner in inner.items()}
        if any(states.values()):
            saved = tensor_ids_in(outer.state_dict())
            left_out |= {name for name, held in states.items() if held and not held & saved}
    return left_out


def _tensors(name: str, module: nn.Module, inventory: Inventory) -> Iterator[tuple[Key, Any, Look]]:
    for key, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        persistent = inventory.is_in_a_state_dict(joined(name, key), buffer)
        yield (name, key), buffer, look_at(buffer, persistent=persistent)
    for key, parameter in module.named_parameters(recurse=False):
        saved = inventory.is_in_a_state_dict(joined(name, key), parameter)
        if not (saved or inventory.is_trained(parameter)) and layout_of(parameter):
            value = parameter.detach()
            look = Look(fingerprint(value, _PARAMETER_SAMPLE)[0], is_parameter=True)
            yield (name, key), value, look
