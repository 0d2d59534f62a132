"""Rewriting state that means something only in this process, so that another can read it.

That is a parameter or its `id` as a dict's key, a member of an enum, and a small object such as
GaLore's projector. Each becomes a tuple that starts with a mark. Reading one imports nothing and
calls no code of its class.
"""

import copy
from collections import OrderedDict, defaultdict, deque
from enum import Enum
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from onward.state.attributes import Opaque
from onward.state.inventory import Inventory, is_optimizer, is_users
from onward.torchutil.optimizers import by_name, parameters_of

_MARK = "$onward"
_MAX_DEPTH = 16


class Portable:
    def __init__(self, inventory: Inventory) -> None:
        # By place where there is one, since a variable of the script may get another name.
        self._parameters = inventory.parameters | {
            f"optimizer/{name}/{place}": parameter
            for name, optimizer in by_name(inventory.state.optimizer).items()
            for place, parameter in enumerate(parameters_of(optimizer))
        }
        self._names = {id(parameter): name for name, parameter in self._parameters.items()}
        optimizers = filter(is_optimizer, inventory.owners.values())
        self._packages = {_package(type(item)) for item in optimizers} - {"torch", "onward"}
        self._classes: dict[tuple[str, str], type] = {}

    def pack(self, value: Any, *, objects: bool) -> Any:
        """`value` itself, if there is nothing to rewrite."""

        def visit(node: Any, above: tuple[int, ...], by_name: bool) -> Any:
            if isinstance(node, Tensor):
                named = by_name and id(node) in self._names
                return (_MARK, "parameter", self._names[id(node)]) if named else node
            if len(above) > _MAX_DEPTH or id(node) in above:
                return node
            kind, above = type(node), (*above, id(node))
            if isinstance(node, Enum):
                if node.name in kind.__members__ and self._can_rebuild(kind):
                    return _MARK, "object", kind.__module__, kind.__qualname__, node.name
            elif objects and self._can_rebuild(kind):
                held = visit(vars(node), above, True)
                return _MARK, "object", kind.__module__, kind.__qualname__, held
            return _rebuilt(node, self._pack_key, lambda item: visit(item, above, by_name))

        return visit(value, (), False)

    def _pack_key(self, key: Any) -> Any:
        if type(key) is int and key in self._names:
            return _MARK, "id", self._names[key]
        return (_MARK, "parameter", self._names[id(key)]) if id(key) in self._names else key

    def unpack(self, value: Any) -> Any:
        """Raises Opaque, with its name, for a parameter or a class that this job doesn't have."""
        if not (type(value) is tuple and value and type(value[0]) is str and value[0] == _MARK):
            return _rebuilt(value, self.unpack, self.unpack)
        if value[1] != "object":
            if (parameter := self._parameters.get(value[2])) is None:
                raise Opaque(value[2])
            return id(parameter) if value[1] == "id" else parameter
        kind = self._class_named(*value[2:4])
        if issubclass(kind, Enum):
            if value[4] not in kind.__members__:
                raise Opaque(f"{kind.__name__}.{value[4]}")
            return kind[value[4]]
        made = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
        vars(made).update(self.unpack(value[4]))
        return made

    def _can_rebuild(self, kind: Any) -> bool:
        """Only the user's and the optimizers' classes, whose attributes are all there is."""
        if kind is SimpleNamespace:
            return True
        plain = kind.__new__ is object.__new__ and kind.__dictoffset__
        if not (plain or issubclass(kind, Enum)) or _package(kind) == "onward":
            return False
        # Datasets and callbacks have their own ways to resume.
        more = ("__del__", "__len__", "__iter__", "on_fit_start", "state_dict")
        if plain and (getattr(kind, "__slots__", ()) or any(hasattr(kind, name) for name in more)):
            return False
        return _package(kind) in self._packages or is_users(kind)

    def _class_named(self, module: str, name: str) -> Any:
        if not self._classes:  # Not through the module, which has no class made in a function.
            kinds, seen = [object], set()
            for kind in kinds:
                new = [sub for sub in type.__subclasses__(kind) if id(sub) not in seen]
                seen |= {*map(id, new)}
                kinds += new
            self._classes = {(str(getattr(k, "__module__", "")), k.__qualname__): k for k in kinds}
        found = self._classes.get((module, name))
        if found is None or not self._can_rebuild(found):
            raise Opaque(f"{module}.{name}")
        return found


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _rebuilt(node: Any, on_key: Any, on_item: Any) -> Any:
    """A container with its keys and items mapped, or the same one if that changes none."""
    kind = type(node)
    if kind in (list, tuple, deque):
        items = [*map(on_item, node)]
        if any(new is not old for new, old in zip(items, node, strict=True)):
            return deque(items, node.maxlen) if kind is deque else kind(items)
    elif kind in (dict, OrderedDict, defaultdict):
        pairs = [(on_key(key), on_item(item)) for key, item in node.items()]
        if any(
            a is not c or b is not d for (a, b), (c, d) in zip(pairs, node.items(), strict=True)
        ):
            node = copy.copy(node)
            node.clear()
            node.update(pairs)
    return node
