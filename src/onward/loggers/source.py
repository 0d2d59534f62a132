"""What the loggers read from the run folder, to carry on where an earlier start left off."""

import json
import secrets
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_64_hexdigest

from onward.errors import InputError
from onward.files import replace_file
from onward.runfolder.folder import RunFolder
from onward.runfolder.reading import figures_of, flatten, read_settings

if TYPE_CHECKING:
    from onward.callbacks.run import Run


class Source:
    """The run that a logger copies. Without a run folder, it has no past."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self._folder = None if run.run_dir is None else RunFolder(run.run_dir)
        self.name = None if run.run_dir is None else run.run_dir.name

    def place(self, given: Path | None, default: str) -> Path:
        """Where to write: the user's choice, or else `default` in the run folder."""
        if given is not None:
            return given.expanduser().absolute()
        if self._folder is None:
            raise InputError("The run has no run_dir, so give this logger a path.")
        return self._folder.path / default

    def lines_after(self, step: int) -> Iterator[tuple[int, dict[str, float]]]:
        """What a kill, or a logger's late arrival, has kept from a tool that has up to `step`."""
        if self._folder is None:
            return
        newest = next((line["step"] for line, _ in self._folder.lines_backwards()), step)
        if newest > step:  # Usually nothing is missing, and a long log needn't be read.
            for line in self._folder.lines():
                if line["step"] > step:
                    yield line["step"], figures_of(line)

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
