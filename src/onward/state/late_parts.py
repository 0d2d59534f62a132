"""What a run adds to its objects and no checkpoint can hold: modules, hooks, functions, files.

Most of it is made on first use, behind a guard such as `if self.mask is None`. Restoring the guard
would keep the part from being made again. So a resume leaves out whatever may be such a guard, and
looks after its first step whether all has come back.
"""

import inspect
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from onward.state.inventory import OF_EVERY_MODULE, Inventory, is_users, joined

_HOOK_TABLES = [name for name in OF_EVERY_MODULE if name.endswith("hooks")]


class Part(NamedTuple):
    owner: str
    name: str
    """Its own, beginning with the owner's. A hook has none."""
    label: str
    """The name of its class or function."""
    computes: bool
    """Whether the run is likely to go differently without it."""

    def __str__(self) -> str:
        if self.name:
            return f"{self.name} ({self.label})"
        return f"the hook {self.label} on {self.owner or 'the model'}"

    def may_be_guarded_by(self, owner: str, built_blank: bool, is_flag: bool) -> bool:
        """By an attribute of `owner`. A hook's flag may be on any module around it."""
        if self.name:
            return owner == self.owner and (built_blank or is_flag)
        in_the_model = not owner and not self.owner.startswith(("extras/", "loss/"))
        return is_flag and (in_the_model or f"{self.owner}.".startswith(f"{owner}."))


def is_blank(value: Any) -> bool:
    """Whether this is how a script would say "not made yet"."""
    if type(value) in (int, float):
        return bool(value <= 0)
    return value is None or (type(value) in (str, list, tuple, dict, set) and not value)


def _definition_of(item: Any) -> Any:
    """Its function or its class."""
    item = item.func if isinstance(item, partial) else item
    return item if inspect.isroutine(item) else type(item)


def label_of(item: Any) -> str:
    return str(_definition_of(item).__name__)


def parts_among(owner: str, attribute: str, objects: list[Any]) -> set[Part]:
    name, public = joined(owner, attribute), not attribute.startswith("_")
    return {Part(owner, name, label_of(item), public and callable(item)) for item in objects}


def modules_and_hooks(inventory: Inventory) -> Iterator[Part]:
    """A library looks after its own hooks."""
    for name, module in inventory.owners.items():
        if isinstance(module, nn.Module):
            if name:
                parent = re.sub(r"\.?[^./]*$", "", name)
                yield Part(parent, name, label_of(module), computes=True)
            tables = vars(module)
            for hook in (h for table in _HOOK_TABLES for h in tables.get(table, {}).values()):
                if is_users(_definition_of(hook)):
                    yield Part(name, "", label_of(hook), computes=True)
