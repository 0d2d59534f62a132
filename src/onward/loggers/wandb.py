"""The log as a run in Weights & Biases."""

import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onward.errors import InputError, needs_extra, suggest
from onward.loggers.base import Logger
from onward.loggers.source import Source

if TYPE_CHECKING:
    from onward.callbacks.run import Run

# An offline run is a LevelDB log: blocks of chunks, each with a checksum, a length and a kind.
_FILE_HEAD_BYTES, _BLOCK_BYTES, _CHUNK_HEAD = 7, 2**15, struct.Struct("<IHB")
_WHOLE, _LAST_PART = 1, 4


class WandbLogger(Logger):
    """Logs each key to the run's history, and the config.

    Args:
        project: by default WANDB_PROJECT, or else "onward".
        options: for `wandb.init`, such as `entity`, `name`, `tags` or `mode="offline"`.
    """

    def __init__(self, project: str | None = None, **options: Any) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        with needs_extra("wandb"):
            import wandb
        from inspect import signature

        known = signature(wandb.init).parameters
        for key in options.keys() - known.keys():
            raise InputError(f"WandbLogger has no option {key!r}. {suggest(key, known)}")
        self._options = {
            "project": project or os.environ.get("WANDB_PROJECT") or "onward"
        } | options
        self._run: Any = None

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
            self._held = _last_offline_step(Path(self._run.dir).parents[1], self._run.id)
        else:
            self._held = self._run.step - 1
        for step, values in source.lines_after(self._held):
            self.log(step, values)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        if step > self._held:  # A history only grows, so a step that is redone isn't sent again.
            self._run.log(dict(values), step=step, commit=True)

    def close(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.finish(exit_code=int(self._source.outcome() not in ("finished", "stopped early")))


def _last_offline_step(folder: Path, run_id: str) -> int:
    """With no server to ask, see how far the files of the earlier starts got."""
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    last = -1
    for path in folder.glob(f"offline-run-*/run-{run_id}.wandb"):
        for record in map(Record.FromString, _records(path)):
            if record.HasField("history"):
                last = max(last, record.history.step.num)
    return last


def _records(path: Path) -> Iterator[bytes]:
    """Up to where a kill has torn the file. The Python client has no reader of its own."""
    with path.open("rb") as file:
        at, record = _FILE_HEAD_BYTES, b""
        while block := file.read(_BLOCK_BYTES):
            while at + _CHUNK_HEAD.size <= len(block):
                checksum, length, kind = _CHUNK_HEAD.unpack_from(block, at)
                start = at + _CHUNK_HEAD.size
                at = start + length
                if zlib.crc32(block[start - 1 : at]) != checksum:  # It covers the kind too.
                    return
                record += block[start:at]
                if kind in (_WHOLE, _LAST_PART):
                    yield record
                    record = b""
            at = 0
