"""Reading the folders of transformers and peft. Neither library is needed for that."""

import filecmp
import json
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from onward.checkpoint.stats import TrainingStats
from onward.errors import CheckpointError, InputError, some, warn
from onward.text import read_text
from onward.weights.files import read_file
from onward.weights.libraries.saved import USE_INIT_FROM, Foreign, checked_optimizer, checked_step
from onward.weights.pickles import read_pickle

MAX_JSON_BYTES = 2**28

# In the order in which from_pretrained looks for them.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
_CONFIG, _ADAPTER_CONFIG, _STATE = "config.json", "adapter_config.json", "trainer_state.json"
_CHECKPOINT = re.compile(r"checkpoint-([0-9]+)")
_SHARDED_TRAINING = ("optimizer.bin", "optimizer_0", "pytorch_model_fsdp*", "global_step*")


def recognises(path: Path) -> bool:
    if path.is_dir():
        return _has_any(path, *_WEIGHTS, _CONFIG, _STATE) or bool(_checkpoints(path))
    beside = (_CONFIG, _ADAPTER_CONFIG, _STATE, "*.index.json")
    return path.name in _WEIGHTS and path.is_file() and _has_any(path.parent, *beside)


def read(path: Path, *, training: bool) -> Foreign:
    file = path if path.is_file() else _weights_file(_chosen_folder(path))
    folder, state = file.parent, {}
    if (folder / _STATE).exists():
        state = _read_json(folder / _STATE)
    optimizers = [_read_optimizer(folder)] if training else []
    weights, record = _read_shards(file) if file.suffix == ".json" else read_file(file)
    return Foreign(
        folder,
        "transformers",
        weights,
        checked_step(state.get("global_step"), folder / _STATE) if state or training else 0,
        record,
        optimizers,
        has_scheduler=(folder / "scheduler.pt").exists(),
        adapter=_read_json(folder / _ADAPTER_CONFIG) if file.name.startswith("adapter") else None,
        left_behind=_left_behind(folder, state),
    )


def _has_any(folder: Path, *patterns: str) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    found = ((_CHECKPOINT.fullmatch(path.name), path) for path in folder.glob("checkpoint-*"))
    return [path for _, path in sorted((int(m[1]), p) for m, p in found if m and p.is_dir())]


def _chosen_folder(folder: Path) -> Path:
    """Of a Trainer's output_dir, the newest checkpoint that is complete."""
    checkpoints = _checkpoints(folder)
    # The Trainer writes in place, and this file last.
    complete = [path for path in checkpoints if (path / _STATE).is_file()]
    if not complete:
        if checkpoints and not _has_any(folder, *_WEIGHTS):
            raise CheckpointError(f"No checkpoint in {folder} is complete: none has a {_STATE}.")
        return folder
    newest = complete[-1]
    if newest != checkpoints[-1]:
        warn(f"{checkpoints[-1]} is incomplete: it has no {_STATE}. Using {newest} instead.")
    if _has_any(folder, *_WEIGHTS):
        own = _weights_file(folder)
        files = _shards(own) if own.suffix == ".json" else [own.name]
        if filecmp.cmpfiles(folder, newest, files, shallow=False)[0] != [*files]:
            warn(f"Using {newest}. For the other weights that {folder} holds, give {own}.")
    return newest


def _weights_file(folder: Path) -> Path:
    for name in _WEIGHTS:
        if (folder / name).is_file():
            return folder / name
    if _has_any(folder, *_SHARDED_TRAINING):
        raise CheckpointError(
            f"{folder} has its weights only as the shards of FSDP or DeepSpeed. Merge them first, "
            "with `accelerate merge-weights` or with the folder's zero_to_fp32.py."
        )
    raise CheckpointError(f"{folder} holds no weights: it has none of {', '.join(_WEIGHTS)}.")


def _shards(index: Path) -> dict[str, list[str]]:
    """The names of the tensors in each file."""
    places = _read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise CheckpointError(f'{index} has no "weight_map" from tensors to files.')
    shards: dict[str, list[str]] = {}
    for name, file in places.items():
        # Only the name is checked. The file may be a link, as all are in the hub's cache.
        if not isinstance(file, str) or PureWindowsPath(file).name != file or file in ("", ".."):
            raise CheckpointError(
                f"{index} puts {name} in {file!r:.200}, which isn't the name of a file beside it."
            )
        shards.setdefault(file, []).append(name)
    return shards


def _read_shards(index: Path) -> tuple[dict[str, Any], TrainingStats]:
    shards, record = _shards(index), TrainingStats()
    weights: dict[str, Any] = {}
    present = {path.name for path in index.parent.iterdir() if path.is_file()}
    if missing := [file for file in shards if file not in present]:
        raise CheckpointError(f"{index.parent} lacks {some(missing)}, which {index.name} lists.")
    for file, names in shards.items():
        held, found = read_file(index.parent / file)
        if missing := [name for name in names if name not in held]:
            raise CheckpointError(
                f"{index.parent / file} lacks {some(missing)}, which {index.name} puts there."
            )
        weights |= {name: held[name] for name in names}
        record = found if record == TrainingStats() else record
    return weights, record


def _read_optimizer(folder: Path) -> Any:
    file = folder / "optimizer.pt"
    if file.is_file() and (folder / _STATE).exists():
        return checked_optimizer(read_pickle(file), file)
    if file.is_file():
        problem = f"has no {_STATE}, which says what step it is at"
    elif _has_any(folder, *_SHARDED_TRAINING):
        problem = "has its optimizer's state in the form of FSDP or DeepSpeed"
    else:
        problem = "has no optimizer's state, as after save_pretrained or with save_only_model=True"
    raise CheckpointError(f"{folder} {problem}, so a run can't go on from it. {USE_INIT_FROM}")


def _left_behind(folder: Path, state: dict[str, Any]) -> list[str]:
    phrases = ["the data position and the random generators", "the log"]
    callbacks = state.get("stateful_callbacks")
    if isinstance(callbacks, dict) and (names := sorted(callbacks.keys() - {"TrainerControl"})):
        phrases.append(f"the state of the Trainer's callbacks ({some(names)})")
    if state.get("best_metric") is not None:
        phrases.append("the best metric so far")
    if (folder / "scaler.pt").exists():
        phrases.append("the loss scale")
    return phrases


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise CheckpointError(f"{path.parent} lacks the file {path.name}.")
    try:
        found = json.loads(read_text(path, max_bytes=MAX_JSON_BYTES))
    except InputError as error:
        raise CheckpointError(str(error)) from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(found, dict) or not found:
        raise CheckpointError(f"{path} must hold a JSON object with entries.")
    return found
