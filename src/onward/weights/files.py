"""Reading one file of weights, and the training record in it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from onward.checkpoint.stats import RECORD_KEYS, TrainingStats
from onward.checkpoint.weightsfile import WeightsFile
from onward.errors import CheckpointError
from onward.torchutil.private import CHECKPOINTED_PART, COMPILED_PART
from onward.weights.pickles import Unread, has_unread, not_plain, read_pickle


def record_in(entries: Mapping[str, Any]) -> TrainingStats | None:
    """The outermost complete record among a state dict's or a header's entries."""
    for name in sorted((name for name in entries if name.endswith(RECORD_KEYS[0])), key=len):
        prefix = name.removesuffix(RECORD_KEYS[0])
        if all(prefix + key in entries for key in RECORD_KEYS):
            return TrainingStats.from_buffers({key: entries[prefix + key] for key in RECORD_KEYS})
    return None


def without_wrappers(name: str) -> str:
    """A saved name, less what torch.compile and checkpoint_wrapper have added to it."""
    return name.replace(f"{COMPILED_PART}.", "").replace(f"{CHECKPOINTED_PART}.", "")


def is_safetensors(path: Path) -> bool:
    """Such a file begins with the length of its header, in 8 bytes, and then a JSON object."""
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


@contextmanager
def opened(path: Path) -> Iterator[WeightsFile]:
    """A safetensors file. What goes wrong in reading it becomes a CheckpointError."""
    try:
        yield WeightsFile(path)
    except FileNotFoundError:
        raise CheckpointError(f"{path} doesn't exist.") from None
    except (SafetensorError, OSError, ValueError, RuntimeError, LookupError, TypeError) as error:
        raise CheckpointError(f"{path} is not a sound safetensors file: {error}.") from error


def read_file(path: Path) -> tuple[dict[str, Any], TrainingStats]:
    """The weights and the record of a safetensors file or a `torch.save` file."""
    if not is_safetensors(path):
        return _read_torch_save(path)
    with opened(path) as file:
        weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        stats = record_in(file.metadata()) or record_in(weights)
    return weights, stats or TrainingStats()


def _read_torch_save(path: Path) -> tuple[dict[str, Any], TrainingStats]:
    saved = read_pickle(path)
    nested = isinstance(saved, Mapping) and isinstance(saved.get("model"), Mapping)
    weights, step = (saved["model"], saved.get("step") or 0) if nested else (saved, 0)
    if has_unread(weights) or isinstance(step, Unread):
        raise not_plain(path)
    if not isinstance(weights, Mapping) or not all(isinstance(name, str) for name in weights):
        raise CheckpointError(f'{path} holds neither a state dict nor a dict with "model".')
    # The file may come from a compiled or a DDP model.
    prefix = "module." if all(name.startswith("module.") for name in weights) else ""
    weights = {without_wrappers(k.removeprefix(prefix)): v for k, v in weights.items()}
    return weights, record_in(weights) or TrainingStats(iterations=int(step))
