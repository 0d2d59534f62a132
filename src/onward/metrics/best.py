"""The best score so far."""

import math
from collections.abc import Mapping
from typing import Any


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
