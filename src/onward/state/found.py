"""The state that no state dict holds: whatever a run has changed in the job's objects.

That is plain attributes, buffers that aren't persistent or have changed their layout, and which
parts are frozen or in eval mode. Only changes are saved. So the rest costs no space, and an edit to
the script still takes effect.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from onward.state.attributes import Opaque, fingerprint, layout_of, refill
from onward.state.inventory import Inventory, joined
from onward.torchutil.modules import set_modes

_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}
_IN_THE_STATE_DICT = frozenset({"state", "param_groups", "defaults"})
# A frozen parameter changes as a whole, if at all, and a teacher may have billions of numbers.
_PARAMETER_SAMPLE = 2**12

Key = tuple[str, str]
"""An owner's name, and an attribute's."""
Saved = dict[str, dict[str, dict[str, Any]]]
"""By owner and attribute: the "value", and the flags that `FoundState.state_dict` describes."""


class _Look(NamedTuple):
    fingerprint: Any
    """None for an attribute that can't be saved."""
    identity: int = 0
    persistent: bool | None = None
    """None for anything but a buffer."""


_ABSENT = _Look("absent")
_NONE = fingerprint(None)


class FoundState:
    def __init__(self, inventory: Inventory) -> None:
        self._built = self._started = _looks(inventory)
        self._owners = {*inventory.owners, *inventory.parameters}

    def note_start(self, inventory: Inventory) -> None:
        """Call this after `on_fit_start`."""
        self._started = _looks(inventory)
        self._owners |= {*inventory.owners, *inventory.parameters}

    def state_dict(self, inventory: Inventory) -> Saved:
        """Each changed value. "in_place" marks one that is still the object that was built,
        "at_start" one that only `on_fit_start` changed, and "persistent" is a buffer's flag."""
        now = {key: (value, look) for key, value, look in _attributes(inventory)}
        for (name, attribute), look in self._started.items():
            gone = look.persistent is not None and (name, attribute) not in now
            if gone and getattr(inventory.owners.get(name), attribute, True) is None:
                now[name, attribute] = None, _Look(_NONE)  # torch lists no buffer that is None.
        # A flag may say that such an object has been made, and at a resume it won't have been.
        with_late_objects = {key[0] for key, found in now.items() if self._is_late(key, *found)}

        saved: Saved = {}
        for key, (value, look) in now.items():
            name, attribute = key
            started = self._started.get(key, _ABSENT)
            changed = look.fingerprint not in (None, self._built.get(key, _ABSENT).fingerprint)
            is_flag = isinstance(value, bool) and attribute != "training"
            will_exist = name in self._owners or name in inventory.parameters
            if changed and will_exist and not (is_flag and name in with_late_objects):
                saved.setdefault(name, {})[attribute] = {
                    "value": value,
                    "in_place": look.identity == started.identity and _is_mutable(value),
                    "at_start": look.fingerprint == started.fingerprint,
                    "persistent": look.persistent,
                }
        return saved

    def _is_late(self, key: Key, value: Any, look: _Look) -> bool:
        """Whether this is an object that can't be saved, and that the start didn't make."""
        was_absent = self._started.get(key, _ABSENT).fingerprint in (_NONE, _ABSENT.fingerprint)
        return was_absent and look.fingerprint is None and not callable(value)

    def load_state_dict(self, inventory: Inventory, saved: Saved, *, switches: bool = True) -> None:
        """Without `switches`, what is frozen or in eval mode stays as it is."""
        modes = {}
        for name, entries in saved.items():
            owner = inventory.owners.get(name, inventory.parameters.get(name))
            for attribute, entry in entries.items() if owner is not None else ():
                # What on_fit_start has set again may depend on the rank or the run's length.
                if entry["at_start"] and self._start_changed((name, attribute)):
                    continue
                if attribute == "training" and isinstance(owner, nn.Module):
                    modes[name] = entry["value"]
                elif switches or not isinstance(owner, Tensor):
                    _set(owner, attribute, entry)
        if switches and modes:
            modules = {n: m for n, m in inventory.owners.items() if isinstance(m, nn.Module)}
            set_modes([(module, modes.get(n, module.training)) for n, module in modules.items()])

    def _start_changed(self, key: Key) -> bool:
        built, started = self._built.get(key, _ABSENT), self._started.get(key, _ABSENT)
        return bool(built.fingerprint != started.fingerprint)

    def keep_saving(self, inventory: Inventory, saved: Saved) -> None:
        """Call this once `saved` is restored. A second fit in one process begins with objects that
        the first has changed, and a new process would not."""
        for key, look in _looks(inventory).items() if saved else ():
            was_built_so = look.fingerprint == self._built.get(key, _ABSENT).fingerprint
            if was_built_so and key[1] in saved.get(key[0], ()):
                self._built[key] = self._started[key] = self._started[key]._replace(fingerprint="")


