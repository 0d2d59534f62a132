"""Every object of a job that may hold state, under a name that is the same at each start."""

import dataclasses
import inspect
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, Protocol

import numpy as np
from torch import Tensor, nn

from onward.checkpoint.stats import RECORD_KEYS
from onward.metrics import Metric
from onward.state.average import WeightAverage
from onward.state.record import Record
from onward.torchutil.modules import Buffers, bare_name
from onward.torchutil.optimizers import by_name, parameters_of_all

# How many functions, objects and containers may lie between a loss and a module that it uses.
_MAX_HOPS = 4
_MAX_ITEMS = 256
OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}


class State(Protocol):
    """The parts of a TrainState."""

    model: nn.Module
    optimizer: Any
    scheduler: Any
    extras: dict[str, Any]
    average: WeightAverage | None
    record: Record
    step: int


def section(kind: str, name: str) -> str:
    return f"{kind}/{name}" if name else kind


def replicated_modules(state: State) -> dict[str, nn.Module]:
    """Those whose state dicts are saved, by the prefix of their parts' names."""
    extras = {f"extras/{name}.": m for name, m in state.extras.items() if isinstance(m, nn.Module)}
    return {"": state.model, **extras}


def replicated_buffers(state: State) -> Buffers:
    """The buffers of those modules, but for the record's counters, which no pass changes."""
    return Buffers(replicated_modules(state).values(), ignore=RECORD_KEYS)


class Inventory:
    """What the job has at this moment. The model's parts have their bare names, and all others a
    prefix such as "extras/teacher." or "loss/criterion."."""

    def __init__(self, state: State, loss_fns: Mapping[str, Any] | None = None) -> None:
        self.state = state
        self.owners: dict[str, Any] = {}
        """Modules, optimizers, and the plain objects that those hold."""
        self.parameters: dict[str, Tensor] = {}
        self._seen: set[int] = set()
        trained = self._trained = {id(p): p for p in parameters_of_all(state.optimizer)}
        self._unregistered: list[tuple[str, nn.Module]] = []
        self._in_state_dicts: set[int | str] = set()
        for name, optimizer in by_name(state.optimizer).items():  # First: a module may hold it too.
            self._add_owner(f"optimizer/{name}", optimizer)
        for prefix, module in replicated_modules(state).items():
            self._add_module(prefix, module)
            for key, value in module.state_dict(keep_vars=True).items():
                # A hook may hand out a copy under the same name, or the tensor under another.
                self._in_state_dicts |= {id(value), prefix + bare_name(module, key)}
        for name, loss_fn in (loss_fns or {}).items():
            for path, held in _reached_from(loss_fn, f"loss/{name}", _MAX_HOPS, set()):
                if isinstance(held, nn.Module):
                    self._add_module(f"{path}self." if path.endswith("/") else f"{path}.", held)
                elif id(held) in trained or isinstance(held, nn.Parameter):
                    self._add_parameter(path, held)
        for name, module in self._unregistered:  # Last, since it may be registered elsewhere.
            if id(module) not in self._seen:
                self._add_module(f"{name}.", module)
        for index, parameter in enumerate([p for p in trained.values() if id(p) not in self._seen]):
            self._add_parameter(f"unnamed/{index}", parameter)
        for name, extra in state.extras.items():
            self._add_owner(f"extras/{name}", extra)
        self.names = {id(parameter): name for name, parameter in self.parameters.items()}

    def is_trained(self, tensor: Tensor) -> bool:
        return id(tensor) in self._trained

    def is_in_a_state_dict(self, name: str, tensor: Tensor) -> bool:
        return id(tensor) in self._in_state_dicts or name in self._in_state_dicts

    def trained_elsewhere(self) -> dict[str, Tensor]:
        """What an optimizer trains and no state dict holds, such as a learnt temperature."""
        return {
            name: parameter
            for name, parameter in self.parameters.items()
            if self.is_trained(parameter) and not self.is_in_a_state_dict(name, parameter)
        }

    def _is_new(self, item: object) -> bool:
        new = id(item) not in self._seen
        self._seen.add(id(item))
        return new

    def _add_module(self, prefix: str, root: nn.Module) -> None:
        # A wrapper has the bare name of the module inside it, which comes later and takes it.
        modules = {bare_name(root, name): module for name, module in root.named_modules()}
        for name, module in modules.items():
            self._add_owner((prefix + name).removesuffix("."), module)
        for name, parameter in root.named_parameters():
            self._add_parameter(prefix + bare_name(root, name), parameter)

    def _add_parameter(self, name: str, parameter: Tensor) -> None:
        if self._is_new(parameter):
            self.parameters[name] = parameter

    def _add_owner(self, name: str, owner: Any, hops: int = _MAX_HOPS) -> None:
        if not (hops and hasattr(owner, "__dict__") and self._is_new(owner)):
            return
        self.owners[name] = owner
        for attribute, value in [*vars(owner).items()]:
            if isinstance(owner, nn.Module) and attribute in OF_EVERY_MODULE:
                continue
            path = joined(name, attribute)
            for where, held in [(path, value), *((f"{path}.{k}", v) for k, v in _items(value))]:
                if isinstance(held, nn.Module):
                    # A list keeps a teacher out of the model's parameters, and of its state dict.
                    if isinstance(owner, nn.Module):
                        self._unregistered.append((where, held))
                elif _is_plain_object(held) or is_optimizer(held):
                    self._add_owner(where, held, hops - 1)


