"""What a run has logged: the line of the current step, the latest values, and who watches them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from onward.conf import StopCriterionConf, TrainingConf
from onward.fit.early_stop import StopCriterion
from onward.loggers.base import Logger, Loggers
from onward.metrics.best import Best
from onward.runfolder.folder import RunFolder


class RunLog:
    """Every rank keeps one, with the same values. Only rank 0's has a folder and loggers."""

    def __init__(
        self,
        conf: TrainingConf,
        stop: StopCriterionConf,
        folder: RunFolder | None,
        loggers: Iterable[Logger],
    ) -> None:
        self._folder = folder
        self.loggers = Loggers(loggers)
        self.criterion = StopCriterion(stop)
        if conf.best_metric is None:
            self.best = Best(stop.metric, stop.mode, stop.min_delta)
        else:
            self.best = Best(conf.best_metric, conf.best_mode)
        self.latest: dict[str, float] = {}
        self.line: dict[str, float] = {}

    def note(self, step: int, values: Mapping[str, float]) -> None:
        self.line |= values
        self.latest |= values
        self.criterion.observe(values, step)
        if self.best.metric is not None and self.best.metric in values:
            self.best.offer(values[self.best.metric], step)

    def write_line(self, step: int) -> None:
        """Close the step's line, so that each step is written once however many log to it."""
        line, self.line = self.line, {}
        if line:
            if self._folder is not None:
                self._folder.append(step, line)
            self.loggers.call("log", step, line)

    @contextmanager
    def last_line(self, step: int) -> Iterator[None]:
        """The block finds the last line in the file already, and may still add to it."""
        if self._folder is not None and self.line:
            self._folder.append(step, self.line)
        yield
        if self._folder is not None:
            self._folder.cut_log(step)
        self.write_line(step)

    def state_dict(self) -> dict[str, Any]:
        return {
            "line": self.line,
            "latest": self.latest,
            "best": self.best.state_dict(),
            "criterion": self.criterion.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.line, self.latest = state["line"], state["latest"]
        self.best.load_state_dict(state["best"])
        self.criterion.load_state_dict(state["criterion"])
