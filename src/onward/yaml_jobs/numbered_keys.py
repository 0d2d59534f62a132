"""Overrides of mappings whose keys are numbers: `grad_agg_schedule`, and a mixture's stages.

Hydra takes each part of a key for text, so it can't reach their entries. It would also merge a new
mapping into the old one, and so could never shorten or clear it.
"""

import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from onward.checks import by_whole_numbers
from onward.errors import InputError, some

_RAMP = "training.grad_agg_schedule"


def numbered_mapping(override: str, job: dict[str, Any]) -> str | None:
    """The key of the mapping that `override` changes, if that is numbered."""
    parts = override.partition("=")[0].lstrip("+~").split(".")
    if ".".join(parts[:2]) == _RAMP:
        return _RAMP
    section: Any = job
    for depth, part in enumerate(parts[:-1], 1):
        section = section.get(part) if isinstance(section, dict) else None
        if isinstance(section, dict) and section and all(type(key) is int for key in section):
            return ".".join(parts[:depth]) if re.fullmatch("[0-9]+", parts[depth]) else None
    return None


def change_numbered(config: DictConfig, key: str, override: str) -> None:
    """`KEY={...}` replaces the mapping, `+KEY={...}` adds to it, and `KEY.NUMBER=...` sets one
    entry, or a part of one. `~` or null removes either."""
    try:
        parsed = OverridesParser.create().parse_override(override)
    except HydraException:
        raise InputError(f"Could not read the override {override!r}.") from None
    value, a_key = None if parsed.is_delete() else parsed.value(), f"A key of {key}"
    before: Any = OmegaConf.to_container(OmegaConf.select(config, key))
    mapping: dict[Any, Any] = by_whole_numbers(before, a_key)
    if parsed.key_or_group != key:
        entry, _, inner = parsed.key_or_group.removeprefix(f"{key}.").partition(".")
        [number] = by_whole_numbers({entry: value}, a_key)
        holder, name = (mapping.setdefault(number, {}), inner) if inner else (mapping, number)
        if not isinstance(holder, dict):
            raise InputError(f"{key}.{number} is {holder!r}, which has no {inner!r}.")
        if value is not None:
            holder[name] = value
        elif holder.pop(name, None) is None:
            raise InputError(f"{key} has no {name} to remove. It has {some(holder) or 'none'}.")
    elif isinstance(value, dict | None):
        adds = parsed.is_add() or parsed.is_force_add()
        mapping = (mapping if adds else {}) | by_whole_numbers(value or {}, a_key)
    else:
        raise InputError(f"{key} must be batches by step, such as {{1000: 8}}, not {value!r}.")
    OmegaConf.update(config, key, dict(sorted(mapping.items())), merge=False)
