"""Reading a recipe's own config keys, with errors that name the key."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf
from torch import nn

from onward.callbacks import CosineSchedule
from onward.checks import whole_number
from onward.errors import InputError


def setting(config: Any, key: str, wanted: str, fits: Callable[[Any], bool]) -> Any:
    if not fits(value := OmegaConf.select(config, key)):
        raise InputError(f"{key} must be {wanted}, not {value!r}.")
    return value


def whole(config: Any, key: str, least: int = 1) -> int:
    return whole_number(OmegaConf.select(config, key), key, least)


def number(config: Any, key: str, least: float = 0, below: float = math.inf) -> float:
    def fits(value: Any) -> bool:
        return type(value) in (int, float) and least <= value < below

    wanted = f"a number of at least {least}" + (f" and below {below}" if below < math.inf else "")
    return float(setting(config, key, wanted, fits))


def choice(config: Any, key: str, *choices: str) -> str:
    return str(setting(config, key, " or ".join(choices), lambda value: value in choices))


def flag(config: Any, key: str) -> bool | None:
    """None if the key is null, or is newer than a saved config."""
    value = setting(config, key, "true or false", lambda value: isinstance(value, bool | None))
    return None if value is None else bool(value)


def text(config: Any, key: str) -> str | None:
    value = OmegaConf.select(config, key)
    return None if value is None else str(value)


def path(config: Any, key: str) -> Path | None:
    value = text(config, key)
    return None if value is None else Path(value).expanduser()


def adamw(config: Any, model: nn.Module) -> torch.optim.AdamW:
    """The `optimizer` section. Weight decay is for matrices, not for gains and biases."""
    setting(
        config, "optimizer.betas", "two numbers", lambda v: OmegaConf.is_list(v) and len(v) == 2
    )
    first, second = (number(config, f"optimizer.betas.{index}", below=1) for index in (0, 1))
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in weights if weight.dim() >= 2]},
        {"params": [weight for weight in weights if weight.dim() < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(
        groups,
        lr=number(config, "optimizer.lr"),
        betas=(first, second),
        weight_decay=number(config, "optimizer.weight_decay"),
        # On a CPU, the fused kernel rounds a shard otherwise than the whole.
        fused=not (flag(config, "shard") and flag(config, "training.rank_invariant")),
    )


def cosine(config: Any) -> CosineSchedule:
    """The `schedule` section."""
    warmup = whole(config, "schedule.warmup_steps", least=0)
    return CosineSchedule(number(config, "schedule.min_lr"), warmup_steps=warmup)
