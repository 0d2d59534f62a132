"""Where a run stands beside its step, and whether it is over."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from onward.conf import StopCriterionConf


@dataclass
class Progress:
    stop_conf: dict[str, Any]
    epoch: int = 0
    ends_epoch: bool = False
    stopped_by: str | None = None
    """Once the run has stopped early: "stop_criterion" or "callback"."""
    unfinished: bool = False
    """Whether the run had to leave before this step's validation was done."""
    done: list[str] = field(default_factory=list)
    """Which of "summary", "console" and "validation" this step has had."""

    def reason(self, step: int, max_steps: int | None, max_epochs: int | None) -> str | None:
        """Why the run is over, if it is."""
        if self.stopped_by is not None:
            return self.stopped_by
        if max_steps is None:  # a stream's epochs
            return "max_epochs" if self.epoch + self.ends_epoch >= (max_epochs or 0) else None
        return None if step < max_steps else "max_epochs" if max_epochs else "max_steps"

    @classmethod
    def resumed(cls, saved: Mapping[str, Any], stop: StopCriterionConf) -> Self:
        progress = cls(**saved)
        if progress.stopped_by == "stop_criterion" and progress.stop_conf != asdict(stop):
            progress.stopped_by = None  # Changing the criterion is how one asks for more.
        progress.stop_conf = asdict(stop)
        return progress
