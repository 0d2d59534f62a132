"""Reading weights from a run, a checkpoint or a safetensors file."""

import os
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError

from onward.checkpoint.contents import MODEL
from onward.checkpoint.manifest import MANIFEST
from onward.checkpoint.reader import Checkpoint
from onward.checkpoint.stats import RECORD_KEYS, TrainingStats
from onward.checkpoint.store import locate
from onward.checkpoint.weightsfile import WeightsFile
from onward.errors import CheckpointError, InputError, some, warn
from onward.torchutil.private import CHECKPOINTED_PART, COMPILED_PART

Which = Literal["newest", "best", "average"]
PathLike = str | os.PathLike[str]


def is_record(name: str) -> bool:
    return name.rpartition(".")[2] in RECORD_KEYS


def record_in(entries: Mapping[str, Any]) -> TrainingStats | None:
    """The outermost complete record among a state dict's or a header's entries."""
    for name in sorted((name for name in entries if name.endswith(RECORD_KEYS[0])), key=len):
        prefix = name.removesuffix(RECORD_KEYS[0])
        if all(prefix + key in entries for key in RECORD_KEYS):
            return TrainingStats.from_buffers({key: entries[prefix + key] for key in RECORD_KEYS})
    return None


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        yield WeightsFile(path)
    except FileNotFoundError:
        raise CheckpointError(f"{path} doesn't exist.") from None
    except (SafetensorError, OSError, ValueError, RuntimeError, LookupError, TypeError) as error:
        raise CheckpointError(f"{path} is not a sound safetensors file: {error}.") from error


def read_weights(path: Path, which: Which, like: Any) -> tuple[dict[str, Any], TrainingStats]:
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
    with opened(path) as file:
        weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        stats = record_in(file.metadata() or {}) or record_in(weights)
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
    return weights, record_in(weights) or TrainingStats(iterations=step)
