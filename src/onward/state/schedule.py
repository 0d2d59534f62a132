"""Resuming a learning rate and its schedule when the user may have changed either.

A scheduler's saved state overrides how it was built, so loading it would silently undo a change.
Comparing how it was built then with how it is built now shows what the user means.
"""

import copy
import inspect
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from onward.errors import some, warn_of_change
from onward.torchutil.tree import digest, leaves

# Values that torch derives from the others; they would only clutter a message.
_DERIVED = ("_last_lr", "base_lrs", "initial_lr")


def parameters_of_step(scheduler: Any) -> list[inspect.Parameter]:
    try:
        every = inspect.signature(scheduler.step).parameters.values()
    except (AttributeError, ValueError):
        return []
    return [entry for entry in every if entry.kind not in (entry.VAR_POSITIONAL, entry.VAR_KEYWORD)]


def required_by_step(scheduler: Any) -> list[str]:
    return [entry.name for entry in parameters_of_step(scheduler) if entry.default is entry.empty]


def needs_metric(scheduler: Any) -> bool:
    return isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)


def hyperparameters_of(optimizer: Any) -> list[dict[str, Any]]:
    return [
        {key: copy.deepcopy(value) for key, value in group.items() if not key.startswith("param")}
        for group in optimizer.param_groups
    ]


@contextmanager
def keeping_settings(optimizers: Iterable[Any], schedulers: Iterable[Any]) -> Iterator[None]:
    """Whatever the block loads, the hyperparameters and the schedulers end as they were."""
    settings = [(optimizer, hyperparameters_of(optimizer)) for optimizer in optimizers]
    states = [(scheduler, copy.deepcopy(scheduler.state_dict())) for scheduler in schedulers]
    yield
    for optimizer, groups in settings:
        for group, values in zip(optimizer.param_groups, groups, strict=True):
            group.update(values)
    for scheduler, state in states:
        scheduler.load_state_dict(state)


