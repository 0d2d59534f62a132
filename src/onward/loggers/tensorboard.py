"""The log as TensorBoard's event files."""

import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onward.errors import needs_extra
from onward.loggers.base import Logger
from onward.loggers.source import Source

if TYPE_CHECKING:
    from onward.callbacks.run import Run

# A record is its length, a checksum of that, the event, and a checksum of the event.
_HEAD, _CHECKSUM_BYTES = struct.Struct("<QI"), 4


class TensorBoardLogger(Logger):
    """Writes each key as a scalar.

    Args:
        path: the folder of the event files, by default RUN/tensorboard.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        with needs_extra("tensorboard"):
            import tensorboard.summary.writer.record_writer  # noqa: F401
        self._given = None if path is None else Path(path)
        self._writer: Any = None

    def start(self, run: "Run") -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        source = Source(run)
        folder = source.place(self._given, "tensorboard")
        folder.mkdir(parents=True, exist_ok=True)
        # A folder of the user's choice may hold other runs' files, which are left alone.
        suffix = "onward" if self._given is None else f"onward-{source.identity()[0]}"
        files = sorted(folder.glob(f"events.out.tfevents.{'[0-9]' * 10}.{suffix}"))
        kept = (step for file in reversed(files) if (step := _cut(file, run.step)) is not None)
        held = next(kept, -1)

        # TensorBoard reads files in the order of their names, whatever the clocks said.
        stamp = max([int(time.time()), *(int(file.name.split(".")[3]) + 1 for file in files)])
        self._writer = RecordWriter((folder / f"events.out.tfevents.{stamp}.{suffix}").open("xb"))
        self._write(file_version="brain.Event:2")
        # A TensorBoard that is open has read the steps that were cut. This makes it drop them.
        self._write(step=held + 1, session_log=SessionLog(status=SessionLog.START))
        for step, values in source.lines_after(held):
            self._write_scalars(step, values)
        self._writer.flush()

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._write_scalars(step, values)
        self._writer.flush()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()

    def _write_scalars(self, step: int, values: Mapping[str, float]) -> None:
        scalars = [{"tag": key, "simple_value": value} for key, value in values.items()]
        self._write(step=step, summary={"value": scalars})

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())


def _cut(path: Path, step: int) -> int | None:
    """Drop the scalars from `step` on, and a torn end. Returns the last step that is left.

    TensorBoard's own reader gives no offsets, and computes checksums in pure Python.
    """
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]
    from tensorboard.compat.proto.event_pb2 import Event

    last, end, size = None, 0, path.stat().st_size
    with path.open("r+b") as file:
        while end + _HEAD.size <= size:
            length, _ = _HEAD.unpack(file.read(_HEAD.size))
            following = end + _HEAD.size + length + _CHECKSUM_BYTES
            if not length or following > size:
                break
            try:
                event = Event.FromString(file.read(length + _CHECKSUM_BYTES)[:length])
            except DecodeError:
                break
            if event.HasField("summary"):
                if event.step >= step:
                    break
                last = event.step
            end = following
        file.truncate(end)
    return last
