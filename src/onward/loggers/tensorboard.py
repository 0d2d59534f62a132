"""The log as TensorBoard's event files."""

import io
import os
import struct
import time
from array import array
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from onward.errors import needs_extra
from onward.loggers.base import Logger
from onward.loggers.source import Source
from onward.runfolder.stepfile import Entry, StepFile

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

    def start(self, run: "Run") -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog

        source = Source(run)
        folder = source.place(self._given, "tensorboard")
        folder.mkdir(parents=True, exist_ok=True)
        # A folder of the user's choice may hold other runs' files, which are left alone.
        suffix = "onward" if self._given is None else f"onward-{source.identity()[0]}"
        files = sorted(folder.glob(f"events.out.tfevents.{'[0-9]' * 10}.{suffix}"))
        held = -1
        for file in map(_EventFile, reversed(files)):
            cut = file.find_cut(run.step)
            if cut.reached >= 0 and source.is_in_doubt():
                source.set_aside(file.path)
            file.rewind(cut)
            if (held := cut.last_step) >= 0:
                break

        # TensorBoard reads files in the order of their names, whatever the clocks said.
        stamp = max([int(time.time()), *(int(file.name.split(".")[3]) + 1 for file in files)])
        self._file = _EventFile(folder / f"events.out.tfevents.{stamp}.{suffix}")
        self._file.add(file_version="brain.Event:2")
        # A TensorBoard that is open has read the steps that were cut. This makes it drop them.
        self._file.add(step=held + 1, session_log=SessionLog(status=SessionLog.START))
        for step, values in source.lines_after(held):
            self.log(step, values)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        scalars = [{"tag": key, "simple_value": value} for key, value in values.items()]
        self._file.add(step=step, summary={"value": scalars})


class _EventFile(StepFile):
    def add(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        record = io.BytesIO()
        RecordWriter(record).write(Event(wall_time=time.time(), **fields).SerializeToString())
        self.append(record.getvalue())

    def _backwards(self, file: BinaryIO) -> Iterator[Entry]:
        steps, ends = array("q"), array("q")  # Records can only be told apart from the front.
        for step, end in _events(file, self.path.stat().st_size):
            steps.append(step)
            ends.append(end)
        yield from map(Entry, reversed(steps), reversed(ends))


def _events(file: BinaryIO, size: int) -> Iterator[tuple[int, int]]:
    """The step and the end of each, up to a torn one. TensorBoard's own reader gives no offsets,
    and computes checksums in pure Python."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]
    from tensorboard.compat.proto.event_pb2 import Event

    end = 0
    while end + _HEAD.size <= size:
        length, _ = _HEAD.unpack(file.read(_HEAD.size))
        end += _HEAD.size + length + _CHECKSUM_BYTES
        if not length or end > size:
            return
        try:
            event = Event.FromString(file.read(length + _CHECKSUM_BYTES)[:length])
        except DecodeError:
            return
        # The events without scalars open a file, and stay whatever the step.
        yield event.step if event.HasField("summary") else -1, end
