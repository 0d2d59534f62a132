"""Which entries of a saved state dict the run has trained or otherwise changed."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

from torch import Tensor

from onward.checkpoint.contents import FROZEN, INITIAL, MODEL
from onward.checkpoint.fingerprints import fingerprint, matches
from onward.checkpoint.manifest import reading, verify
from onward.checkpoint.reader import Checkpoint
from onward.checkpoint.store import Store
from onward.errors import CheckpointError, warn
from onward.torchutil.tree import leaves

Shape = tuple[int, ...]


def untouched_keys(checkpoint: Checkpoint, section: str, weights: Mapping[str, Any]) -> set[str]:
    """The tensors among `weights`, which come from that section, that are as the run found them."""
    tensors = {key: value for key, value in weights.items() if isinstance(value, Tensor)}
    if INITIAL not in checkpoint.sections():
        return _inferred(checkpoint, section, tensors)
    with reading(checkpoint.path):
        return {
            key
            for name, key, expected, bounds in checkpoint.read(INITIAL)
            if name == section and key in tensors and matches(tensors[key], (expected, bounds))
        }


def _inferred(checkpoint: Checkpoint, section: str, tensors: Mapping[str, Tensor]) -> set[str]:
    """For a run that began in format 1, and for what `save_checkpoint` has written."""
    saved = _fingerprints(checkpoint, section)
    other = _another_of_the_run(checkpoint, section)
    changed = {key for key, found in saved.items() if other and other.get(key) != found}
    clues = ["those that differ from another of the run's checkpoints"] if other else []
    if FROZEN in checkpoint.sections():
        trained = saved.keys() - {*checkpoint.read(FROZEN).get(section, ())}
        prefix = "" if section == MODEL else f"{section}."
        names = _names_with_optimizer_state(checkpoint)
        # An optimizer knows tied weights by one of their names.
        once_trained = {found for key, found in saved.items() if prefix + key in names}
        trained |= {key for key, found in saved.items() if found in once_trained}
        clues.append("the parameters that train or have an optimizer's state, and all buffers")
    elif section == MODEL and (shapes := _trained_shapes(checkpoint, tensors)):
        # Equal fingerprints count once, since tied weights have one optimizer state.
        moved = Counter({saved[key]: tuple(tensors[key].shape) for key in changed}.values())
        unexplained = shapes - moved
        trained = {key for key in saved if tuple(tensors[key].shape) in unexplained}
        clues.append("those that the optimizer's state may belong to")
    elif other:
        trained = set()
    else:
        raise CheckpointError(
            f"{checkpoint.path} doesn't tell what was trained: it names nothing as frozen, no "
            "optimizer's state shows it, and its run has no other checkpoint to compare with. "
            "Export all the weights instead."
        )
    warn(
        f"{checkpoint.path} doesn't record what its run began with. The export has "
        f"{', and '.join(clues)}. It lacks anything else that the run has changed."
    )
    return saved.keys() - trained - changed


def _fingerprints(checkpoint: Checkpoint, section: str) -> dict[str, str]:
    saved = checkpoint.read(section, borrow=True)
    return {key: fingerprint(value) for key, value in saved.items() if isinstance(value, Tensor)}


def _another_of_the_run(checkpoint: Checkpoint, section: str) -> dict[str, str] | None:
    """The fingerprints in the oldest other checkpoint that is sound."""
    paths = Store(checkpoint.path.resolve().parent.parent).checkpoints()
    if checkpoint.path.resolve() != paths.pop(checkpoint.manifest.step, None):
        return None
    for path in paths.values():
        with suppress(CheckpointError):
            verify(path)
            return _fingerprints(Checkpoint(path), section)
    return None


def _trained_shapes(checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> Counter[Shape] | None:
    """How many parameters of each shape have had an update. Format 1 has no names for them. None
    if an optimizer doesn't keep a state of its parameters' shapes, as plain SGD doesn't."""
    known, shapes = {tuple(tensor.shape) for tensor in tensors.values()}, Counter[Shape]()
    for states in _optimizer_states(checkpoint).values():
        if not states:
            return None
        for state in states.values():
            found = {tuple(leaf.shape) for _, leaf in leaves(state) if isinstance(leaf, Tensor)}
            found = found - {()} or found  # Beside the moments there is a count of steps.
            if len(found) != 1 or not found <= known:
                return None
            shapes.update(found)
    return shapes


def _names_with_optimizer_state(checkpoint: Checkpoint) -> set[str]:
    states = _optimizer_states(checkpoint)
    return {
        name
        for optimizer, described in checkpoint.read("optimizers").items()
        for index, name in enumerate(chain(*described["names"]))
        if states[optimizer].get(index)
    }


def _optimizer_states(checkpoint: Checkpoint) -> dict[str, Mapping[int, Any]]:
    """By the optimizer's name and the parameter's place in it."""
    found = {}
    for section in checkpoint.sections():
        kind, _, name = section.partition("/")
        if kind == "optimizer":
            saved = checkpoint.read(section, borrow=True)
            states = saved.get("state") if isinstance(saved, Mapping) else None
            found[name] = states if isinstance(states, Mapping) else {}
    return found
