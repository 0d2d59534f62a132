"""Rewriting state that means something only in this process, so that another can read it.

An object that the script has built goes by its name, and so do its `id` as a dict's key and a view
of a parameter. A member of an enum and a small object that the run has made, such as GaLore's
projector, are saved whole. Each becomes a tuple that starts with a mark. Reading one imports
nothing and calls no code of its class.
"""

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from enum import Enum
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from onward.state.attributes import CONSTANTS, layout_of
from onward.state.inventory import Inventory, is_optimizer, is_users
from onward.torchutil.optimizers import by_name, parameters_of

_MARK = "$onward"
_MAX_DEPTH = 16


class Unknown(Exception):
    """A saved value names an object or a class that this job doesn't have."""


class Portable:
    def __init__(self, inventory: Inventory, built: Mapping[str, Any] | None = None) -> None:
        """Beside the parameters, the `built` objects go by their names."""
        # By place where there is one, since a variable of the script may get another name.
        places = {
            f"optimizer/{name}/{place}": parameter
            for name, optimizer in by_name(inventory.state.optimizer).items()
            for place, parameter in enumerate(parameters_of(optimizer))
        }
        self._named = {**(built or {}), **inventory.parameters, **places}
        self._names = {id(item): name for name, item in self._named.items()}
        self._parameters = inventory.parameters
        optimizers = filter(is_optimizer, inventory.owners.values())
        self._packages = {_package(type(item)) for item in optimizers} - {"torch", "onward"}
        self._classes: dict[tuple[str, str], type] = {}

    def pack(self, value: Any, *, by_value: bool = False) -> Any:
        """`value` itself, if there is nothing to rewrite. With `by_value`, a parameter stands for
        its values, as it does in a state dict."""

        def visit(node: Any, above: tuple[int, ...], by_value: bool) -> Any:
            kind = type(node)
            if kind in CONSTANTS or (by_value and isinstance(node, Tensor)):
                return node
            whole = _MARK, "object", kind.__module__, kind.__qualname__
            if isinstance(node, Enum) and node.name in kind.__members__ and self._can_rebuild(kind):
                return *whole, node.name
            if id(node) in self._names and not isinstance(node, tuple):
                return _MARK, "named", self._names[id(node)]
            if isinstance(node, Tensor):
                return self._pack_view(node)
            if isinstance(node, Enum) or len(above) > _MAX_DEPTH or id(node) in above:
                return node
            above = (*above, id(node))
            if kind is defaultdict and (factory := self._names.get(id(node.default_factory))):
                return _MARK, "defaultdict", factory, visit(dict(node), above, by_value)
            if self._can_rebuild(kind):
                return *whole, visit(
                    [*node] if isinstance(node, tuple) else vars(node), above, False
                )
            return _rebuilt(node, self._pack_key, lambda item: visit(item, above, by_value))

        return visit(value, (), by_value)

    def _pack_view(self, tensor: Tensor) -> Any:
        """A view of a parameter must go on following it."""
        if (name := self._by_memory.get(_memory_of(tensor))) is None:
            return tensor
        geometry = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        return _MARK, "view", name, geometry, tensor.requires_grad

    @cached_property
    def _by_memory(self) -> dict[Any, str]:
        """The parameters that have their memory to themselves."""
        return {
            memory: name
            for name, parameter in self._parameters.items()
            if (memory := _memory_of(parameter)) and memory[0] == parameter.nbytes > 0
        }

    def _pack_key(self, key: Any) -> Any:
        if type(key) is int and key in self._names:
            return _MARK, "id", self._names[key]
        return (_MARK, "named", self._names[id(key)]) if id(key) in self._names else key

    def unpack(self, value: Any) -> Any:
        if not (type(value) is tuple and value and type(value[0]) is str and value[0] == _MARK):
            return _rebuilt(value, self.unpack, self.unpack)
        if value[1] == "object":
            return self._make(self._class_named(*value[2:4]), value[4])
        if (item := self._named.get(value[2])) is None:
            raise Unknown(value[2])
        if value[1] == "defaultdict":
            return defaultdict(item, self.unpack(value[3]))
        if value[1] == "view":
            return (item if value[4] else item.detach()).as_strided(*value[3])
        return id(item) if value[1] == "id" else item

    def _make(self, kind: Any, contents: Any) -> Any:
        if issubclass(kind, Enum):
            if contents not in kind.__members__:
                raise Unknown(f"{kind.__name__}.{contents}")
            return kind[contents]
        if issubclass(kind, tuple):
            return tuple.__new__(kind, self.unpack(contents))
        made = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
        vars(made).update(self.unpack(contents))
        return made

    def _can_rebuild(self, kind: Any) -> bool:
        """Only classes whose attributes are all there is: the user's, the optimizers', and torch's
        distributions."""
        if kind is SimpleNamespace:
            return True
        plain = kind.__new__ is object.__new__ and kind.__dictoffset__
        is_record = issubclass(kind, tuple) and hasattr(kind, "_fields")
        if not (plain or is_record or issubclass(kind, Enum)) or _package(kind) == "onward":
            return False
        # Datasets and callbacks have their own ways to resume.
        more = ("__del__", "__getitem__", "__iter__", "on_fit_start", "state_dict")
        if plain and (getattr(kind, "__slots__", ()) or any(hasattr(kind, name) for name in more)):
            return False
        is_distribution = str(kind.__module__).startswith("torch.distributions.")
        return _package(kind) in self._packages or is_distribution or is_users(kind)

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
            raise Unknown(f"{module}.{name}")
        return found


def _memory_of(tensor: Tensor) -> tuple[Any, ...] | None:
    ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    if not (ordinary and layout_of(tensor)):
        return None
    storage = tensor.untyped_storage()
    return storage.nbytes(), storage.data_ptr(), tensor.dtype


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
