"""Undoing what transformers and peft do to a model's names when they save it.

The rules differ by architecture and by version, so the library that built the model is asked.
"""

import copy
import re
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from onward.errors import CheckpointError, some
from onward.torchutil.modules import bare_name, bare_state
from onward.weights.libraries.saved import Foreign

# With another value of one of these, the same tensors would mean another model.
_ADAPTER_SETTINGS = ("peft_type", "r", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora")
_PEFT_PREFIX = "base_model.model."


def pretrained_parts(model: nn.Module) -> dict[str, Any]:
    """The outermost of transformers' models within `model`, by the prefix of their names."""
    # Whoever has such a model has imported this module.
    library = sys.modules.get("transformers.modeling_utils")
    parts: dict[str, Any] = {}
    if library is not None:
        for name, module in model.named_modules():
            prefix = _prefix(model, name)
            if isinstance(module, library.PreTrainedModel) and not prefix.startswith(tuple(parts)):
                parts[prefix] = module
    return parts


def _prefix(model: nn.Module, name: str) -> str:
    return f"{bare_name(model, name)}.".removeprefix(".")


def is_obsolete(name: str, parts: Mapping[str, Any]) -> bool:
    """Whether from_pretrained would pass over an entry that the model doesn't have. Older versions
    saved constants, such as attention's masks, that are now computed."""
    for prefix, part in parts.items():
        declared = getattr(part, "_keys_to_ignore_on_load_unexpected", None) or ()
        patterns = (*declared, r"(^|\.)(position_ids|rotary_emb\.inv_freq|masked_bias)$")
        if name.startswith(prefix) and any(re.search(p, name[len(prefix) :]) for p in patterns):
            return True
    return False


def never_saved(parts: Mapping[str, Any]) -> set[str]:
    return {
        prefix + name
        for prefix, part in parts.items()
        for name in getattr(part, "_keys_to_ignore_on_save", None) or ()
    }


def as_in_memory(foreign: Foreign, part: Any) -> dict[str, Any]:
    """transformers 5 saves many models in the layout of version 4, with other names, and with
    tensors split that are now one, such as those of a mixture's experts."""
    if "transformers.core_model_loading" not in sys.modules:  # Version 4 saves what it holds.
        return foreign.weights
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules, own = get_model_conversion_mapping(part), bare_state(part)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    base = f"{part.base_model_prefix}."
    # The base model of a saved head keeps its prefix, which tells the two apart.
    headless = part.base_model is part and any(name.startswith(base) for name in foreign.weights)
    kept = base if headless else ""
    weights, pending = {}, {}
    for saved in sorted(foreign.weights, key=loading.dot_natural_key):  # Expert 2 before 10.
        name, pattern = loading.rename_source_key(
            saved, renamings, converters, part.base_model_prefix, own
        )
        if name not in own:
            weights[saved] = foreign.weights[saved]
        elif pattern is None:
            weights[kept + name] = foreign.weights[saved]
        else:
            if name not in pending:
                pending[name] = copy.deepcopy(by_pattern[pattern])
            pending[name].add_tensor(name, saved, pattern, foreign.weights[saved])
    for name, converter in pending.items():
        try:
            converted = converter.convert(name, model=part, config=part.config)
        except (RuntimeError, ValueError, LookupError) as error:
            raise CheckpointError(
                f"The weights in {foreign.path} don't fit the model: transformers can't make "
                f"{name} from them ({error})."
            ) from error
        for key, value in converted.items():
            weights[kept + key] = value[0] if isinstance(value, list) else value
    return weights


def adapter_names(foreign: Foreign, model: nn.Module) -> dict[str, str]:
    """The model's name for each entry of a saved adapter, which lacks the adapter's own name."""
    holders = ((name, m) for name, m in model.named_modules() if hasattr(m, "peft_config"))
    place, holder = next(holders, ("", None))
    if holder is None:
        raise CheckpointError(
            f"{foreign.path} holds a peft adapter, without the weights of its base model, and the "
            "model has no adapter. Load the base model, and wrap it with peft's get_peft_model."
        )
    from peft import get_peft_model_state_dict

    adapter = _matching_adapter(foreign, holder)
    # Placeholders, because peft would gather sharded tensors.
    own = {name: _placeholder(value) for name, value in bare_state(holder).items()}
    by_identity = {id(value): name for name, value in own.items()}
    as_saved = get_peft_model_state_dict(holder, own, adapter, save_embedding_layers=False)
    if not all(id(value) in by_identity for value in as_saved.values()):
        raise CheckpointError(
            f"{foreign.path} holds a kind of peft adapter whose tensors are changed on saving. "
            "Load it with peft's PeftModel.from_pretrained(..., is_trainable=True) instead."
        )
    wanted = {key.removeprefix(_PEFT_PREFIX): by_identity[id(it)] for key, it in as_saved.items()}
    given = {key.removeprefix(_PEFT_PREFIX): key for key in foreign.weights}
    if missing := [key for key in wanted if key not in given]:
        raise CheckpointError(
            f"The adapter in {foreign.path} doesn't fit the model's: it lacks {some(missing)}."
        )
    # The file may also have embeddings of the base model.
    known = {name.removeprefix(_PEFT_PREFIX): name for name in own} | wanted
    return {key: _prefix(model, place) + known.get(short, key) for short, key in given.items()}


def _placeholder(value: Any) -> Any:
    return torch.empty(value.shape, device="meta") if isinstance(value, torch.Tensor) else value


def _matching_adapter(foreign: Foreign, holder: Any) -> str:
    configs, saved = holder.peft_config, foreign.adapter or {}
    # peft saves an adapter in a folder of its name, unless that is "default".
    names = [name for name in (foreign.path.name, "default") if name in configs]
    if not names and len(configs) > 1:
        raise CheckpointError(
            f"The model has the adapters {some(configs)}, and {foreign.path} doesn't say which of "
            "them it is. Give its folder the adapter's name."
        )
    name: str = (names or [*configs])[0]
    now = configs[name].to_dict()
    if differences := [
        f"{key} was {saved[key]!r} but is now {getattr(now[key], 'value', now[key])!r}"
        for key in _ADAPTER_SETTINGS
        if key in saved and key in now and (saved[key] or None) != (now[key] or None)
    ]:
        raise CheckpointError(
            f"The adapter in {foreign.path} doesn't fit the model's: {some(differences)}."
        )
    return name