class Schedule:
    """An optimizer's hyperparameters and its scheduler, if it has one, for a run of `length`.

    `fresh` says that they are as the user built them, and have not been trained with.
    `built` gives the hyperparameters as the user built them, if they may have been changed since.
    """

    def __init__(
        self,
        optimizer: Any,
        scheduler: Any,
        length: int | None,
        *,
        fresh: bool,
        built: list[dict[str, Any]] | None = None,
    ) -> None:
        self.optimizer, self.scheduler = optimizer, scheduler
        self._length, self._fresh = length, fresh
        self._steps = 0
        self._built: dict[str, Any] = self._settings() | ({"optimizer": built} if built else {})

    def _settings(self) -> dict[str, Any]:
        absent = self.scheduler is None
        return {
            "optimizer": hyperparameters_of(self.optimizer),
            "kind": None if absent else type(self.scheduler).__name__,
            "scheduler": {} if absent else copy.deepcopy(self.scheduler.state_dict()),
        }

    def step(self, *metric: float) -> None:
        self._steps += 1
        if self.scheduler is not None:
            self.scheduler.step(*metric)

    def state_dict(self) -> dict[str, Any]:
        now = self._settings()
        return {"built": self._built, "now": now, "steps": self._steps, "length": self._length}

    def load_state_dict(self, saved: Mapping[str, Any], *, in_place: bool = False) -> None:
        """Call this after the optimizer's own state has been restored. `in_place` says that these
        very objects stood at the saved step, so that whatever differs was changed by hand."""
        self._steps = saved["steps"]
        before, built = saved["now" if in_place else "built"], self._built
        if not self._fresh:
            self._built = saved["built"]
            built = built if in_place else before
        changes = _differences(before, built)
        resized = self.scheduler is not None and saved["length"] != self._length
        # A function's view of the run's length can't be compared, so assume that it changed.
        opaque = resized and "lr_lambdas" in repr(built["scheduler"])
        fed = needs_metric(self.scheduler) or required_by_step(self.scheduler)
        replay = self.scheduler is not None and not fed
        if before["kind"] != built["kind"] or (replay and self._fresh and (changes or opaque)):
            self._set_hyperparameters(built["optimizer"])
            self._replay(self._steps if replay else 0)
        else:
            self._set_hyperparameters(map(_changed, before["optimizer"], built["optimizer"]))
            if self.scheduler is not None:
                changed = _changed(before["scheduler"], built["scheduler"])
                self.scheduler.load_state_dict({**saved["now"]["scheduler"], **changed})
        rate = f"The learning rate is now {float(self.optimizer.param_groups[0].get('lr', 0)):.3g}."
        if changes:
            warn_of_change(
                f"Applied from here on, as changed since the checkpoint: {some(changes)}. {rate}"
            )
        elif opaque:
            warn_of_change(
                f"The run's length changed. Its schedule is applied as it is now defined. {rate}"
            )
        elif resized:
            warn_of_change(
                f"The run's length changed from {saved['length']} to {self._length} steps, but its "
                "schedule did not. That goes on as it was built, and a cosine rises again past "
                f"its end. Build it with the new length to have that applied. {rate}"
            )

    @property
    def steps(self) -> int:
        return self._steps

    def catch_up(self, steps: int) -> None:
        """As if it had been stepped that often since it was built, and nothing else had acted."""
        self._steps = steps
        self._set_hyperparameters(self._built["optimizer"])
        if self.scheduler is not None:
            self.scheduler.load_state_dict(copy.deepcopy(self._built["scheduler"]))
            self._replay(steps)

    def follow_its_function(self) -> None:
        """A LambdaLR's function isn't saved, so a new one would apply only from the next step."""
        if not isinstance(self.scheduler, torch.optim.lr_scheduler.LambdaLR):
            return
        scheduler, groups = self.scheduler, self.optimizer.param_groups
        pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
        rates = [base * function(scheduler.last_epoch) for base, function in pairs]
        if [*map(float, rates)] != [*map(float, scheduler.get_last_lr())]:
            self._set_hyperparameters({"lr": rate} for rate in rates)
            warn_of_change(f"The schedule changed. The learning rate is now {groups[0]['lr']:.3g}.")

    def _set_hyperparameters(self, groups: Any) -> None:
        for group, values in zip(self.optimizer.param_groups, groups, strict=False):
            group.update(copy.deepcopy(values))

    def _replay(self, steps: int) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*lr_scheduler.step")  # no update has come yet
            for _ in range(steps):
                self.scheduler.step()


def states_of(schedules: list[Schedule]) -> dict[str, Any]:
    """For the schedules of the optimizers that share a loss."""
    first, *further = (schedule.state_dict() for schedule in schedules)
    return {"schedule": first} | ({"further_schedules": further} if further else {})


def load_states(
    schedules: list[Schedule], saved: Mapping[str, Any], *, in_place: bool = False
) -> None:
    states = saved["schedule"], *saved.get("further_schedules", ())
    for schedule, state in zip(schedules, states, strict=False):
        schedule.load_state_dict(state, in_place=in_place)


def _changed(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in now.items() if k in before and digest(before[k]) != digest(v)}


def _differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    if before["kind"] != now["kind"]:
        return [f"the scheduler from {before['kind']} to {now['kind']}"]
    old, new = dict(leaves(before)), dict(leaves(now))
    found = {path: f"{path} from {old[path]} to {new[path]}" for path in _changed(old, new)}
    # A key that only one side has, such as a milestone. An optimizer's come with torch's version.
    lone = sorted(path for path in old.keys() ^ new.keys() if path.startswith("scheduler/"))
    found |= {path: f"{path} {'added' if path in new else 'removed'}" for path in lone}
    chosen = [text for path, text in found.items() if not any(word in path for word in _DERIVED)]
    return chosen or [*found.values()]
