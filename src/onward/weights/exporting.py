"""Writing a run's weights as one file, and describing such a file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onward.checkpoint import frozen_files
from onward.checkpoint.contents import EXTRAS, MODEL
from onward.checkpoint.fingerprints import fingerprint
from onward.checkpoint.manifest import MANIFEST
from onward.checkpoint.reader import Checkpoint
from onward.checkpoint.stats import TrainingStats, is_record
from onward.checkpoint.store import Store, locate
from onward.checkpoint.weightsfile import serialize_weights
from onward.errors import CheckpointError, InputError, shown
from onward.files import replace_file
from onward.location import Given, Location, as_location
from onward.storage.copies import Needs, local_copy, written_to
from onward.weights.files import opened, record_in
from onward.weights.partial import left_out_metadata, left_out_of, with_frozen
from onward.weights.sources import ONLY_WEIGHTS, Which, check_which, read_weights
from onward.weights.trained import untouched_keys


def export(
    source: Given,
    file: Given,
    which: Which = "newest",
    *,
    trainable: bool = False,
    extra: str | None = None,
) -> TrainingStats:
    """Write a model's weights and training record as one safetensors file, and return the record.

    Args:
        source: a run folder, a checkpoint, or anything else that `load_weights` reads.
        file: where to write. Like `source`, it is a path or a URL in object storage.
        which: the "newest" weights, the "best" of the run, or their "average".
        trainable: leave out the frozen parameters and the buffers that the run hasn't changed.
        extra: the name of one of the `extras` of the `TrainState`, to write instead of the model.
    """
    with written_to(file) as target, local_copy(source, ONLY_WEIGHTS) as path:
        return _export(path, target, which, trainable, extra)


def _export(
    path: Path, file: Path, which: Which, trainable: bool, extra: str | None
) -> TrainingStats:
    _check_target(file)
    checkpoint = _checkpoint_of(path, which) if trainable or extra is not None else None
    if checkpoint is not None and extra is not None:
        weights = _read_extra(checkpoint, extra, which)
        stats = record_in(weights) or checkpoint.record
    else:
        weights, stats = read_weights(path, which, {})
        weights = with_frozen(path, weights)
    left_out = left_out_of(path)
    if checkpoint is not None and trainable:
        section = MODEL if extra is None else EXTRAS + extra
        untouched = untouched_keys(checkpoint, section, weights)
        if untouched == weights.keys():
            raise CheckpointError(
                f"Nothing of the {section} in {checkpoint.path} was trained or changed. To get its "
                "weights, export all of them."
            )
        left_out = {key: fingerprint(weights.pop(key)) for key in sorted(untouched)}
    replace_file(
        file, serialize_weights(weights, stats.to_metadata() | left_out_metadata(left_out))
    )
    return stats


def _check_target(file: Path) -> None:
    is_frozen = file.parent.name == frozen_files.FOLDER and frozen_files.is_frozen_file(file.name)
    if is_frozen or (file.parent / MANIFEST).exists():
        raise InputError(f"{file} is inside a checkpoint, which must not change. Choose another.")


def _checkpoint_of(path: Path, which: Which) -> Checkpoint:
    check_which(which)
    if path.is_file():
        raise InputError(
            f"{path} is one set of weights, which has no extras and doesn't tell what was "
            "trained. Give a run folder or one of its checkpoints."
        )
    return Checkpoint(locate(path, best=which == "best"))


def _read_extra(checkpoint: Checkpoint, name: str, which: Which) -> dict[str, Any]:
    names = [key.removeprefix(EXTRAS) for key in checkpoint.sections() if key.startswith(EXTRAS)]
    if name not in names:
        known = f"Its extras are {', '.join(map(repr, names))}." if names else "It has none."
        raise InputError(f"{checkpoint.path} has no extra named {name!r}. {known}")
    if which == "average":
        raise InputError(f"Only the model is averaged. Export the newest or the best {name!r}.")
    state = checkpoint.read(EXTRAS + name, borrow=True)
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise InputError(
            f"The extra {name!r} can't be exported: its state is no dict with strings for keys."
        )
    return dict(state)


@dataclass(frozen=True)
class Description:
    """What `describe` has found."""

    stats: TrainingStats | None
    """The training record, if there is one."""
    tensors: dict[str, tuple[str, list[int]]]
    """Each tensor's dtype and shape, by its name."""
    frozen_files: dict[Location, int] = field(default_factory=dict)
    """The files that a checkpoint needs for its frozen parameters, with their sizes in bytes."""
    left_out: list[str] = field(default_factory=list)
    """The tensors that an export of what was trained leaves to the base model."""


def describe(source: Given) -> Description:
    """List the tensors and the training record of a model, without loading its weights.

    `source` is the path or URL of a safetensors file, a checkpoint or a run folder. A run folder
    stands for its newest checkpoint.
    """
    with local_copy(source, Needs(header_only=True)) as path:
        return _describe(path)


def _describe(path: Path) -> Description:
    if path.is_dir():
        newest = [*Store.at(path).checkpoints().values()][-1:]
        if not newest and not (path / MANIFEST).exists():
            raise CheckpointError(f"{path} is neither a checkpoint nor a run folder with one.")
        checkpoint = Checkpoint(newest[0] if newest else path)
        tensors = {name: entry for name, entry in checkpoint.model_layout().items() if entry}
        frozen = {
            as_location(shown(frozen_files.find(checkpoint.path, name))): listing["bytes"]
            for name, listing in checkpoint.manifest.frozen.items()
        }
        return Description(checkpoint.record, tensors, frozen_files=frozen)
    with opened(path) as file:
        tensors = file.layout()
        buffers = {name: file.get_tensor(name) for name in tensors if is_record(name)}
        stats = record_in(file.metadata()) or record_in(buffers)
    return Description(stats, tensors, left_out=[*left_out_of(path)])
