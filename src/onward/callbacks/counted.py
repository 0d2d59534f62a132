"""Schedulers whose `step` must be told how far the run is, as timm's must."""

from collections.abc import Mapping
from typing import Any

from onward.errors import InputError
from onward.state.schedule import parameters_of_step, required_by_step

_EPOCH_COUNTS = {"epoch", "epochs", "current_epoch", "num_epochs"}
_STEP_COUNTS = {"step", "steps", "global_step", "current_step", "num_steps", "num_updates"}
_COUNTS = _EPOCH_COUNTS | _STEP_COUNTS | {"iteration", "iter", "it", "t", "count"}


class Counted:
    """Keeps the count, so that the scheduler can be stepped, saved and replayed as torch's are."""

    def __init__(self, scheduler: Any, method: str) -> None:
        self.scheduler, self._method, self._count = scheduler, method, 0

    def step(self) -> None:
        self._advance()

    def _advance(self, *metric: float) -> None:
        self._count += 1
        getattr(self.scheduler, self._method)(self._count, *metric)

    def state_dict(self) -> dict[str, Any]:
        own = {"onward_count": self._count, "class": type(self.scheduler).__name__}
        return {**self.scheduler.state_dict(), **own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        inner = dict(state)
        self._count, _ = inner.pop("onward_count"), inner.pop("class")
        self.scheduler.load_state_dict(inner)


class CountedPlateau(Counted):
    """Its `step` requires the metric, which tells a resume that it can't be replayed."""

    def step(self, metric: float) -> None:  # type: ignore[override]
        self._advance(metric)


def steppable(scheduler: Any, interval: str | None, metric: str | None) -> Any:
    """`scheduler`, in a form that takes `step()`, or `step(value)` if there is a `metric`."""
    name, required = type(scheduler).__name__, required_by_step(scheduler)
    first = required[0] if required else None
    counted = first in _COUNTS
    if metric is not None:
        # A logged count, such as "epoch", may itself be what drives the scheduler.
        counted &= len(parameters_of_step(scheduler)) > 1 and first != metric.rpartition("/")[2]
    if len(required) > counted + (metric is not None):
        raise InputError(
            f"{name}.step takes {', '.join(required)}. A plateau scheduler needs a metric, such as "
            'metric="validation/loss". For anything else, wrap it in a class whose step() takes '
            "no argument."
        )
    if not counted:
        return scheduler
    # Built with t_in_epochs=False, timm's ignore step() and count in step_update().
    by_update = getattr(scheduler, "t_in_epochs", True) is False
    if by_update and interval != "step":
        raise InputError(f'This {name} counts updates. Use interval="step", without a metric.')
    if first in _EPOCH_COUNTS and not by_update and interval == "step":
        raise InputError(
            f"{name}.step takes the epoch, so after every update it would run through its schedule "
            'too early. Use LRSchedulerCallback(make, interval="epoch").'
        )
    kind = Counted if metric is None else CountedPlateau
    return kind(scheduler, "step_update" if by_update else "step")
