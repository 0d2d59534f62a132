"""Whether a run folder is as a job left it, judged before a start changes anything.

A kill or a power cut leaves a whole log up to the newest checkpoint, and after it some lines and
results that the resume makes again. Anything else is a doubt.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onward.errors import InputError
from onward.files import remove
from onward.runfolder.attempts import read_attempt
from onward.runfolder.folder import RunFolder
from onward.runfolder.reading import figures_of, read_settings
from onward.runfolder.results import results_after, results_of_no_step
from onward.runfolder.set_aside import SetAside

_LOSS = "train/loss"


@dataclass(frozen=True)
class StartingPoint:
    """Where the run goes on from, and what its checkpoint knows of the log."""

    step: int
    newest_checkpoint: int | None
    """Later than `step` if that one is damaged."""
    steps_per_epoch: int | None
    lines: int | None
    """How many lines come before the step's own. Format 1 doesn't say."""
    line: Mapping[str, float]
    """The step's own line, which the checkpoint carries."""
    latest: Mapping[str, float]
    """The last logged value of each name."""


class History:
    """`doubts` describes what a kill can't explain. Only `set_aside` and `rewind` change files."""

    def __init__(self, folder: RunFolder, point: StartingPoint) -> None:
        self._folder, self._point = folder, point
        # The step's own line goes too: the checkpoint carries it.
        self._cut = folder.log_file.find_cut(point.step)
        self._later_results = results_after(folder.results, point.step)
        paths = folder.attempt_paths()
        self._has_attempts = bool(paths)
        self.last_attempt = read_attempt(paths[-1]) if paths else None
        self.lines = folder.log_file.count_before(self._cut)
        self.log_reached = max(0, self._cut.last_step, self._cut.reached)
        self._lost_steps, gap = self._doubt_about_later_steps(), self._doubt_about_log()
        self.lines_left = self.lines if gap else None
        last = self.last_attempt
        if last and (last.first_step, last.lines_left) == (point.step, self.lines):
            gap = None  # That attempt has reported it.
        if self._cut.foreign:
            gap = gap or f"{folder.log} ends with text that Onward didn't write."
        self.doubts = [doubt for doubt in (self._lost_steps, gap) if doubt]

    def final_line(self) -> dict[str, float]:
        """If the run once ended at this step, the line that it ended with."""
        attempts, step = self._folder.attempts(), self._point.step
        if self.doubts or not any(a.ended_the_run and a.step == step for a in attempts):
            return {}
        return figures_of(self._cut.own or {})

    def set_aside(self) -> SetAside:
        """Keep all that the start would erase, and that the run would then overwrite."""
        folder, aside = self._folder, SetAside(self._folder.path)
        aside.copy(folder.config)
        aside.copy(folder.log)
        if self._lost_steps or (self._point.newest_checkpoint or 0) > self._point.step:
            for path in results_of_no_step(folder.results):
                aside.copy(path)
        for path in self._later_results:
            aside.move(path)
        return aside

    def rewind(self) -> None:
        self._folder.log_file.rewind(self._cut)
        for path in self._later_results:
            remove(path)

    def _doubt_about_later_steps(self) -> str | None:
        point, last, path = self._point, self.last_attempt, self._folder.path
        newest = point.step if point.newest_checkpoint is None else point.newest_checkpoint
        saved = max([last.first_step, *last.checkpoints]) if last else 0
        if point.newest_checkpoint is None and last and (last.checkpoints or saved > newest):
            return f"The checkpoints of {path} are gone, so the run and its log start again."
        if saved > newest:
            return f"The run in {path} was saved at step {saved}, but that checkpoint is gone."
        reached = max([self._cut.reached, *self._later_results.values()])
        if reached <= newest:
            return None
        found = f"The log or the results in {path} reach step {reached}"
        if not self._has_attempts:
            return f"{found}, and attempts/ is gone, which would tell whether it was saved there."
        if last and last.outcome != "running":
            # A result may be named for the step that was under way.
            ended = f"{found}, but its last job ended at step {last.step}."
            return ended if reached > last.step + 1 else None
        # One save may have been under way at a kill, but the one after it waits for that.
        every = self._save_cadence()
        if every and reached > (newest // every + 2) * every:
            return f"{found}, but the checkpoints that were due on the way there are gone."
        return None

    def _doubt_about_log(self) -> str | None:
        point, cut, log = self._point, self._cut, self._folder.log
        if point.newest_checkpoint is None:
            return None
        if point.lines is not None and self.lines < point.lines:
            return (
                f"{log} had {point.lines} lines before step {point.step}, and {self.lines} can be "
                "read now: it was deleted, shortened or reformatted."
            )
        if point.lines is None and self._lacks_a_summary():
            return f"{log} doesn't lead up to step {point.step}: it was deleted or changed."
        logged = (cut.own if _LOSS in point.line else cut.last) or {}
        if logged.get(_LOSS) not in (None, point.latest.get(_LOSS)):
            return f"{log} has another loss than the checkpoint, so they are not of one run."
        return None

    def _lacks_a_summary(self) -> bool:
        """For a checkpoint that didn't count its lines. The config is that of the last attempt,
        and says nothing about the steps before it."""
        point, last = self._point, self.last_attempt
        if not self.lines and point.latest.keys() - point.line.keys():
            return True
        # A callback may have changed the cadence, so better signs come first.
        if self._cut.own is not None or _LOSS not in point.latest:
            return False
        if _LOSS not in point.line:  # Then the checkpoint knows the last summary before its step.
            entries = self._folder.log_file.backwards()
            lines = (e.content for e in entries if e.step is not None and e.step < point.step)
            last_loss = next((line[_LOSS] for line in lines if _LOSS in line), "none")
            return last_loss not in (None, point.latest[_LOSS])
        every = self._cadence("summary_freq")
        due = (point.step - 1) // every * every if every else 0
        return due > max(self._cut.last_step, last.first_step if last else 0)

    def _save_cadence(self) -> int | None:
        """None if the last attempt didn't keep to its config's."""
        every, last = self._cadence("save_network_freq"), self.last_attempt
        if not every or last is None:
            return every
        # An attempt of format 1 doesn't say so, but it may have been seen to go past its saves.
        saves = [last.first_step, *last.checkpoints]
        gaps = zip(saves, [*last.checkpoints, last.step], strict=True)
        passed = any(end > (start // every + 2) * every for start, end in gaps)
        return None if last.other_save_cadence or passed else every

    def _cadence(self, key: str) -> int | None:
        """In steps, as the last attempt had it."""
        cadence = self._settings.get(f"training.{key}")
        if cadence == "epoch":
            return self._point.steps_per_epoch
        return cadence if isinstance(cadence, int) else None

    @cached_property
    def _settings(self) -> dict[str, Any]:
        with suppress(InputError):  # It is about to be written anew.
            return read_settings(self._folder)
        return {}
