"""How a TrainState maps to the sections of a checkpoint."""

from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import nn

from onward.checkpoint.contents import MODEL, Contents
from onward.checkpoint.layout import layout, layout_differences
from onward.checkpoint.reader import Checkpoint
from onward.distributed import World
from onward.errors import CheckpointError, InputError, some, warn
from onward.state.average import WeightAverage
from onward.state.record import Record
from onward.torchutil.modules import bare_name, bare_state, load_bare_state
from onward.torchutil.optimizers import by_name, parameters_of
from onward.torchutil.private import sizes_its_own_buffers


class State(Protocol):
    """The parts of a TrainState."""

    model: nn.Module
    optimizer: Any
    scheduler: Any
    extras: dict[str, Any]
    average: WeightAverage | None
    record: Record
    step: int


def replicated_modules(state: State) -> list[nn.Module]:
    return [state.model, *(part for part in state.extras.values() if isinstance(part, nn.Module))]


def section(kind: str, name: str) -> str:
    return f"{kind}/{name}" if name else kind


def check_parts(state: State) -> None:
    optimizers, schedulers = by_name(state.optimizer), by_name(state.scheduler)
    if not optimizers or not all(hasattr(item, "param_groups") for item in optimizers.values()):
        raise InputError(
            "optimizer must be a torch optimizer, or a dict of them such as "
            f'{{"generator": ..., "discriminator": ...}}, not {state.optimizer!r}.'
        )
    if not schedulers.keys() <= optimizers.keys():
        raise InputError(
            "scheduler must match optimizer: one for one, or a dict with the optimizers' keys. "
            f"The optimizers' are {[*optimizers]} and the schedulers' {[*schedulers]}."
        )
    for kind, parts in (("scheduler", schedulers), ("extras", state.extras)):
        for name, part in parts.items():
            if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
                raise InputError(
                    f"{section(kind, name)} can't be saved: a {type(part).__name__} has no "
                    "state_dict() and load_state_dict()."
                )


def capture(
    state: State,
    rank: int,
    shared: Mapping[str, Any] | None = None,
    own: Mapping[str, Any] | None = None,
) -> Contents:
    """The state, with any further sections, ready to be written."""
    shared, own = dict(shared or {}), dict(own or {})
    shared[MODEL] = bare_state(state.model)
    shared["record"] = state.record.state_dict()
    shared["optimizers"] = _describe_optimizers(state)
    for kind, parts in (("optimizer", state.optimizer), ("scheduler", state.scheduler)):
        shared |= {section(kind, name): part.state_dict() for name, part in by_name(parts).items()}
    if state.average is not None:
        shared["average"] = state.average.state_dict()
    for name, extra in state.extras.items():
        # A module is a replica, like the model. Anything else may differ from rank to rank.
        if isinstance(extra, nn.Module):
            shared[f"extras/{name}"] = bare_state(extra)
        else:
            own[f"extras/{name}"] = extra.state_dict()
    return Contents(state.step, state.record.stats, shared, own, rank)


def nonfinite_buffers(state: State, contents: Contents) -> frozenset[str]:
    """Buffers that hold an infinity by design, such as an attention mask."""
    named = state.model.named_parameters(remove_duplicate=False)
    trained = {bare_name(state.model, name) for name, weight in named if weight.requires_grad}
    return frozenset(contents.nonfinite_weights(but=frozenset(trained)))


def _describe_optimizers(state: State) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "kind": type(optimizer).__name__,
            "group_sizes": [len(group["params"]) for group in optimizer.param_groups],
        }
        for name, optimizer in by_name(state.optimizer).items()
    }


def _in_words(optimizer: Mapping[str, Any] | None) -> str:
    return (
        "{kind} with groups of {group_sizes} tensors".format(**optimizer) if optimizer else "absent"
    )


def _self_sizing_buffers(model: nn.Module) -> set[str]:
    """Those of modules that load their state in their own way, as torch's quantizers do."""
    return {
        bare_name(model, name)
        for prefix, module in model.named_modules()
        if sizes_its_own_buffers(module)
        for name, _ in module.named_buffers(prefix, recurse=False)
    }