def is_optimizer(value: Any) -> bool:
    """A wrapper needn't be a subclass of torch's."""
    kind = type(value)
    return hasattr(kind, "step") and hasattr(kind, "zero_grad") and hasattr(value, "param_groups")


def joined(owner: str, attribute: str) -> str:
    return f"{owner}.{attribute}" if owner else attribute


def _is_plain_object(value: Any) -> bool:
    """A holder of numbers. Datasets and callbacks have their own ways to resume."""
    kind = type(value)
    if kind.__module__ == "builtins" or isinstance(value, nn.Module | Tensor | type):
        return False
    if isinstance(value, SimpleNamespace | Namespace | Metric):
        return True
    if any(hasattr(kind, name) for name in ("__getitem__", "__iter__", "on_fit_start")):
        return False
    return not is_onwards(kind) and (dataclasses.is_dataclass(kind) or is_users(kind))


def is_onwards(kind: type) -> bool:
    """Whether a class is Onward's own. In a clone, those would pass for the user's too."""
    return kind.__module__.startswith("onward.")


def is_users(definition: Any) -> bool:
    """Whether a class or a function is the user's own, and not an installed library's."""
    name = definition.__module__ or ""
    file = str(getattr(sys.modules.get(name), "__file__", ""))
    return name.partition(".")[0] not in sys.stdlib_module_names and "-packages" not in file


def _reached_from(node: Any, path: str, hops: int, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The modules and tensors that a loss is, holds or names."""
    if isinstance(node, nn.Module | Tensor):
        yield path, node
    elif isinstance(node, FunctionType) and hasattr(node, "__wrapped__"):
        # At no hop's cost, or the wrappers of torch.compile and `onward check` would hide what lies
        # deepest. A decorated method passes for a wrapper too, but going past it loses its object.
        inner = inspect.unwrap(node, stop=lambda layer: not isinstance(layer, FunctionType))
        yield from _reached_from(inner, path, hops, seen)
    elif hops and id(node) not in seen:
        seen.add(id(node))
        for name, held in _holdings(node):
            yield from _reached_from(
                held, f"{path.rstrip('/')}/{name}" if name else path, hops - 1, seen
            )


def plain_objects_in(node: Any, path: str, hops: int = _MAX_HOPS) -> Iterator[tuple[str, Any]]:
    """The user's own objects that a loss is, holds or names. No checkpoint has their attributes."""
    if _is_plain_object(node) and not isinstance(node, Metric):
        yield path, node
    for name, held in _holdings(node) if hops else ():
        yield from plain_objects_in(held, f"{path}/{name}" if name else path, hops - 1)


def data_in(node: Any, path: str, hops: int = _MAX_HOPS) -> Iterator[tuple[str, Any]]:
    """The numbers, arrays and containers that a function holds or names."""
    if isinstance(node, int | float | list | dict | Tensor | np.ndarray):
        if not isinstance(node, nn.Parameter):
            yield path, node
        return
    for name, held in _holdings(node) if hops else ():
        yield from data_in(held, f"{path}/{name}" if name else path, hops - 1)


def _holdings(node: Any) -> list[tuple[str, Any]]:
    if isinstance(node, FunctionType):
        return variables_of(node)
    if isinstance(node, MethodType):
        return [("", node.__self__), *_holdings(node.__func__)]
    if isinstance(node, partial):
        return [("", node.func), *_holdings(node.args), *node.keywords.items()]
    if _is_plain_object(node):
        call = inspect.getattr_static(node, "__call__", None)
        return [*getattr(node, "__dict__", {}).items(), *_holdings(call)]
    return _items(node)


def _items(node: Any) -> list[tuple[str, Any]]:
    if not isinstance(node, list | tuple | dict) or len(node) > _MAX_ITEMS:
        return []
    items = node.items() if isinstance(node, dict) else enumerate(node)
    holders = ((key, item) for key, item in items if not isinstance(item, int | float | str | None))
    return [(str(key), item) for key, item in holders if isinstance(key, str | int)]


def variables_of(function: FunctionType) -> list[tuple[str, Any]]:
    """The outer variables and the defaults that a function reads, but for a library's globals."""
    code, everything = function.__code__, function.__globals__ if is_users(function) else {}
    variables = {name: everything[name] for name in _names_in(code) if name in everything}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It hasn't been assigned yet.
            variables[name] = cell.cell_contents
    optional = code.co_varnames[: code.co_argcount][::-1]
    variables |= dict(zip(optional, (function.__defaults__ or ())[::-1], strict=False))
    return [*variables.items(), *(function.__kwdefaults__ or {}).items()]


def _names_in(code: CodeType) -> list[str]:
    """Also those in its comprehensions and inner functions."""
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for constant in inner for name in _names_in(constant))]
