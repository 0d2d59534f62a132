"""The state that no state dict holds: whatever a run has changed in the job's objects.

That is plain attributes, buffers that aren't persistent or have changed their layout, and which
parts are frozen or in eval mode. Only changes are saved. So the rest costs no space, and an edit to
the script still takes effect.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from onward.errors import some, warn
from onward.state.attributes import fingerprint, objects_in, refill, refilled, tensor_ids_in
from onward.state.census import ABSENT, Census, Key, Look, look_at
from onward.state.inventory import Inventory, is_optimizer, joined
from onward.state.late_parts import Part, label_of, parts_among
from onward.state.portable import Portable, Unknown
from onward.torchutil.modules import set_modes

Entry = dict[str, Any]
"""A "value". "in_place" lists the places in it that still hold what was built, "at_start" marks
one that only `on_fit_start` changed, and "persistent" is a buffer's flag."""
Saved = dict[str, dict[str, Entry]]
"""By owner and attribute."""


class FoundState:
    def __init__(self, inventory: Inventory) -> None:
        self._owners: set[str] = set()
        self._objects: dict[str, Any] = {}
        self.note_start(inventory)
        self._built = dict(self._started)
        # What a resume has left for the run to make again.
        self._left_out: dict[Key, Entry] = {}
        self._missing: set[Part] = set()

    def note_start(self, inventory: Inventory) -> None:
        """Call this after `on_fit_start`. What is there now will be there at a resume too."""
        census = Census(inventory)
        self._started, self._parts = census.looks, census.parts
        self._owners |= {*inventory.owners, *inventory.parameters}
        self._objects |= {f"owner/{name}": owner for name, owner in inventory.owners.items()}
        for key, look in census.looks.items():
            for index, item in enumerate(look.objects):
                self._objects[f"{label_of(item)} {index} in {joined(*key)}"] = item

    def sections(self, inventory: Inventory) -> dict[str, Any]:
        """Each changed value under "found", and what can't be saved under "late_parts"."""
        census, portable = self._census(inventory), Portable(inventory, self._objects)
        entries, late = dict(self._left_out), {*census.modules_and_hooks}
        for key, look in census.looks.items():
            if not self._has_changed(key, look, inventory):
                continue
            value = census.packed(key, portable)
            if not objects_in(value):
                entries[key] = self._entry(key, look, value)
            elif key[1] == "state" and is_optimizer(inventory.owners[key[0]]):
                warn(
                    f"The state of {key[0]} is left out of the optimizer's state_dict() and can't "
                    "be saved otherwise, so a resume would lose it. Add it to state_dict()."
                )
            elif not tensor_ids_in(value):  # Otherwise it is some output of the last batch.
                late |= parts_among(*key, look.objects)
        saved: Saved = {}
        for (name, attribute), entry in entries.items():
            saved.setdefault(name, {})[attribute] = entry
        late = (late - self._parts) | self._missing
        return {"found": saved, "late_parts": sorted(map(tuple, late))}

    def _census(self, inventory: Inventory) -> Census:
        census = Census(inventory)
        for key, look in self._started.items():  # torch lists no buffer that is None.
            gone = look.persistent is not None and key not in census.looks
            if gone and getattr(inventory.owners.get(key[0]), key[1], True) is None:
                census.values[key], census.looks[key] = None, look_at(None)
        return census

    def _has_changed(self, key: Key, look: Look, inventory: Inventory) -> bool:
        if key[0] in self._owners:
            before = (self._built.get(key, ABSENT), self._started.get(key, ABSENT))
            return any(look.fingerprint != other.fingerprint for other in before)
        # A plain object that the run has made is saved whole, with the attribute that holds it.
        owner = inventory.owners.get(key[0], inventory.parameters.get(key[0]))
        is_plain = not (isinstance(owner, nn.Module | Tensor) or is_optimizer(owner))
        return not (is_plain or look.persistent)

    def _entry(self, key: Key, look: Look, value: Any) -> Entry:
        started = self._started.get(key, ABSENT)
        in_place = [
            at for at, it in look.mutable_parts.items() if started.mutable_parts.get(at) is it
        ]
        return {
            "value": value,
            "in_place": in_place,
            "at_start": look.fingerprint == started.fingerprint,
            "persistent": look.persistent,
        }

    def expect(self, late_parts: Iterable[Any]) -> None:
        """Call this first, with the checkpoint's section of that name."""
        late = {*map(Part._make, late_parts)}
        self._missing, self._parts = late - self._parts, self._parts - late

    def load_state_dict(
        self, inventory: Inventory, saved: Saved, *, switches: bool = True
    ) -> list[str]:
        """Without `switches`, what is frozen or in eval mode stays as it is. Returns the names of
        the attributes that refer to something that this job doesn't have."""
        modes, portable, lost = {}, Portable(inventory, self._objects), []
        self._left_out = {}
        for name, entries in saved.items():
            owner = inventory.owners.get(name, inventory.parameters.get(name))
            for attribute, entry in entries.items():
                # What on_fit_start has set again may depend on the rank or the run's length.
                if entry["at_start"] and self._start_changed((name, attribute)):
                    continue
                if attribute == "training" and isinstance(owner, nn.Module):
                    modes[name] = entry["value"]
                elif self._is_left_to_the_run((name, attribute), entry):
                    self._left_out[name, attribute] = entry
                elif owner is not None and (switches or not isinstance(owner, Tensor)):
                    try:
                        _set(owner, attribute, portable.unpack(entry["value"]), entry)
                    except Unknown:
                        # Outside a fit, nobody misses what on_fit_start makes.
                        lost += [] if entry["at_start"] else [joined(name, attribute)]
        if switches and modes:
            modules = {n: m for n, m in inventory.owners.items() if isinstance(m, nn.Module)}
            set_modes([(module, modes.get(n, module.training)) for n, module in modules.items()])
        return lost

    def _start_changed(self, key: Key) -> bool:
        built, started = self._built.get(key, ABSENT), self._started.get(key, ABSENT)
        return built.fingerprint != started.fingerprint

    def _is_left_to_the_run(self, key: Key, entry: Entry) -> bool:
        """Whether it belongs to a missing part, or may be the guard of one."""
        if entry.get("persistent") or key[1] in ("training", "requires_grad"):
            return False
        if key[0] not in self._owners:
            return any(part.name == key[0] for part in self._missing)
        blank, is_flag = self._started.get(key, ABSENT).blank, type(entry["value"]) is bool
        return any(part.may_be_guarded_by(key[0], blank, is_flag) for part in self._missing)

    def keep_saving(self, inventory: Inventory, saved: Saved) -> None:
        """Call this once `saved` is restored. A second fit in one process begins with objects that
        the first has changed, and a new process would not."""
        for key, look in Census(inventory).looks.items() if saved else ():
            was_built_so = look.fingerprint == self._built.get(key, ABSENT).fingerprint
            if was_built_so and key[1] in saved.get(key[0], ()) and key not in self._left_out:
                self._built[key] = replace(self._built[key], fingerprint="")
                self._started[key] = replace(self._started.get(key, ABSENT), fingerprint="")

    @property
    def awaits_late_parts(self) -> bool:
        return bool(self._missing)

    def check_late_parts(self, inventory: Inventory) -> None:
        """Call this after a resume's first step, which has had to make them again."""
        census, portable = Census(inventory), Portable(inventory, self._objects)
        missing, left_out, self._missing, self._left_out = self._missing, self._left_out, set(), {}
        lost = [
            joined(*key)
            for key, entry in left_out.items()
            if fingerprint(census.packed(key, portable))[0] != fingerprint(entry["value"])[0]
        ]
        if lost or any(part.computes for part in missing - census.parts):
            with_it = f" The value of {some(lost, 3)} is lost with it." if lost else ""
            warn(
                f"The run had added {some(sorted(map(str, missing)), 3)}, which a checkpoint can't "
                f"hold.{with_it} So its end may differ from an unbroken run's. Make such a part in "
                "__init__, or in a callback's on_fit_start, where run.step is the resumed step."
            )


def _set(owner: Any, key: str, value: Any, entry: Mapping[str, Any]) -> None:
    current = getattr(owner, key, None)
    if isinstance(current, nn.Parameter) and not isinstance(value, nn.Parameter):
        if not refill(current, value):
            current.data = value
        return
    value = refilled(current, value, {*entry["in_place"]})
    if entry.get("persistent") is not None and not hasattr(owner, key):
        owner.register_buffer(key, value, entry["persistent"])
    elif key in vars(owner):  # Past any __setattr__, which may refuse what the class did itself.
        vars(owner)[key] = value
    else:
        setattr(owner, key, value)
