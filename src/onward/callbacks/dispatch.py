"""Calling the callbacks' hooks, and collecting their states."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from onward.callbacks.base import Callback
from onward.callbacks.inbox import Inbox
from onward.callbacks.run import Run
from onward.callbacks.scorer import Scorer
from onward.errors import InputError, some, suggest, warn, warn_of_change
from onward.state.inventory import is_onwards
from onward.torchutil import rng

# A hook's place in this list is part of its seed: add new ones at the end.
_NAMES = (
    "on_fit_start",
    "on_checkpoint_load",
    "on_batch_start",
    "on_step_end",
    "on_epoch_end",
    "on_validation_start",
    "on_validation_step",
    "on_validation_end",
    "on_log",
    "on_checkpoint_save",
    "on_fit_end",
    "on_before_update",
)


def check_callbacks(callbacks: Iterable[Any]) -> list[Any]:
    if not isinstance(callbacks, Iterable) or isinstance(callbacks, Mapping):
        raise InputError("callbacks must be a list of callbacks.")
    callbacks = list(callbacks)
    for callback in callbacks:
        if isinstance(callback, type) or not any(hasattr(callback, name) for name in _NAMES):
            raise InputError(f"{callback!r} is no callback: pass an instance of a Callback.")
        for name in dir(type(callback)):
            if name.startswith("on_") and name not in _NAMES:
                owner = type(callback).__name__
                warn(f"{owner}.{name} is no hook, so it is never called. {suggest(name, _NAMES)}")
    return callbacks


def _overrides(callback: Any, name: str) -> bool:
    hook = getattr(callback, name, None)
    return hook is not None and getattr(hook, "__func__", None) is not getattr(Callback, name)


_under_way: list[tuple[str, Any, Mapping[str, Any]]] = []
"""The hooks that are running: each one's name, itself, and the callbacks that it is among."""


@contextmanager
def hooks_apart(callbacks: list[Any], run: Run, inbox: Inbox) -> Iterator["Hooks"]:
    """The hooks for a validation that isn't the run's own.

    Inside another validation, only a Scorer takes part. Any other callback would lose the sums
    that it has begun, or call for this validation again, without end.
    """
    with ExitStack() as stack:
        chosen = []
        for callback in callbacks:
            calls = [call for call in _under_way if id(callback) in map(id, call[2].values())]
            validating = [hook for name, hook, _ in calls if name.startswith("on_validation")]
            if isinstance(callback, Scorer):
                if any(getattr(hook, "__self__", None) is callback for hook in validating):
                    continue
                stack.enter_context(callback.set_aside(run, in_hook=bool(calls)))
            elif validating:
                continue
            chosen.append(callback)
        yield Hooks(chosen, run, inbox)


class Hooks:
    """Calls the hooks that someone overrides."""

    def __init__(self, callbacks: list[Any], run: Run, inbox: Inbox) -> None:
        self._run, self._inbox = run, inbox
        # Named by class rather than by place, so that adding a callback disturbs no other's state.
        seen: Counter[str] = Counter()
        self._callbacks = {}
        for callback in callbacks:
            name = type(callback).__name__
            seen[name] += 1
            self._callbacks[name if seen[name] == 1 else f"{name}#{seen[name]}"] = callback
        self._scorers = [callback for callback in callbacks if isinstance(callback, Scorer)]
        self.overridden: dict[str, list[Callable[..., None]]] = {
            name: [getattr(callback, name) for callback in callbacks if _overrides(callback, name)]
            for name in _NAMES
        }

    def note_loading(self) -> None:
        for scorer in self._scorers:
            scorer.note_loading(self._run)

    def named(self) -> Mapping[str, Any]:
        """The callbacks, by the names under which their states are saved."""
        return self._callbacks

    def is_overridden_by_user(self, name: str) -> bool:
        """Whether a callback other than Onward's own has this hook."""
        callbacks = self._callbacks.values()
        return any(_overrides(it, name) and not is_onwards(type(it)) for it in callbacks)

    def seed(self, name: str, place: int = 0) -> None:
        # Alike on all ranks, so that a hook which perturbs the weights keeps the replicas equal.
        run, hook = self._run, _NAMES.index(name)
        rng.seed_all(rng.derive(run.conf.seed, rng.Purpose.HOOK, run.step, hook, place), run.device)

    def call(self, name: str, *args: Any, place: int = 0) -> None:
        if hooks := self.overridden[name]:
            self.seed(name, place)
            for hook in hooks:
                _under_way.append((name, hook, self._callbacks))
                try:
                    hook(self._run, *args)
                finally:
                    _under_way.pop()

    def collect_states(self, *, trial: bool = False) -> dict[str, dict[str, Any]]:
        """Each callback's state. A trial asks copies of them, so that none counts it as a save."""
        self.seed("on_checkpoint_save")
        logged, self._inbox.logged = self._inbox.logged, {}
        states: dict[str, dict[str, Any]] = {name: {} for name in self._callbacks}
        try:
            for name, callback in self._callbacks.items():
                if _overrides(callback, "on_checkpoint_save"):
                    asked = _shallow_copy(callback) if trial else callback
                    asked.on_checkpoint_save(self._run, states[name])
        finally:
            dropped, self._inbox.logged = self._inbox.logged, logged
        if dropped:
            warn("What on_checkpoint_save logs is dropped: the log must not depend on the saves.")
        return states

    def load_states(self, states: Mapping[str, dict[str, Any]]) -> None:
        self.seed("on_checkpoint_load")
        for name, callback in self._callbacks.items():
            if not _overrides(callback, "on_checkpoint_load"):
                continue
            if name in states:
                callback.on_checkpoint_load(self._run, states[name])
            elif not _comes_with_a_problem(callback):
                warn_of_change(
                    f"The callback {name} is new since the checkpoint, so it starts afresh."
                )
        if gone := [name for name in states if states[name] and name not in self._callbacks]:
            warn_of_change(
                f"The checkpoint holds the state of {some(gone)}, which this run doesn't have."
            )


def _comes_with_a_problem(callback: Any) -> bool:
    """A physics Problem adds callbacks by itself, and a later release may add more. The user has
    changed nothing then. This goes by name, since this layer can't import that one."""
    return type(callback).__module__.startswith("onward.physics.")


def _shallow_copy(callback: Any) -> Any:
    twin = copy.copy(callback)
    for name, value in getattr(twin, "__dict__", {}).items():
        if isinstance(value, list | dict | set):
            vars(twin)[name] = copy.copy(value)
    return twin
