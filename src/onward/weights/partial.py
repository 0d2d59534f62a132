"""Files that hold only a part of a model: an export of what was trained, and the model file of a
checkpoint whose frozen parameters are stored apart."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from onward.checkpoint.contents import MODEL
from onward.checkpoint.fingerprints import fingerprint
from onward.checkpoint.manifest import MANIFEST, MODEL_FILE, read_manifest
from onward.checkpoint.reader import Checkpoint
from onward.checkpoint.stats import is_record
from onward.distributed import is_sharded
from onward.errors import CheckpointError, some, warn
from onward.weights.files import is_safetensors, opened

_LEFT_OUT = "onward_left_out"


def left_out_metadata(fingerprints: Mapping[str, str]) -> dict[str, str]:
    return {_LEFT_OUT: json.dumps(fingerprints)} if fingerprints else {}


def left_out_of(path: Path) -> dict[str, str]:
    """The fingerprint of each tensor that an export leaves to the base model."""
    if not (path.is_file() and is_safetensors(path)):
        return {}
    with opened(path) as file:
        listed = dict(json.loads(file.metadata().get(_LEFT_OUT, "{}")))
    return {str(key): str(found) for key, found in listed.items()}


def with_frozen(path: Path, weights: dict[str, Any]) -> dict[str, Any]:
    """`weights`, with the frozen parameters too if `path` is a checkpoint's model file that lacks
    them. `read_weights` must have read them from `path`, since that checks the checkpoint."""
    in_checkpoint = path.name == MODEL_FILE and (path.parent / MANIFEST).exists()
    if in_checkpoint and read_manifest(path.parent).frozen:
        return dict(Checkpoint(path.parent).read(MODEL, borrow=True))
    return weights


def completed(path: Path, weights: dict[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
    """The whole state dict. `base` is that of the model into which it is to be loaded."""
    left_out = {key: it for key, it in left_out_of(path).items() if not is_record(key)}
    if absent := [key for key in left_out if not isinstance(base.get(key), Tensor)]:
        raise CheckpointError(
            f"{path} holds only what a run has trained, and its base model had {some(absent)}, "
            "which this model lacks. Build the model as that run did."
        )
    # One rank can't tell for a sharded tensor.
    whole = (key for key in left_out if not is_sharded(base[key]))
    if other := [key for key in whole if fingerprint(base[key]) != left_out[key]]:
        warn(
            f"{path} holds only what a run has trained, and this model differs from that run's "
            f"base in {some(other)}. So it will give other outputs. For the same ones, load the "
            "base's weights first, in the dtype that they had."
        )
    return {key: base[key] for key in left_out} | with_frozen(path, weights)
