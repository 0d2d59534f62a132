"""The criterion that stops a run when its score doesn't improve."""

from collections.abc import Collection, Mapping
from typing import Any

from onward.callbacks.run import Run
from onward.conf import StopCriterionConf
from onward.errors import InputError, suggest, warn
from onward.metrics.best import Best


class StopCriterion:
    def __init__(self, conf: StopCriterionConf) -> None:
        self.conf = conf
        self.best = Best(conf.metric, conf.mode, conf.min_delta)
        self._unchecked: tuple[float, int] | None = None
        self._warned = False

    def observe(self, values: Mapping[str, float], step: int) -> None:
        if self.conf.metric is not None and self.conf.metric in values:
            self._unchecked = (values[self.conf.metric], step)

    def should_stop(self, step: int) -> bool:
        """A check with no new value to look at stops nothing."""
        if self._unchecked is None:
            return False
        self.best.offer(*self._unchecked)
        self._unchecked = None
        return step - (self.best.step or 0) >= self.conf.patience

    def require_metric(self, logged: Collection[str], run: Run) -> None:
        metric = self.conf.metric
        if metric is None or metric in logged or self._warned or _is_still_to_come(metric, run):
            return
        message = f"The stop criterion's metric {metric!r} hasn't been logged. "
        if self.conf.strict:
            raise InputError(message + suggest(metric, logged))
        self._warned = True
        warn(message + suggest(metric, logged))

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best.state_dict(), "unchecked": self._unchecked}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.best.load_state_dict(state["best"])
        if state["best"]["metric"] == self.conf.metric:
            self._unchecked = state["unchecked"]


def _is_still_to_come(metric: str, run: Run) -> bool:
    """Whether figures of the metric's kind have not yet been due."""
    cadence = {
        "train": run.conf.summary_freq,
        "validation": run.conf.rec_validation_freq,
        "monitor": run.conf.rec_monitor_freq,
    }.get(metric.partition("/")[0], 1)
    was_due = run.epoch > 0 if isinstance(cadence, str) else run.step >= cadence
    return not (was_due or run.due(cadence))
