"""Callbacks, and the view of a run that they get."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from onward import rng
from onward.conf import Cadence, TrainingConf
from onward.distributed import World
from onward.errors import InputError, some, suggest, warn
from onward.scalars import Scalar, as_scalar
from onward.state import TrainState


class Run:
    """What a callback may know about the run and ask of it. The attributes are for reading."""

    def __init__(
        self,
        state: TrainState,
        conf: TrainingConf,
        device: torch.device,
        world: World,
        run_dir: Path | None,
    ) -> None:
        self.state, self.conf, self.device, self.run_dir = state, conf, device, run_dir
        self.rank, self.world_size = world.rank, world.size
        self.max_steps: int | None = conf.max_steps
        """None when a stream is trained on for `max_epochs`."""
        self.steps_per_epoch: int | None = None
        """None for a stream."""
        self.epoch = 0
        """The epoch that this step belongs to, counted from 0."""
        self.examples = 0
        """In this step, over all ranks; in `on_validation_step`, in that batch."""
        self.weight: Scalar = 0
        """Their total "weight", such as their tokens. It may be a tensor on the GPU."""
        self.updated = False
        """Whether the step's update was applied."""
        self.ends_epoch = False
        self.is_last_step = False
        self._logged: dict[str, Scalar] = {}
        self._stop_requested = False

    @property
    def step(self) -> int:
        """The number of steps completed."""
        return self.state.step

    def due(self, cadence: Cadence) -> bool:
        """Whether something with this cadence is due after the step just completed."""
        if self.step == 0 or self.is_last_step:
            return self.step > 0
        return self.ends_epoch if isinstance(cadence, str) else self.step % cadence == 0

    def log(
        self, values: Mapping[str, Any] | str | None = None, value: Any = None, /, **named: Any
    ) -> None:
        """Add numbers to this step's record: `log({"a/b": 1})`, `log("a/b", 1)` or `log(b=1)`.

        A key that several ranks log becomes the mean of their values.
        """
        given = {values: value} if isinstance(values, str) else {**(values or {}), **named}
        for key, number in given.items():
            if not isinstance(key, str) or key == "step":
                raise InputError(f'A logged key is any string but "step", not {key!r}.')
            self._logged[key] = as_scalar(number, f"The logged value {key!r}")

    def stop(self) -> None:
        """End the run for good after this step, on every rank."""
        self._stop_requested = True

    def _take_logged(self, world: World) -> dict[str, float]:
        """What all ranks logged since the last call. Where they agree, the value is exact."""
        mine, self._logged = self._logged, {}
        by_key: dict[str, list[float]] = {}
        for logged in world.gather(
            {k: v.item() if torch.is_tensor(v) else v for k, v in mine.items()}
        ):
            for key, value in logged.items():
                by_key.setdefault(key, []).append(value)
        return {
            key: values[0] if len(set(values)) == 1 else sum(values) / len(values)
            for key, values in by_key.items()
        }


class Callback:
    """Override the hooks that you need. They run on every rank, with the generators seeded."""

    def on_fit_start(self, run: Run) -> None:
        """On a resume, `run.step` is the resumed step; the state is restored after this hook."""

    def on_checkpoint_load(self, run: Run, checkpoint: dict[str, Any]) -> None:
        """On a resume, with what this callback put into `checkpoint` when it was saved."""

    def on_batch_start(self, run: Run) -> None:
        """Once a step, before its examples are loaded."""

    def on_step_end(self, run: Run) -> None:
        """After the update, while the gradients are still there."""

    def on_epoch_end(self, run: Run) -> None:
        """After `on_step_end` of an epoch's last step."""

    def on_validation_start(self, run: Run) -> None:
        """The place to reset sums, since a signal may cut a validation short."""

    def on_validation_step(self, run: Run, batch: Any, outputs: Any) -> None:
        """After each of this rank's validation batches, with the loss function's "outputs"."""

    def on_validation_end(self, run: Run, metrics: dict[str, float]) -> None:
        """With the figures over all ranks. What is added to `metrics` is logged too."""

    def on_log(self, run: Run, values: Mapping[str, float]) -> None:
        """With newly logged values, which are the same on every rank."""

    def on_checkpoint_save(self, run: Run, checkpoint: dict[str, Any]) -> None:
        """Put this callback's state into `checkpoint`, a dict of its own."""

    def on_fit_end(self, run: Run) -> None:
        """When the run has finished or stopped early; not when it is interrupted or fails."""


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


class Hooks:
    """Calls the hooks that someone overrides."""

    def __init__(self, callbacks: list[Any], run: Run) -> None:
        self._run = run
        # Named by class rather than by place, so that adding a callback disturbs no other's state.
        seen: Counter[str] = Counter()
        self._callbacks = {}
        for callback in callbacks:
            name = type(callback).__name__
            seen[name] += 1
            self._callbacks[name if seen[name] == 1 else f"{name}#{seen[name]}"] = callback
        self.overridden: dict[str, list[Callable[..., None]]] = {
            name: [getattr(callback, name) for callback in callbacks if _overrides(callback, name)]
            for name in _NAMES
        }

    def seed(self, name: str, place: int = 0) -> None:
        # Alike on all ranks, so that a hook which perturbs the weights keeps the replicas equal.
        run, hook = self._run, _NAMES.index(name)
        rng.seed_all(rng.derive(run.conf.seed, rng.Purpose.HOOK, run.step, hook, place), run.device)

    def call(self, name: str, *args: Any, place: int = 0) -> None:
        if hooks := self.overridden[name]:
            self.seed(name, place)
            for hook in hooks:
                hook(self._run, *args)

    def collect_states(self, *, trial: bool = False) -> dict[str, dict[str, Any]]:
        """Each callback's state. A trial asks stand-ins, so that none counts it as a save."""
        self.seed("on_checkpoint_save")
        logged, self._run._logged = self._run._logged, {}
        states: dict[str, dict[str, Any]] = {name: {} for name in self._callbacks}
        for name, callback in self._callbacks.items():
            if _overrides(callback, "on_checkpoint_save"):
                asked = _stand_in(callback) if trial else callback
                asked.on_checkpoint_save(self._run, states[name])
        dropped, self._run._logged = self._run._logged, logged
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
            else:
                warn(f"The callback {name} is new since the checkpoint, so it starts afresh.")
        if gone := [name for name in states if states[name] and name not in self._callbacks]:
            warn(f"The checkpoint holds the state of {some(gone)}, which this run doesn't have.")


def _stand_in(callback: Any) -> Any:
    twin = copy.copy(callback)
    for name, value in getattr(twin, "__dict__", {}).items():
        if isinstance(value, list | dict | set):
            vars(twin)[name] = copy.copy(value)
    return twin
