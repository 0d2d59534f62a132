"""Loading weights into a model."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from onward.checkpoint import shards
from onward.checkpoint.layout import layout, layout_differences
from onward.checkpoint.stats import TrainingStats
from onward.checkpoint.tensorfile import restore_dtype
from onward.distributed import is_sharded
from onward.distributed.shards import local
from onward.errors import CheckpointError, some
from onward.state.record import Record
from onward.torchutil.modules import bare_state, load_bare_state
from onward.weights.partial import completed
from onward.weights.sources import PathLike, Which, is_record, read_weights


def load_weights(model: nn.Module, source: PathLike, which: Which = "newest") -> TrainingStats:
    """Load into `model` the weights of a run folder, a checkpoint, a safetensors file or a
    `torch.save` file, and return their training record."""
    current = bare_state(model)
    weights, stats = read_weights(Path(source).expanduser(), which, current)
    weights = completed(Path(source).expanduser(), weights, current)
    # Other tools save tied weights under one of their names only.
    tensors = model.state_dict(keep_vars=True).values()
    ties = {name: id(tensor) for name, tensor in zip(current, tensors, strict=True)}
    given = {ties[name]: weights[name] for name in current if name in weights}
    fitted = {}
    for name, target in current.items():
        if is_record(name):
            fitted[name] = weights.get(name, target)
        elif ties[name] in given:
            fitted[name] = _fit(weights.get(name, given[ties[name]]), target)
    fitted |= {k: v for k, v in weights.items() if k not in current and not is_record(k)}
    if problems := layout_differences(layout(fitted), layout(current), dtypes=False):
        raise CheckpointError(f"The weights in {source} don't fit the model: {some(problems)}.")
    load_bare_state(model, fitted)
    Record(model).set(stats)
    return stats


def _fit(value: Any, target: Any) -> Any:
    if not isinstance(value, torch.Tensor) or not isinstance(target, torch.Tensor):
        return value
    value = restore_dtype(value, target.dtype)
    if value.dtype == torch.float4_e2m1fn_x2 and value.shape == (1,) and target.dim() == 0:
        value = value[0]  # A file can hold a pair of these only along a dimension.
    if is_sharded(target) and not is_sharded(value) and value.shape == target.shape:
        return shards.sharded_like(target, value.dtype, [([0] * value.dim(), local(value))])
    return value
