"""Checking that weights fit a model, and putting them in the form of its own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from onward.checkpoint import shards
from onward.checkpoint.layout import layout, layout_differences
from onward.checkpoint.stats import is_record
from onward.checkpoint.tensorfile import restore_dtype
from onward.distributed import is_sharded
from onward.distributed.shards import local
from onward.errors import CheckpointError, some
from onward.torchutil.modules import bare_state


def fit_weights(model: nn.Module, weights: Mapping[str, Any], source: object) -> dict[str, Any]:
    """`weights` as `load_bare_state` takes them, or else an error. The model isn't changed."""
    current = bare_state(model)
    # Other tools save tied weights under one of their names only.
    tensors = model.state_dict(keep_vars=True).values()
    ties = {name: id(tensor) for name, tensor in zip(current, tensors, strict=True)}
    given = {ties[name]: weights[name] for name in current if name in weights}
    fitted = {}
    for name, target in current.items():
        if is_record(name):
            fitted[name] = weights.get(name, target)
        elif ties[name] in given:
            fitted[name] = fit_tensor(weights.get(name, given[ties[name]]), target)
    fitted |= {k: v for k, v in weights.items() if k not in current and not is_record(k)}
    if problems := layout_differences(layout(fitted), layout(current), dtypes=False):
        raise CheckpointError(f"The weights in {source} don't fit the model: {some(problems)}.")
    return fitted


def fit_tensor(value: Any, target: Any) -> Any:
    """`value` in the form of `target`: where that is sharded, this rank's part of it."""
    if not isinstance(value, torch.Tensor) or not isinstance(target, torch.Tensor):
        return value
    value = restore_dtype(value, target.dtype)
    if value.dtype == torch.float4_e2m1fn_x2 and value.shape == (1,) and target.dim() == 0:
        value = value[0]  # A file can hold a pair of these only along a dimension.
    if is_sharded(target) and not is_sharded(value) and value.shape == target.shape:
        return shards.sharded_like(target, value.dtype, [([0] * value.dim(), local(value))])
    return value
