"""Making the objects that a config names by `_target_`."""

import inspect
from collections.abc import Mapping
from importlib import import_module
from traceback import walk_tb
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig, ListConfig

from onward.errors import InputError, OnwardError, suggest

_HYDRA_KEYS = ("_target_", "_args_", "_partial_", "_recursive_", "_convert_")


def make(section: Any, key: str, *args: Any, **options: Any) -> Any:
    """Call the section's target with `args` and the section's keys."""
    target = target_of(section, key)
    _check(section, key, len(args), partial="_partial_" in options)
    try:
        if args:  # Handed over after Hydra is done, or it would try to convert them.
            return instantiate(section, _convert_="all", _partial_=True)(*args)
        return instantiate(section, _convert_="all", **options)
    except InstantiationException as error:
        if error.__cause__ is None:
            raise InputError(f"{key}: {error}") from None
        cause = error.__cause__
    except Exception as error:
        cause = error
    # Where none of the user's code ran, the mistake is in the config.
    by_torch = (getattr(target, "__module__", None) or "").startswith("torch.")
    if by_torch and not isinstance(cause, OnwardError) and _only_libraries_ran(cause):
        raise InputError(f"{key}: {section['_target_']} refuses its arguments: {cause}") from None
    raise cause  # The user's own error, with its own traceback.


def _only_libraries_ran(error: BaseException) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    return all(name.partition(".")[0] in ("torch", "hydra", "onward") for name in modules)


def _check(node: Any, key: str, given: int = 0, *, partial: bool = False) -> None:
    """Find every target under `node`, and hold the keys beside it against its signature."""
    if isinstance(node, ListConfig):
        for index, item in enumerate(node):
            _check(item, f"{key}.{index}")
    if not isinstance(node, Mapping):
        return
    if "_target_" in node:
        _check_arguments(node, key, given, partial or node.get("_partial_", False))
    if node.get("_recursive_", True):
        for name, child in node.items():
            _check(child, f"{key}.{name}")


def _check_arguments(section: Mapping[Any, Any], key: str, given: int, partial: bool) -> None:
    target = target_of(section, key)
    try:
        signature = inspect.signature(target)
    except (TypeError, ValueError):
        return
    names, parameters = [str(n) for n in section if n not in _HYDRA_KEYS], signature.parameters
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in names:
            if name not in parameters:
                raise InputError(f"{key} has no key {name!r}. {suggest(name, parameters)}")
    bind = signature.bind_partial if partial else signature.bind
    try:
        bind(*range(given + len(section.get("_args_", ()))), **dict.fromkeys(names))
    except TypeError as error:
        raise InputError(f"{key} doesn't fit {section['_target_']}: {error}.") from None


def several(section: Any) -> dict[str, DictConfig] | None:
    """The entries of a section that holds several `_target_`s, in a list or under names."""
    if isinstance(section, ListConfig):
        section = {str(place): entry for place, entry in enumerate(section)}
    elif not isinstance(section, DictConfig) or "_target_" in section:
        return None
    entries = {str(name): entry for name, entry in section.items() if entry is not None}
    return entries if entries and all(isinstance(e, DictConfig) for e in entries.values()) else None


def target_of(section: Any, key: str) -> Any:
    if not isinstance(section, Mapping) or "_target_" not in section:
        raise InputError(f"{key} needs `_target_: module.name`, but it is {section!r}.")
    return find(section["_target_"], key)


def find(dotted: Any, key: str) -> Any:
    """Import the function or class that `dotted` names, for the config's `key`.

    Unlike Hydra's search, this tells a wrong name from an error inside the user's module.
    """
    parts = str(dotted).split(".")
    if len(parts) < 2 or not all(part.isidentifier() for part in parts[1:]) or not parts[0]:
        raise InputError(f"{key} must name a function or a class as module.name, not {dotted!r}.")
    found: Any = None
    for length, part in enumerate(parts, 1):
        path = ".".join(parts[:length])
        if found is not None and hasattr(found, part):
            found = getattr(found, part)
            continue
        try:
            found = import_module(path)
        except ModuleNotFoundError as error:
            if not f"{path}.".startswith(f"{error.name}."):
                raise
            names = [name for name in dir(found) if not name.startswith("_")]
            hint = suggest(part, names) if found else "Put it beside the YAML file, or install it."
            raise InputError(f"{key}: there is no {path!r}. {hint}") from None
    if not callable(found):
        raise InputError(f"{key}: {dotted} is a {type(found).__name__}, not a function or a class.")
    return found
