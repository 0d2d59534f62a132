"""Reading weights from a run, a checkpoint, a file, or what another library saved."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

from onward.checkpoint.contents import MODEL
from onward.checkpoint.manifest import MANIFEST
from onward.checkpoint.reader import Checkpoint
from onward.checkpoint.shared_check import locate_together
from onward.checkpoint.stats import TrainingStats
from onward.checkpoint.store import locate
from onward.distributed import World
from onward.errors import CheckpointError, InputError, some, warn
from onward.storage.copies import Needs
from onward.torchutil.private import CHECKPOINTED_PART
from onward.weights.files import read_file
from onward.weights.libraries import is_foreign, read_foreign
from onward.weights.pickles import has_unread, not_plain

Which = Literal["newest", "best", "average"]
ONLY_WEIGHTS = Needs(weights_only=True, foreign=True)
"""What to fetch of a source in object storage."""


def check_which(which: Which) -> None:
    if which not in get_args(Which):
        raise InputError(f'which must be "newest", "best" or "average", not {which!r}.')


def read_weights(
    path: Path, which: Which, like: Mapping[str, Any], world: World | None = None
) -> tuple[dict[str, Any], TrainingStats]:
    """Of a tensor that is sharded in the state dict `like`, a checkpoint gives this rank's part.
    The ranks of a `world` all call this, and share the check of a checkpoint."""
    check_which(which)
    if is_foreign(path):
        return _read_foreign(path, which)
    find = locate if world is None else partial(locate_together, world=world)
    if not path.is_file():
        checkpoint = Checkpoint(find(path, best=which == "best"))
        return _read_checkpoint(checkpoint, which, like), checkpoint.record
    if which != "newest":
        raise InputError(f"{path} is one set of weights. For the {which}, give the run folder.")
    if (path.parent / MANIFEST).exists():
        find(path.parent)  # The file has a checksum, so check it.
    return read_file(path)


def _read_foreign(path: Path, which: Which) -> tuple[dict[str, Any], TrainingStats]:
    if which != "newest":
        raise InputError(
            f"{path} is not a run of Onward's, so it has no {which} weights to choose. "
            "Give the checkpoint that you mean."
        )
    foreign = read_foreign(path)
    if has_unread(foreign.weights):
        raise not_plain(foreign.path)
    return foreign.weights, foreign.stats


def _read_checkpoint(
    checkpoint: Checkpoint, which: Which, like: Mapping[str, Any]
) -> dict[str, Any]:
    weights: dict[str, Any] = checkpoint.read(MODEL, like=like, borrow=True)
    saved = checkpoint.sections()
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
    return weights


def _read_average(checkpoint: Checkpoint, like: Mapping[str, Any]) -> dict[str, Any]:
    """The average under the model's names. It is saved under those of the averaged module."""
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
