"""The log as a run in Weights & Biases."""

import html
import inspect
import io
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onward.errors import InputError, needs_extra, suggest
from onward.files import flush_to_disk, replace_file
from onward.loggers.base import Logger
from onward.loggers.source import Source
from onward.runfolder.histogram import Histogram
from onward.runfolder.media import Media

if TYPE_CHECKING:
    from onward.callbacks.run import Run


class WandbLogger(Logger):
    """Copies the values, the media and the config to a run in Weights & Biases.

    It needs the `wandb` extra. A resume goes on with the same run there.

    Args:
        project: by default WANDB_PROJECT, or else "onward".
        options: for `wandb.init`, such as `entity`, `name`, `tags` or `mode="offline"`.
    """

    def __init__(self, project: str | None = None, **options: Any) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        with needs_extra("wandb"):
            import wandb

        known = inspect.signature(wandb.init).parameters
        for key in options.keys() - known.keys():
            raise InputError(f"WandbLogger has no option {key!r}. {suggest(key, known)}")
        project = project or os.environ.get("WANDB_PROJECT") or "onward"
        self._options = {"project": project, **options}
        self._run: Any = None
        self._offline: _OfflineFiles | None = None

    def start(self, run: "Run") -> None:
        import wandb

        self._source = source = Source(run)
        options: dict[str, Any] = {
            "id": source.identity()[1],
            "name": os.environ.get("WANDB_NAME") or source.name,
            "dir": os.environ.get("WANDB_DIR") or run.run_dir,
            "resume": "allow",
            "reinit": "create_new",  # A run that the user's own code has opened is left alone.
            "allow_val_change": True,
            "settings": {"console": "off"},  # It would record every frame of the progress bar.
            **self._options,
        }
        options["config"] = source.settings() | dict(options.get("config") or {})
        self._run = wandb.init(**options)
        if self._run.offline:
            files = _OfflineFiles(Path(self._run.settings.sync_file))
            self._held, self._offline = files.settle(source.reached_before()), files
        else:
            self._held = self._run.step - 1
        self._open_step: int | None = None
        source.fill_in(self, self._held)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        # A history only grows, so a step that is redone isn't sent again.
        if step > self._held or step == self._open_step:
            self._run.log(dict(values), step=step, commit=True)
            self._held, self._open_step = step, None

    def log_media(self, step: int, media: Sequence[Media]) -> None:
        if step > self._held:
            shown = {self._source.label(item): _for_wandb(item) for item in media}
            # A step has one row. Its values close that, or else the next step or the end does.
            row = {label: value for label, value in shown.items() if value is not None}
            self._run.log(row, step=step, commit=False)
            self._held = self._open_step = step

    def close(self) -> None:
        run, self._run = self._run, None
        offline, self._offline = self._offline, None
        if run is not None:
            run.finish(exit_code=int(self._source.outcome() not in ("finished", "stopped early")))
            if offline is not None:
                offline.note_closed(self._held)


def _for_wandb(media: Media) -> Any:
    """None for a histogram without bins, which W&B has no form for."""
    import wandb
    from PIL import Image

    if media.kind == "image":
        return wandb.Image(Image.open(io.BytesIO(media.content)))
    if media.kind == "text":
        text = html.escape(media.content.decode(errors="replace"))
        return wandb.Html(f'<pre style="white-space: pre-wrap">{text}</pre>')
    found = Histogram.decode(media.content)
    if found is None or not found.counts:
        return None
    bins: Any = (found.counts, found.edges)
    return wandb.Histogram(np_histogram=bins)


class _OfflineFiles:
    """Offline, each start writes a file, `wandb sync` joins them, and no server says how far they
    got. So a note of ours has the last step and the size of each file that was closed."""

    def __init__(self, file: Path) -> None:
        self._file, self._folder = file, file.parents[1]
        self._note = self._folder / f"onward-{file.stem}.json"
        self._closed: dict[str, list[int]] = {}
        with suppress(FileNotFoundError, ValueError):
            self._closed = json.loads(self._note.read_bytes())

    def settle(self, reached: int) -> int:
        """The last step that the earlier files hold. `reached` is the last that was logged.

        W&B buffers, so there is no telling where the file of a killed start ends. It is renamed,
        which hides it from `wandb sync`, and its steps are sent again.
        """
        files = sorted({*self._folder.glob(f"offline-run-*/{self._file.name}")} - {self._file})
        # Steps must arrive in order, so the files after such a one share its fate.
        unsure = [*dropwhile(self._is_whole, files)]
        if any(file.with_suffix(".wandb.synced").exists() for file in unsure):
            # The server has them already, and a step that came twice would be worse than a gap.
            self._closed |= {file.parent.name: [reached, 0] for file in unsure}
            self._write_note()
        else:
            for file in reversed(unsure):
                self._closed.pop(file.parent.name, None)
                self._write_note()
                file.replace(file.with_suffix(".wandb.superseded"))
        return max((step for step, _ in self._closed.values()), default=-1)

    def note_closed(self, last_step: int) -> None:
        flush_to_disk(self._file)
        self._closed[self._file.parent.name] = [last_step, self._file.stat().st_size]
        self._write_note()

    def _is_whole(self, file: Path) -> bool:
        noted = self._closed.get(file.parent.name)
        return noted is not None and file.stat().st_size >= noted[1]

    def _write_note(self) -> None:
        replace_file(self._note, [json.dumps(self._closed).encode()])
