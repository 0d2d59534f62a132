"""What a run has logged: the line of the current step, the latest values, and who watches them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from onward.conf import StopCriterionConf, TrainingConf
from onward.errors import warn
from onward.files import replace_file
from onward.fit.early_stop import StopCriterion
from onward.loggers.base import Logger, Loggers
from onward.metrics.best import Best
from onward.runfolder.folder import RunFolder
from onward.runfolder.media import Kind, Media, list_media, media_path, read_media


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
        self.lines = 0
        """How many have been written. By this a resume tells whether the log is whole."""
        self._former_bests: list[dict[str, Any]] = []
        self.milestones: list[int] = []
        """The steps that were saved for `keep_every`, whatever that key is now."""
        self._media: dict[tuple[Kind, str], Media] = {}
        """Those of the open line's step, which the loggers get when it is closed."""
        self._at_first_step = True
        self._last_written: tuple[int, dict[str, float]] = (-1, {})

    def note(self, step: int, values: Mapping[str, float]) -> None:
        self.line |= values
        self.latest |= values
        self.criterion.observe(values, step)
        if self.best.metric is not None and self.best.metric in values:
            self.best.offer(values[self.best.metric], step)

    def note_media(self, step: int, media: Iterable[Media]) -> None:
        """Written at once, so that a checkpoint of this step needn't carry them."""
        for item in media:
            if self._folder is not None:
                path = media_path(self._folder.results, step, item.kind, item.name)
                replace_file(path, [item.content])
            if self.loggers.want_media:
                self._media[item.kind, item.name] = item

    def write_line(self, step: int) -> None:
        """Close the step's line, so that each step is written once however many log to it."""
        line, self.line = self.line, {}
        if line:
            self._append(step, line)
            self.lines += 1
            self._last_written = step, line
        if media := self._take_media(step):
            self.loggers.call("log_media", step, media)
        if line:
            self.loggers.call("log", step, line)

    @contextmanager
    def line_reopened(self, step: int) -> Iterator[None]:
        """For a save that comes after the step's line was written, and must still carry it."""
        written_at, line = self._last_written
        if is_written := written_at == step:
            self.line, self.lines = line, self.lines - 1
        yield
        if is_written:
            self.line, self.lines = {}, self.lines + 1

    def _take_media(self, step: int) -> list[Media]:
        media, self._media = self._media, {}
        if self._at_first_step and self._folder is not None and self.loggers.want_media:
            # The step that a run resumes at comes to the loggers again, with all that it had.
            files = [file for file in list_media(self._folder.results) if file.step == step]
            media = {(m.kind, m.name): m for m in read_media(self._folder.results, files)}
        self._at_first_step = False
        for kind, name in media:
            if name in self.latest:
                warn(
                    f"The {kind} {name!r} has the name of a logged number, and TensorBoard and W&B "
                    "show only one of the two. Rename it."
                )
        return [media[key] for key in sorted(media)]

    @contextmanager
    def last_line(self, step: int) -> Iterator[None]:
        """The block finds the last line in the file already, and may still add to it."""
        if self.line:
            self._append(step, self.line)
        yield
        if self._folder is not None:
            self._folder.lock.check()
            self._folder.log_file.rewind(self._folder.log_file.find_cut(step))
        self.write_line(step)

    def _append(self, step: int, line: Mapping[str, float]) -> None:
        if self._folder is not None:
            self._folder.lock.check()
            self._folder.log_file.add(step, line)

    def kept_steps(self) -> frozenset[int]:
        """Those that are never pruned: the milestones, and the best by each metric and mode that
        the run has had."""
        steps = (*self.milestones, self.best.step, *(best["step"] for best in self._former_bests))
        return frozenset(step for step in steps if step is not None)

    def state_dict(self) -> dict[str, Any]:
        return {
            "line": self.line,
            "lines": self.lines,
            "latest": self.latest,
            "best": self.best.state_dict(),
            "former_bests": [*self._former_bests],
            "milestones": [*self.milestones],
            "criterion": self.criterion.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.line, self.lines, self.latest = state["line"], state["lines"], state["latest"]
        self.milestones = state.get("milestones", [])
        bests = [
            best for best in (*state["former_bests"], state["best"]) if best["step"] is not None
        ]
        for best in bests:
            self.best.load_state_dict(best)  # It takes only that of its own metric and mode.
        self._former_bests = [best for best in bests if best != self.best.state_dict()]
        self.criterion.load_state_dict(state["criterion"])
