"""What the loggers read from the run folder, to carry on where an earlier start left off."""

import heapq
import json
import secrets
from collections.abc import Iterator
from dataclasses import asdict
from functools import cached_property
from itertools import groupby
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_64_hexdigest

from onward.errors import InputError
from onward.files import replace_file
from onward.location import as_path
from onward.loggers.base import Logger
from onward.runfolder.attempts import read_attempt
from onward.runfolder.folder import RunFolder
from onward.runfolder.media import Kind, Media, MediaFile, list_media, read_media
from onward.runfolder.reading import figures_of, flatten, read_settings
from onward.runfolder.set_aside import SetAside

if TYPE_CHECKING:
    from onward.callbacks.run import Run


class Source:
    """The run that a logger copies. Without a run folder, it has no past."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self._folder = None if run.run_dir is None else RunFolder(run.run_dir)
        self.name = None if run.run_dir is None else run.run_dir.name
        paths = [] if self._folder is None else self._folder.attempt_paths()
        self._starts, last = len(paths), read_attempt(paths[-1]) if paths else None
        # A start that finds the run finished adds no attempt.
        self._this_start = last if last is not None and last.outcome == "running" else None

    def place(self, given: Path | None, default: str) -> Path:
        """Where to write: the user's choice, or else `default` in the run folder."""
        if given is not None:
            return as_path(given, "A logger's path").absolute()
        if self._folder is None:
            raise InputError("The run has no run_dir, so give this logger a path.")
        return self._folder.path / default

    def lines_after(self, step: int) -> Iterator[tuple[int, dict[str, float]]]:
        """What a kill, or a logger's late arrival, has kept from a tool that has up to `step`."""
        if self._folder is None:
            return
        log = self._folder.log_file
        for line in log.records(log.find_cut(step + 1).end if step >= 0 else 0):
            if line["step"] > step:
                yield line["step"], figures_of(line)

    def media_after(self, step: int) -> Iterator[tuple[int, list[Media]]]:
        """Like `lines_after`. Those of the step that the run starts from are yet to come."""
        missing = (file for file in self._media_files if step < file.step < self._run.step)
        for at, files in groupby(missing, attrgetter("step")):
            assert self._folder is not None
            if media := [*read_media(self._folder.results, files)]:
                yield at, media

    def fill_in(self, logger: Logger, step: int) -> None:
        """Give a logger that has up to `step` the rest, in the order of a live run."""
        media = ((at, logger.log_media, found) for at, found in self.media_after(step))
        lines = ((at, logger.log, values) for at, values in self.lines_after(step))
        calls: Iterator[tuple[int, Any, Any]] = heapq.merge(media, lines, key=itemgetter(0))
        for at, method, content in calls:
            method(at, content)

    def label(self, media: Media) -> str:
        """For a tool in which a name has one kind. The kind that had the name first keeps it."""
        first = self._first_kinds.setdefault(media.name, media.kind)
        return media.name if first == media.kind else f"{media.name} ({media.kind})"

    @cached_property
    def _first_kinds(self) -> dict[str, Kind]:
        return {file.name: file.kind for file in reversed(self._media_files)}

    @cached_property
    def _media_files(self) -> list[MediaFile]:
        return [] if self._folder is None else list_media(self._folder.results)

    def line_at(self, step: int) -> tuple[int, dict[str, float] | None]:
        """How many lines the log has up to `step`, and that step's values if it has them."""
        if self._folder is None or step < 0:
            return 0, None
        cut = self._folder.log_file.find_cut(step + 1)
        values = figures_of(cut.last) if cut.last and cut.last_step == step else None
        return self._folder.log_file.count_before(cut), values

    def has_past(self) -> bool:
        """Whether an earlier start may have written to the logger's files."""
        return self._folder is not None and (self._run.step > 0 or self._starts > 1)

    def reached_before(self) -> int:
        """The last step in the log before this start rewound it."""
        return self._run.step if self._this_start is None else self._this_start.log_reached

    def is_in_doubt(self) -> bool:
        """Whether this start has set history aside. A logger's file may then hold more of it."""
        return self._this_start is not None and bool(self._this_start.set_aside)

    def set_aside(self, path: Path) -> None:
        if self._folder is not None and path.is_file() and path.stat().st_size:
            name = "" if self._this_start is None else self._this_start.set_aside
            SetAside(self._folder.path, name).copy(path)

    def settings(self) -> dict[str, Any]:
        if self._folder is None:
            return flatten({"training": asdict(self._run.conf)}, "The config")
        return read_settings(self._folder)

    def identity(self) -> tuple[str, str]:
        """A random name for the run folder, and one for the run in it. Both outlast a resume.

        The second changes when the folder starts from step 0 with another config: that is another
        run, and a tool that can't forget the first one must not mix them.
        """
        if self._folder is None:
            name = secrets.token_hex(6)
            return name, name
        file = self._folder.path / "logger-id"
        saved = file.read_text().strip() if file.exists() else ""
        folder_name = saved.partition("-")[0] or secrets.token_hex(6)
        if self._run.step == 0 or not saved:
            config = json.dumps(self.settings(), sort_keys=True, default=str)
            saved = f"{folder_name}-{xxh3_64_hexdigest(config.encode())[:6]}"
            replace_file(file, [saved.encode()])
        return folder_name, saved

    def outcome(self) -> str:
        """How the fit that is now closing has ended, in the words of `onward status`."""
        if self._folder is not None and (attempts := self._folder.attempts()):
            return attempts[-1].outcome
        return "finished" if self._run.is_last_step else "interrupted"
