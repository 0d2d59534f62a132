"""The best score so far, and the criterion that stops a run when it doesn't improve."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from onward.conf import StopCriterionConf
from onward.errors import InputError, suggest, warn


class Best:
    """The first finite score, replaced by any that is better by more than `min_delta`."""

    def __init__(self, metric: str | None, mode: str, min_delta: float | None = None) -> None:
        self.metric, self.mode, self._min_delta = metric, mode, min_delta or 0.0
        self.value: float | None = None
        self.step: int | None = None

    def offer(self, value: float, step: int) -> None:
        if math.isfinite(value) and (self.value is None or self._gain(value) > self._min_delta):
            self.value, self.step = value, step

    def _gain(self, value: float) -> float:
        assert self.value is not None
        return self.value - value if self.mode == "min" else value - self.value

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self.metric, "mode": self.mode, "value": self.value, "step": self.step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (state["metric"], state["mode"]) == (self.metric, self.mode):
            self.value, self.step = state["value"], state["step"]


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

    def require_metric(self, logged: Collection[str]) -> None:
        metric = self.conf.metric
        if metric is None or metric in logged or self._warned:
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
