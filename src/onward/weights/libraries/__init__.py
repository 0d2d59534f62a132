"""The checkpoints of Lightning, transformers and peft: reading them, and matching their names."""

from pathlib import Path

from onward.checkpoint.store import Store, is_checkpoint
from onward.weights.libraries import huggingface, lightning
from onward.weights.libraries.names import Match, match_names
from onward.weights.libraries.saved import Foreign

__all__ = ["Foreign", "Match", "is_foreign", "match_names", "read_foreign"]


def is_foreign(path: Path) -> bool:
    """Whether `path` is what Lightning, transformers or peft saved."""
    folder = path.parent if path.is_file() else path
    # Onward's checkpoints have a model.safetensors too, and a run folder may have an export.
    if is_checkpoint(folder) or Store.at(path).checkpoints():
        return False
    return huggingface.recognises(path) or lightning.recognises(path)


def read_foreign(path: Path, *, training: bool = False) -> Foreign:
    """With `training`, read what is needed to go on training, and refuse a path that lacks it."""
    library = huggingface if huggingface.recognises(path) else lightning
    foreign: Foreign = library.read(path, training=training)
    return foreign
