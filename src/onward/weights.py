"""A model's weights and training record, apart from the rest of a run: loading and exporting."""

import os
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError
from torch import nn

from onward.checkpoint import shards
from onward.checkpoint.contents import MODEL
from onward.checkpoint.layout import layout, layout_differences
from onward.checkpoint.manifest import MANIFEST
from onward.checkpoint.reader import Checkpoint
from onward.checkpoint.stats import RECORD_KEYS, TrainingStats
from onward.checkpoint.store import Store, locate
from onward.checkpoint.tensorfile import restore_dtype
from onward.checkpoint.weightsfile import WeightsFile, serialize_weights
from onward.distributed import is_sharded
from onward.distributed.shards import local
from onward.errors import CheckpointError, InputError, some, warn
from onward.files import replace_file
from onward.state.record import Record
from onward.torchutil.modules import bare_state, load_bare_state
from onward.torchutil.private import CHECKPOINTED_PART, COMPILED_PART

__all__ = ["Description", "describe", "export", "load_weights"]

Which = Literal["newest", "best", "average"]
PathLike = str | os.PathLike[str]


def load_weights(model: nn.Module, source: PathLike, which: Which = "newest") -> TrainingStats:
    """Load into `model` the weights of a run folder, a checkpoint, a safetensors file or a
    `torch.save` file, and return their training record."""
    current = bare_state(model)
    weights, stats = _read(Path(source).expanduser(), which, current)
    # Other tools save tied weights under one of their names only.
    tensors = model.state_dict(keep_vars=True).values()
    ties = {name: id(tensor) for name, tensor in zip(current, tensors, strict=True)}
    given = {ties[name]: weights[name] for name in current if name in weights}
    fitted = {}
    for name, target in current.items():
        if _is_record(name):
            fitted[name] = weights.get(name, target)
        elif ties[name] in given:
            fitted[name] = _fit(weights.get(name, given[ties[name]]), target)
    fitted |= {k: v for k, v in weights.items() if k not in current and not _is_record(k)}
    if problems := layout_differences(layout(fitted), layout(current), dtypes=False):
        raise CheckpointError(f"The weights in {source} don't fit the model: {some(problems)}.")
    load_bare_state(model, fitted)
    Record(model).set(stats)
    return stats


def export(source: PathLike, file: PathLike, which: Which = "newest") -> TrainingStats:
    """Write the weights of a run or a checkpoint, with their record, as one safetensors file."""
    file = Path(file)
    if (file.parent / MANIFEST).exists():
        raise InputError(f"{file} is inside a checkpoint, which must not change. Choose another.")
    weights, stats = _read(Path(source).expanduser(), which, {})
    replace_file(file, serialize_weights(weights, stats.to_metadata()))
    return stats


@dataclass(frozen=True)
class Description:
    """A training record, if there is one, and each tensor's dtype and shape."""

    stats: TrainingStats | None
    tensors: dict[str, tuple[str, list[int]]]


def describe(source: PathLike) -> Description:
    """What a safetensors file, a checkpoint or a run's newest holds, read from the headers."""
    path = Path(source)
    if path.is_dir():
        newest = [*Store(path).checkpoints().values()][-1:]
        if not newest and not (path / MANIFEST).exists():
            raise CheckpointError(f"{path} is neither a checkpoint nor a run folder with one.")
        checkpoint = Checkpoint(newest[0] if newest else path)
        entries = checkpoint.model_layout().items()
        return Description(checkpoint.record, {name: entry for name, entry in entries if entry})
    with _opened(path) as file:
        tensors = file.layout()
        buffers = {name: file.get_tensor(name) for name in tensors if _is_record(name)}
        return Description(_record_in(file.metadata() or {}) or _record_in(buffers), tensors)


def _is_record(name: str) -> bool:
    return name.rpartition(".")[2] in RECORD_KEYS


def _record_in(entries: Mapping[str, Any]) -> TrainingStats | None:
    """The outermost complete record among a state dict's or a header's entries."""
    for name in sorted((name for name in entries if name.endswith(RECORD_KEYS[0])), key=len):
        prefix = name.removesuffix(RECORD_KEYS[0])
        if all(prefix + key in entries for key in RECORD_KEYS):
            return TrainingStats.from_buffers({key: entries[prefix + key] for key in RECORD_KEYS})
    return None


