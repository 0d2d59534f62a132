"""Going on from a checkpoint of Lightning or of transformers' Trainer, for a fork."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from onward.checkpoint.codec import dtype_name
from onward.errors import some
from onward.state import optimizer_state
from onward.state.inventory import Inventory
from onward.state.train_state import TrainState
from onward.torchutil.modules import bare_state, load_bare_state
from onward.torchutil.optimizers import by_name
from onward.weights.fitting import fit_weights
from onward.weights.libraries import Match, is_foreign, match_names, read_foreign
from onward.weights.libraries.optimizers import convert_optimizers

__all__ = ["TakenOver", "is_foreign", "take_over"]


@dataclass(frozen=True)
class TakenOver:
    step: int
    left_behind: list[str]
    """What the checkpoint's run had and this one hasn't, such as "the loss scale"."""
    changes: list[str]
    """What the script has built differently, such as "lr from 0.01 to 0.001"."""


def take_over(state: TrainState, path: Path) -> TakenOver:
    """Give a freshly built `state` the weights, the optimizer's state, the step and the record.

    The hyperparameters and the schedulers stay as they were built. Every rank calls this, and each
    reads the files itself. What doesn't fit is refused before anything in `state` is changed.
    """
    foreign = read_foreign(path, training=True)
    match = match_names(foreign, state.model)
    weights = fit_weights(state.model, match.weights, foreign.path)
    converted = convert_optimizers(foreign, match, state)
    changes = [*_changed_dtypes(match, state), *converted.changes]

    load_bare_state(state.model, weights)
    for name, optimizer in by_name(state.optimizer).items():
        optimizer_state.load(Inventory(state), optimizer, converted.state_dicts[name])
    state.step = foreign.step
    state.record.set(foreign.stats)

    outside = [f"what lies outside the model ({some(match.outside)})"] if match.outside else []
    return TakenOver(foreign.step, foreign.left_behind + outside + converted.left_behind, changes)


def _changed_dtypes(match: Match, state: TrainState) -> list[str]:
    pairs = ((match.weights[name], now) for name, now in bare_state(state.model).items())
    phrases = (
        f"the weights from {dtype_name(saved.dtype)} to {dtype_name(now.dtype)}"
        for saved, now in pairs
        if isinstance(saved, Tensor) and saved.dtype != now.dtype
    )
    return [*dict.fromkeys(phrases)]
