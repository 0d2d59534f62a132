"""How a TrainState maps to the sections of a checkpoint."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from onward.checkpoint.contents import FROZEN, MODEL, Contents
from onward.checkpoint.layout import layout, layout_differences
from onward.checkpoint.reader import Checkpoint
from onward.distributed import World, is_sharded
from onward.distributed.shards import local
from onward.errors import CheckpointError, InputError, some, warn, warn_of_change
from onward.state import optimizer_state
from onward.state.found import FoundState, Saved
from onward.state.inventory import Inventory, State, joined, replicated_modules, section
from onward.state.metric_states import merge_metric_states
from onward.state.portable import Portable
from onward.state.saved_ranks import saved_rank
from onward.state.scoring import eval_weights
from onward.state.structure import prune_as_saved
from onward.torchutil.modules import bare_name, bare_state, load_bare_state
from onward.torchutil.optimizers import by_name, parameters_of_all
from onward.torchutil.private import sizes_its_own_buffers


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
    inventory: Inventory,
    found: FoundState,
    rank: int,
    shared: Mapping[str, Any] | None = None,
    own: Mapping[str, Any] | None = None,
) -> Contents:
    """The state, with any further sections, ready to be written."""
    state, shared, own = inventory.state, dict(shared or {}), dict(own or {})
    if scored := eval_weights(state):
        shared["eval_weights"] = scored
    shared[MODEL] = bare_state(state.model)
    shared["trained"] = inventory.trained_elsewhere()
    shared["record"] = state.record.state_dict()
    shared["optimizers"] = optimizer_state.describe(inventory)
    for name, optimizer in by_name(state.optimizer).items():
        packed = Portable(inventory).pack(optimizer.state_dict(), by_value=True)
        shared[section("optimizer", name)] = packed
    for name, scheduler in by_name(state.scheduler).items():
        shared[section("scheduler", name)] = scheduler.state_dict()
    if state.average is not None:
        means = shared["average"] = state.average.thin_state_dict()
        names = {k: own for k, own in state.average.names_in(state.model).items() if own in means}
        if names.keys() != means.keys() or any(names[k] != k for k in names):
            shared["average_names"] = names  # It was given another module, such as a part.
        shared["average_is_scored"] = state.average.validate
    for name, extra in state.extras.items():
        # A module is a replica, like the model. Anything else may differ from rank to rank.
        if isinstance(extra, nn.Module):
            shared[f"extras/{name}"] = bare_state(extra)
        else:
            own[f"extras/{name}"] = extra.state_dict()
    shared[FROZEN] = _frozen_keys(state)
    own |= found.sections(inventory)
    return Contents(state.step, state.record.stats, shared, own, rank)


def capture_modules(state: State, rank: int) -> Contents:
    """The model and the modules among the extras alone."""
    shared: dict[str, Any] = {name: bare_state(module) for name, module in _modules(state).items()}
    return Contents(
        state.step, state.record.stats, shared | {FROZEN: _frozen_keys(state)}, {}, rank
    )


def _modules(state: State) -> dict[str, nn.Module]:
    """By the names of their sections."""
    return {
        prefix.removesuffix(".") or MODEL: module
        for prefix, module in replicated_modules(state).items()
    }


def has_shards(state: State) -> bool:
    modules = _modules(state).values()
    return any(is_sharded(p) for module in modules for p in module.parameters())


def parameters(state: State, *, training: bool) -> dict[tuple[str, str], Tensor]:
    """By section and key, those that an optimizer trains at present, or all the others."""
    held = {*map(id, parameters_of_all(state.optimizer))}
    return {
        (name, bare_name(module, key)): parameter
        for name, module in _modules(state).items()
        for key, parameter in module.named_parameters(remove_duplicate=False)
        if training == (parameter.requires_grad and id(parameter) in held)
    }


def _frozen_keys(state: State) -> dict[str, list[str]]:
    keys: dict[str, list[str]] = {}
    for name, key in parameters(state, training=False):
        keys.setdefault(name, []).append(key)
    return keys


def untrained_tensors(state: State) -> dict[tuple[str, str], Tensor]:
    """By section and key, the modules' frozen parameters and their buffers."""
    entries = {
        (name, key): value
        for name, module in _modules(state).items()
        for key, value in bare_state(module).items()
    }
    trained = parameters(state, training=True)
    return {k: v for k, v in entries.items() if isinstance(v, Tensor) and k not in trained}