def _fit(value: Any, target: Any) -> Any:
    if not isinstance(value, torch.Tensor) or not isinstance(target, torch.Tensor):
        return value
    value = restore_dtype(value, target.dtype)
    if value.dtype == torch.float4_e2m1fn_x2 and value.shape == (1,) and target.dim() == 0:
        value = value[0]  # A file can hold a pair of these only along a dimension.
    if is_sharded(target) and not is_sharded(value) and value.shape == target.shape:
        return shards.sharded_like(target, value.dtype, [([0] * value.dim(), local(value))])
    return value


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        yield WeightsFile(path)
    except FileNotFoundError:
        raise CheckpointError(f"{path} doesn't exist.") from None
    except (SafetensorError, OSError, ValueError, RuntimeError, LookupError, TypeError) as error:
        raise CheckpointError(f"{path} is not a sound safetensors file: {error}.") from error


def _read(path: Path, which: Which, like: Any) -> tuple[dict[str, Any], TrainingStats]:
    if which not in ("newest", "best", "average"):
        raise InputError(f'which must be "newest", "best" or "average", not {which!r}.')
    if not path.is_file():
        checkpoint = Checkpoint(locate(path, best=which == "best"))
        weights, saved = checkpoint.read(MODEL, like=like, borrow=True), checkpoint.sections()
        if which == "average" and "average" not in saved:
            raise CheckpointError(
                f"{checkpoint.path} has no averaged weights. A run keeps them when its "
                "TrainState is given average=WeightAverage(model)."
            )
        averaged = which == "average" or (which == "best" and _best_is_averaged(checkpoint))
        scored: dict[str, Any] = {}
        if "eval_weights" in saved:
            scored |= checkpoint.read("eval_weights", like=like, borrow=True)
        if averaged:
            scored |= _read_average(checkpoint, like)
        weights |= {k: value.to(weights[k].dtype) for k, value in scored.items() if k in weights}
        return weights, checkpoint.record
    if which != "newest":
        raise InputError(f"{path} is one set of weights. For the {which}, give the run folder.")
    if (path.parent / MANIFEST).exists():
        locate(path.parent)  # It has a checksum, so check it.
    with path.open("rb") as head:
        is_safetensors = head.read(9)[8:] == b"{"
    if not is_safetensors:
        return _read_torch_save(path)
    with _opened(path) as file:
        weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        stats = _record_in(file.metadata() or {}) or _record_in(weights)
    return weights, stats or TrainingStats()


def _read_average(checkpoint: Checkpoint, like: Mapping[str, Any]) -> dict[str, Any]:
    """Under the model's names. It is saved under those of the module that it was given."""
    if "average_names" in checkpoint.sections():
        names = checkpoint.read("average_names")
        own_like = {own: like[name] for name, own in names.items() if name in like}
        means = checkpoint.read("average", like=own_like, borrow=True)
        return {name: means[own] for name, own in names.items()}
    means = checkpoint.read("average", like=like, borrow=True)
    if checkpoint.manifest.format == 1:
        means = {k.replace(f"{CHECKPOINTED_PART}.", ""): mean for k, mean in means.items()}
        if unknown := sorted(means.keys() - checkpoint.model_layout().keys()):
            raise CheckpointError(
                f"The average in {checkpoint.path} has {some(unknown)}, which the model lacks, and "
                "format 1 doesn't say which part of the model it covers. Restore that checkpoint "
                "into the job's TrainState, call save_checkpoint(), and export the new one."
            )
    return dict(means)


def _best_is_averaged(checkpoint: Checkpoint) -> bool:
    """Whether the score that made this checkpoint the best was that of its weight average."""
    best, saved = checkpoint.manifest.best, checkpoint.sections()
    if "average" not in saved or best is None or best["metric"].startswith("train/"):
        return False
    if "average_is_scored" not in saved:
        warn(
            f"{checkpoint.path} has format 1, which doesn't say whether validation used the weight "
            "average, as it does by default. These are the weights that were trained. For the "
            "average, give that checkpoint with --weights average."
        )
    return bool(saved.get("average_is_scored"))


def _read_torch_save(path: Path) -> tuple[dict[str, Any], TrainingStats]:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError) as error:
        raise CheckpointError(
            f"{path} is neither a safetensors file nor a torch.save file of plain tensors. Onward "
            "reads with weights_only=True, so that a file can't run code. Where you trust the "
            'file, load it yourself and save {"model": model.state_dict()}.'
        ) from error
    nested = isinstance(saved, Mapping) and isinstance(saved.get("model"), Mapping)
    weights = saved["model"] if nested else saved
    if not isinstance(weights, Mapping) or not all(isinstance(name, str) for name in weights):
        raise CheckpointError(f'{path} holds neither a state dict nor a dict with "model".')
    # The file may come from a compiled or a DDP model.
    prefix = "module." if all(name.startswith("module.") for name in weights) else ""
    weights = {
        k.removeprefix(prefix).replace(f"{COMPILED_PART}.", ""): v for k, v in weights.items()
    }
    step = int(saved.get("step") or 0) if nested else 0
    return weights, _record_in(weights) or TrainingStats(iterations=step)