def check_model(state: State, checkpoint: Checkpoint, remedy: str) -> None:
    """Refuse a checkpoint of another model or other optimizers, before anything is changed."""
    stored, built = checkpoint.model_layout(), dict(layout(bare_state(state.model)))
    built |= {
        name: stored[name]
        for name in _self_sizing_buffers(state.model) & built.keys() & stored.keys()
    }
    problems = layout_differences(stored, built)
    saved, now = checkpoint.read("optimizers"), _describe_optimizers(state)
    problems += [
        f"{section('optimizer', name)} was {_in_words(saved.get(name))} "
        f"but is now {_in_words(now.get(name))}"
        for name in saved | now
        if saved.get(name) != now.get(name)
    ]
    if problems:
        raise CheckpointError(f"{checkpoint.path} doesn't fit: {some(problems)}. {remedy}")


def saved_rank(checkpoint: Checkpoint, world: World) -> int:
    """Whose own sections this rank takes: its own, or rank 0's if the number of ranks changed."""
    return world.rank if checkpoint.manifest.ranks == world.size else 0


def restore(state: State, checkpoint: Checkpoint, world: World) -> None:
    """Restore all but the schedulers, which the Trainer treats with more care."""
    saved = checkpoint.sections()
    _restore_module(state.model, checkpoint, MODEL)
    for name, optimizer in by_name(state.optimizer).items():
        _restore_optimizer(optimizer, checkpoint, section("optimizer", name))
    state.step = checkpoint.manifest.step
    state.record.load_state_dict(checkpoint.read("record"))
    parts = {f"extras/{name}": extra for name, extra in state.extras.items()}
    if state.average is not None:
        parts["average"] = state.average
    for name, part in parts.items():
        if name not in saved:
            warn(f"{checkpoint.path} has no {name}, which therefore starts afresh.")
        elif isinstance(part, nn.Module):
            _restore_module(part, checkpoint, name)
        else:
            rank = 0 if part is state.average else saved_rank(checkpoint, world)
            part.load_state_dict(checkpoint.read(name, rank=rank, like=part.state_dict()))
    optional = (name for name in saved if name.startswith("extras/") or name == "average")
    if unused := [name for name in optional if name not in parts]:
        warn(f"{checkpoint.path} holds {some(unused)}, which this TrainState has no place for.")


def restore_schedulers(state: State, checkpoint: Checkpoint) -> None:
    for name, scheduler in by_name(state.scheduler).items():
        if (key := section("scheduler", name)) in checkpoint.sections():
            scheduler.load_state_dict(checkpoint.read(key))
        else:
            warn(f"{checkpoint.path} has no {key}, which therefore starts afresh.")


def _restore_module(module: nn.Module, checkpoint: Checkpoint, name: str) -> None:
    current = bare_state(module)
    # A module copies its tensors, but may keep whatever its get_extra_state() returned.
    borrow = not any(key.endswith("_extra_state") for key in current)
    saved = checkpoint.read(name, like=current, borrow=borrow)
    try:
        load_bare_state(module, saved)
    except (KeyError, RuntimeError) as error:
        raise CheckpointError(f"The {name} in {checkpoint.path} doesn't fit: {error}") from error


def _restore_optimizer(optimizer: Any, checkpoint: Checkpoint, name: str) -> None:
    parameters = parameters_of(optimizer)
    saved = checkpoint.read(name, like={"state": dict(enumerate(parameters))})
    optimizer.load_state_dict(saved)
    # torch casts all state but "step" to its parameter's dtype. That would round float32 moments
    # of bfloat16 weights, and change the arithmetic of NAdam's and ASGD's scalars.
    for index, entries in saved.get("state", {}).items():
        if isinstance(index, int) and isinstance(entries, Mapping):
            loaded = optimizer.state[parameters[index]]
            for key, value in entries.items():
                cast = loaded.get(key)
                if isinstance(cast, torch.Tensor) and cast.dtype != value.dtype and key != "step":
                    loaded[key] = value.to(cast.device)