def nonfinite_buffers(state: State, contents: Contents) -> frozenset[str]:
    """Buffers that hold an infinity by design, such as an attention mask."""
    named = state.model.named_parameters(remove_duplicate=False)
    trained = {bare_name(state.model, name) for name, p in named if p.requires_grad}
    return frozenset(contents.nonfinite_weights(but=frozenset(trained)))


def buffer_names(state: State) -> frozenset[str]:
    named = state.model.named_buffers(remove_duplicate=False)
    return frozenset(bare_name(state.model, name) for name, _ in named)


def savers_for(state: State, checkpoint: Checkpoint, world: World) -> set[int]:
    """The ranks whose files this one reads. An optimizer's shards lie with their parameters'."""
    modules = _modules(state).items()
    of_shards = (checkpoint.savers_of(name, bare_state(module)) for name, module in modules)
    return {0, saved_rank(checkpoint, world)}.union(*of_shards)


class Restore:
    """Restoring all but the schedulers, which the Trainer treats with more care.

    `take_inventory` is asked anew whenever the objects may have changed.
    """

    def __init__(
        self, checkpoint: Checkpoint, world: World, take_inventory: Callable[[], Inventory]
    ) -> None:
        self._checkpoint, self._take_inventory = checkpoint, take_inventory
        self._rank, self._sections = saved_rank(checkpoint, world), checkpoint.sections()

    def _trained(self) -> dict[str, Any]:
        return self._checkpoint.read("trained", borrow=True) if "trained" in self._sections else {}

    def _found(self, *, borrow: bool = False) -> Saved:
        if "found" in self._sections:
            return self._checkpoint.read("found", rank=self._rank, borrow=borrow)  # type: ignore[no-any-return]
        # Format 1 kept only what is frozen or in eval mode.
        return self._checkpoint.read("run")["found"] if "run" in self._sections else {}

    def prune(self, state: State) -> None:
        for name, module in _modules(state).items():
            if name in self._sections:
                prune_as_saved(module, self._checkpoint.model_layout(name))

    def order_optimizers(self) -> None:
        inventory = self._take_inventory()
        renamed = optimizer_state.renames(inventory, self._trained())
        optimizer_state.put_in_saved_order(inventory, self._checkpoint.read("optimizers"), renamed)

    def check(self, remedy: str) -> None:
        """Refuse a checkpoint of another model or other optimizers, before any state is loaded."""
        checkpoint, inventory = self._checkpoint, self._take_inventory()
        model = inventory.state.model
        stored, built = dict(checkpoint.model_layout()), dict(layout(bare_state(model)))
        found = {
            joined(name, key) for name, keys in self._found(borrow=True).items() for key in keys
        }
        for name in found | (_self_sizing_buffers(model) & built.keys() & stored.keys()):
            stored.pop(name, None)
            built.pop(name, None)
        renamed = optimizer_state.renames(inventory, self._trained())
        problems = layout_differences(stored, built)
        problems += optimizer_state.differences(inventory, checkpoint.read("optimizers"), renamed)
        if problems:
            raise CheckpointError(f"{checkpoint.path} doesn't fit: {some(problems)}. {remedy}")

    def load(self, found: FoundState, *, switches: bool = True) -> None:
        """Without `switches`, what is frozen or in eval mode stays as it is."""
        checkpoint, inventory = self._checkpoint, self._take_inventory()
        state = inventory.state
        if state.average is not None:
            state.average.start()  # It covers the buffers that the model is built with.
        if "late_parts" in self._sections:
            found.expect(checkpoint.read("late_parts", rank=self._rank))
        # Now for the buffers' shapes, which state dicts need, and below for each rank's values.
        found.load_state_dict(inventory, self._found(), switches=switches)
        parts = {f"extras/{name}": extra for name, extra in state.extras.items()}
        parts |= {} if state.average is None else {"average": state.average}
        self._warn_of_unmatched(parts)
        parts = {MODEL: state.model} | {k: v for k, v in parts.items() if k in self._sections}
        for name, module in parts.items():
            if isinstance(module, nn.Module):
                self._load_module(module, name)
        self._load_trained(inventory)
        for name, optimizer in by_name(state.optimizer).items():
            optimizer_state.restore(inventory, optimizer, checkpoint, section("optimizer", name))
        if lost := found.load_state_dict(inventory, saved := self._found(), switches=switches):
            warn_of_change(
                f"The saved {some(lost)} refers to something that this job doesn't have, so it "
                "stays as the script has built it."
            )
        state.step = checkpoint.manifest.step
        state.record.load_state_dict(checkpoint.read("record"))
        for name, part in parts.items():
            if name == "average":
                part.load_state_dict(checkpoint.read(name, like=part.state_dict(), borrow=True))
            elif not isinstance(part, nn.Module):
                part.load_state_dict(checkpoint.read(name, rank=self._rank, like=part.state_dict()))
        merge_metric_states(inventory, checkpoint)
        found.keep_saving(inventory, saved)

    def _warn_of_unmatched(self, parts: Mapping[str, Any]) -> None:
        path = self._checkpoint.path
        for name in parts:
            if name not in self._sections:
                warn_of_change(f"{path} has no {name}, which therefore starts afresh.")
        optional = (n for n in self._sections if n.startswith("extras/") or n == "average")
        if unused := [name for name in optional if name not in parts]:
            warn_of_change(f"{path} holds {some(unused)}, which this TrainState has no place for.")

    def _load_module(self, module: nn.Module, name: str) -> None:
        checkpoint, current = self._checkpoint, bare_state(module)
        # A module copies its tensors, but may keep anything else, such as a metric's list of them.
        borrow = all(
            entry and not key.endswith("_extra_state") for key, entry in layout(current).items()
        )
        saved = checkpoint.read(name, like=current, borrow=borrow)
        # One that loads in its own way may keep a buffer too, as torch's HistogramObserver does.
        for key in _self_sizing_buffers(module) & saved.keys() & current.keys() if borrow else ():
            saved[key] = saved[key].to(current[key].device, copy=True)
        try:
            load_bare_state(module, saved)
        except (KeyError, RuntimeError) as error:
            raise CheckpointError(
                f"The {name} in {checkpoint.path} doesn't fit: {error}"
            ) from error

    def _load_trained(self, inventory: Inventory) -> None:
        now = inventory.trained_elsewhere()
        renamed = optimizer_state.renames(inventory, self._trained())
        if renamed:
            saved = self._checkpoint.read(
                "trained", like={old: now[new] for new, old in renamed.items()}
            )
            for new, old in renamed.items():
                local(now[new]).copy_(local(saved[old]))
        if absent := [name for name in now if name not in renamed]:
            warn_of_change(
                f"{self._checkpoint.path} doesn't hold {some(absent)}, which an optimizer trains "
                "outside the model. Unless a callback restores that, it starts afresh. It is "
                "saved from now on."
            )


def restore_schedulers(state: State, checkpoint: Checkpoint) -> None:
    for name, scheduler in by_name(state.scheduler).items():
        if (key := section("scheduler", name)) in checkpoint.sections():
            scheduler.load_state_dict(checkpoint.read(key))
        else:
            warn(f"{checkpoint.path} has no {key}, which therefore starts afresh.")


def _self_sizing_buffers(model: nn.Module) -> set[str]:
    """Those of modules that load their state in their own way, as torch's quantizers do."""
    return {
        bare_name(model, name)
        for prefix, module in model.named_modules()
        if sizes_its_own_buffers(module)
        for name, _ in module.named_buffers(prefix, recurse=False)
    }
