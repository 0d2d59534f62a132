"""Reading a Lightning checkpoint. Lightning itself isn't needed."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor

from onward.checkpoint.stats import TrainingStats
from onward.errors import CheckpointError, some
from onward.weights.files import record_in, without_wrappers
from onward.weights.libraries.saved import USE_INIT_FROM, Foreign, checked_optimizer, checked_step
from onward.weights.pickles import is_archive, read_pickle

_VERSION = "pytorch-lightning_version"
_SUFFIX = ".ckpt"
_USUAL_KEYS = {
    _VERSION,
    *("state_dict", "global_step", "epoch", "loops", "callbacks"),
    *("optimizer_states", "lr_schedulers", "current_model_state", "averaging_state"),
}


def recognises(path: Path) -> bool:
    if path.is_dir():
        return path.suffix == _SUFFIX or bool(_files_in(path))
    try:
        return path.is_file() and is_archive(path) and _is_checkpoint(read_pickle(path))
    except (CheckpointError, PermissionError):
        return path.suffix == _SUFFIX  # Reading it will say what is wrong.


def _is_checkpoint(saved: Any) -> bool:
    """Published checkpoints have often lost all but their "state_dict"."""
    if not isinstance(_at(saved, "state_dict"), Mapping):
        return False
    return _VERSION in saved or not isinstance(saved.get("model"), Mapping)


def _files_in(folder: Path) -> list[Path]:
    return sorted(chain(folder.glob(f"*{_SUFFIX}"), folder.glob(f"checkpoints/*{_SUFFIX}")))


def read(path: Path, *, training: bool) -> Foreign:
    if path.is_dir():
        raise _not_one_file(path)
    saved = read_pickle(path)
    weights = _at(saved, "state_dict")
    left_behind = _left_behind(saved) if training else []
    # The WeightAveraging callback puts its average in the usual place, and the trained ones here.
    if training and (trained := _at(saved, "current_model_state")) is not None:
        weights = trained
        left_behind.append("the average of the weights")
    if not isinstance(weights, Mapping) or not all(isinstance(name, str) for name in weights):
        raise CheckpointError(f"{path} has no state dict where Lightning keeps it.")
    weights = {without_wrappers(name): value for name, value in weights.items()}
    optimizers = found if isinstance(found := saved.get("optimizer_states"), list) else []
    if training:
        if not optimizers:
            raise CheckpointError(
                f"{path} has no optimizer's state, as with save_weights_only=True, so a run can't "
                f"go on from it. {USE_INIT_FROM}"
            )
        optimizers = [checked_optimizer(optimizer, path) for optimizer in optimizers]
    return Foreign(
        path,
        "Lightning",
        weights,
        _step(saved, optimizers, path),
        record_in(weights) or TrainingStats(),
        optimizers,
        has_scheduler=bool(saved.get("lr_schedulers")),
        left_behind=left_behind,
    )


def _not_one_file(folder: Path) -> CheckpointError:
    if files := _files_in(folder):
        names = some(file.relative_to(folder) for file in files)
        return CheckpointError(
            f"{folder} holds Lightning's checkpoints. Give one of them: {names}."
        )
    return CheckpointError(
        f"{folder} is a folder, as Lightning writes with sharded FSDP or DeepSpeed. Make one file "
        "of it first, with `python -m lightning.pytorch.utilities.consolidate_checkpoint` or with "
        "Lightning's convert_zero_checkpoint_to_fp32_state_dict."
    )


def _step(saved: Mapping[str, Any], optimizers: list[Any], path: Path) -> int:
    """`global_step` adds up the updates of all the optimizers, where Onward's step is one round."""
    updates = checked_step(saved.get("global_step", 0), path)
    if len(optimizers) == 1:
        return updates
    batches = _at(saved, "loops", "fit_loop", "epoch_loop.batch_progress", "total", "processed")
    if not isinstance(batches, int) or batches <= 0:
        return updates // max(len(optimizers), 1)
    if not optimizers or updates == batches * len(optimizers):
        return min(updates, batches)
    # Some batches made no update, or the optimizers didn't take equal turns.
    if all(counts := [_updates_of(optimizer) for optimizer in optimizers]):
        return min(max(counts), batches)
    return batches if updates > batches else updates // len(optimizers)


def _updates_of(optimizer: Any) -> int:
    """By the optimizer's own count, or 0 if it keeps none."""
    state = _at(optimizer, "state")
    counts = [_at(state, key, "step") for key in state] if isinstance(state, Mapping) else []
    return max((int(count) for count in counts if isinstance(count, int | Tensor)), default=0)


def _left_behind(saved: Any) -> list[str]:
    phrases = ["the data position and the random generators", "the log"]
    if isinstance(callbacks := _at(saved, "callbacks"), Mapping) and callbacks:
        # A key is the class's name, and then its settings in braces.
        names = dict.fromkeys(key.partition("{")[0] for key in callbacks if isinstance(key, str))
        phrases.append(f"the state of Lightning's callbacks ({some(names)})")
    others = []
    for key, value in saved.items() if isinstance(saved, Mapping) else ():
        if _at(value, "growth_factor") is not None:
            phrases.append("the loss scale")
        elif key not in _USUAL_KEYS and "hparams" not in str(key) and "hyper_par" not in str(key):
            others.append(key)
    return [*phrases, f"what was saved as {some(others)}"] if others else phrases


def _at(tree: Any, *keys: Any) -> Any:
    for key in keys:
        tree = tree.get(key) if isinstance(tree, Mapping) else None
    return tree
