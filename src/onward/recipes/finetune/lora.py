"""Low-rank adapters, through peft."""

import re
from typing import Any

from omegaconf import OmegaConf

from onward.errors import InputError, needs_extra, suggest
from onward.recipes.language import settings


def add_adapter(config: Any, model: Any) -> Any:
    """Freeze `model` and put the adapter of the `lora` section into it.

    Returns peft's wrapper, which is only for saving: its `forward` hides the model's options.
    """
    with needs_extra("recipes"):
        from peft import LoraConfig, get_peft_model

    def are_names(value: Any) -> bool:
        names = value if OmegaConf.is_list(value) else [value]
        return len(names) > 0 and all(isinstance(name, str) for name in names)

    rank = settings.whole(config, "lora.rank")
    alpha = 2 * rank if config.lora.alpha is None else settings.whole(config, "lora.alpha")
    modules = settings.setting(config, "lora.modules", "all-linear or a list of names", are_names)
    if modules != "all-linear":
        modules = [modules] if isinstance(modules, str) else [*modules]
        _check_names(modules, model)
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,
        lora_dropout=settings.number(config, "lora.dropout", below=1),
        target_modules=modules,
        # GPT-2's layers keep their weights transposed.
        fan_in_fan_out=any(type(part).__name__ == "Conv1D" for part in model.modules()),
    )
    try:
        wrapper = get_peft_model(model, lora, revision=settings.text(config, "model.revision"))
    except ValueError as error:
        cause = re.sub(r"(?s)\(.*\) (?=is not supported)", " ", str(error)).partition(". ")[0]
        raise InputError(f"lora.modules: {cause}. Name linear layers.") from None
    # peft keeps them in a set, whose order in adapter_config.json would vary from start to start.
    used: Any = wrapper.peft_config["default"]
    used.target_modules = sorted(used.target_modules)
    return wrapper


def turn_dropout_on(model: Any) -> None:
    """The adapter's own, whatever the mode of the layers around it."""
    for name, part in model.named_modules():
        if name.endswith(".lora_dropout"):
            part.train()


def _check_names(wanted: list[str], model: Any) -> None:
    """peft passes over a name that nothing has, as long as another one fits."""
    names = [f".{name}" for name, _ in model.named_modules()]
    for name in wanted:
        if not any(known.endswith(f".{name}") for known in names):
            endings = sorted({known.rpartition(".")[2] for known in names if known[-1].isalpha()})
            raise InputError(f"lora.modules: the model has no {name!r}. {suggest(name, endings)}")
