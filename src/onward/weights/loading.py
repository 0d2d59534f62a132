"""Loading weights into a model."""

from pathlib import Path

from torch import nn

from onward.checkpoint.stats import TrainingStats
from onward.distributed import World
from onward.errors import some, warn
from onward.location import Given
from onward.state.record import Record
from onward.storage.copies import local_copy
from onward.torchutil.modules import bare_state, load_bare_state
from onward.weights.fitting import fit_weights
from onward.weights.libraries import is_foreign, match_names, read_foreign
from onward.weights.partial import completed
from onward.weights.sources import ONLY_WEIGHTS, Which, read_weights


def load_weights(model: nn.Module, source: Given, which: Which = "newest") -> TrainingStats:
    """Load saved weights into `model`, and return their training record.

    Weights that don't fit the model raise a `CheckpointError`.

    Args:
        model: the module to load into. It may be compiled or sharded.
        source: the path or URL of a run folder, a checkpoint, a safetensors file, a `torch.save`
            file, or what Lightning, transformers or peft saved.
        which: the "newest" weights, the "best" of the run, or their "average".
    """
    with local_copy(source, ONLY_WEIGHTS) as path:
        return _load(model, path, which, None)


def load_weights_together(model: nn.Module, source: Given) -> TrainingStats:
    """`load_weights` on every rank at once. Each checks only its share of a checkpoint's files."""
    with local_copy(source, ONLY_WEIGHTS) as path:
        return _load(model, path, "newest", World.on_host())


def _load(model: nn.Module, path: Path, which: Which, world: World | None) -> TrainingStats:
    if which == "newest" and is_foreign(path):
        foreign = read_foreign(path)
        match = match_names(foreign, model)
        fitted, stats = fit_weights(model, match.weights, foreign.path), foreign.stats
        if match.doubtful:
            warn(f"{foreign.path} also has {some(match.doubtful)}, which the model lacks.")
    else:
        weights, stats = read_weights(path, which, current := bare_state(model), world)
        fitted = fit_weights(model, completed(path, weights, current), path)
    load_bare_state(model, fitted)
    Record(model).set(stats)
    return stats