def _is_mutable(value: Any) -> bool:
    return not isinstance(value, int | float | complex | str | bytes | tuple | None)


def _looks(inventory: Inventory) -> dict[Key, _Look]:
    return {key: look for key, _, look in _attributes(inventory)}


def _attributes(inventory: Inventory) -> Iterator[tuple[Key, Any, _Look]]:
    extras = {*map(id, inventory.state.extras.values())}
    for name, owner in inventory.owners.items():
        attributes = vars(owner)
        if isinstance(owner, nn.Module):
            attributes = {k: attributes[k] for k in attributes if k not in _OF_EVERY_MODULE}
            yield from _tensors(name, owner, inventory)
        elif isinstance(owner, Optimizer):
            attributes = {k: attributes[k] for k in attributes if k not in _IN_THE_STATE_DICT}
        elif id(owner) in extras:
            # Its own state_dict() has the last word, and saving its tensors twice would be a waste.
            plain = (k for k, v in attributes.items() if isinstance(v, int | float) and k[0] != "_")
            attributes = {key: attributes[key] for key in plain}
        for key, value in attributes.items():
            yield (name, key), value, _Look(_or_none(fingerprint, value), id(value))
    for name, parameter in inventory.parameters.items():
        yield (name, "requires_grad"), parameter.requires_grad, _Look(parameter.requires_grad)


def _tensors(
    name: str, module: nn.Module, inventory: Inventory
) -> Iterator[tuple[Key, Any, _Look]]:
    """Of a tensor that a state dict holds, only a change of its layout counts."""
    for key, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
        persistent = inventory.is_in_a_state_dict(joined(name, key), buffer)
        described = _or_none(layout_of if persistent else fingerprint, buffer)
        yield (name, key), buffer, _Look(described, id(buffer), persistent)
    for key, parameter in module.named_parameters(recurse=False):
        saved = inventory.is_in_a_state_dict(joined(name, key), parameter)
        if not (saved or inventory.is_trained(parameter) or nn.parameter.is_lazy(parameter)):
            value = parameter.detach()
            yield (name, key), value, _Look(_or_none(fingerprint, value, _PARAMETER_SAMPLE))


def _or_none(describe: Any, *arguments: Any) -> Any:
    try:
        return describe(*arguments)
    except Opaque:
        return None


def _set(owner: Any, key: str, entry: Mapping[str, Any]) -> None:
    current, value = getattr(owner, key, None), entry["value"]
    if isinstance(current, nn.Parameter):
        if not refill(current, value):
            current.data = value
    elif entry["in_place"] and refill(current, value):
        pass
    elif entry.get("persistent") is not None and not hasattr(owner, key):
        owner.register_buffer(key, value, entry["persistent"])
    elif key in vars(owner):  # Past any __setattr__, which may refuse what the class did itself.
        vars(owner)[key] = value
    else:
        setattr(owner, key, value)
