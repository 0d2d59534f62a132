"""Writing a run's weights as one file, and describing such a file."""

from dataclasses import dataclass
from pathlib import Path

from onward.checkpoint.manifest import MANIFEST
from onward.checkpoint.reader import Checkpoint
from onward.checkpoint.stats import TrainingStats
from onward.checkpoint.store import Store
from onward.checkpoint.weightsfile import serialize_weights
from onward.errors import CheckpointError, InputError
from onward.files import replace_file
from onward.weights.sources import PathLike, Which, is_record, opened, read_weights, record_in


def export(source: PathLike, file: PathLike, which: Which = "newest") -> TrainingStats:
    """Write the weights of a run or a checkpoint, with their record, as one safetensors file."""
    file = Path(file)
    if (file.parent / MANIFEST).exists():
        raise InputError(f"{file} is inside a checkpoint, which must not change. Choose another.")
    weights, stats = read_weights(Path(source).expanduser(), which, {})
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
    with opened(path) as file:
        tensors = file.layout()
        buffers = {name: file.get_tensor(name) for name in tensors if is_record(name)}
        return Description(record_in(file.metadata() or {}) or record_in(buffers), tensors)
