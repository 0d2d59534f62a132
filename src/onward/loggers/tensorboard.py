"""The log as TensorBoard's event files."""

import io
import os
import re
import struct
import time
from array import array
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from onward.errors import needs_extra
from onward.loggers.base import Logger
from onward.loggers.source import Source
from onward.runfolder.histogram import Histogram
from onward.runfolder.media import Media
from onward.runfolder.stepfile import Entry, StepFile

if TYPE_CHECKING:
    from onward.callbacks.run import Run

# A record is its length, a checksum of that, the event, and a checksum of the event.
_HEAD, _CHECKSUM_BYTES = struct.Struct("<QI"), 4
_SCALARS, _MEDIA = "scalars", "media"


class TensorBoardLogger(Logger):
    """Copies the log to TensorBoard's event files: scalars, images, texts and histograms.

    It needs the `tensorboard` extra. A resume removes the steps that it will do again.

    Args:
        path: the folder of the event files, by default RUN/tensorboard.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        with needs_extra("tensorboard"):
            import tensorboard.summary.writer.record_writer  # noqa: F401
        self._given = None if path is None else Path(path)

    def start(self, run: "Run") -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog

        self._source = source = Source(run)
        folder = source.place(self._given, "tensorboard")
        folder.mkdir(parents=True, exist_ok=True)
        # A folder of the user's choice may hold other runs' files, which are left alone.
        suffix = "onward" if self._given is None else f"onward-{source.identity()[0]}"
        files = sorted(folder.glob(f"events.out.tfevents.{'[0-9]' * 10}.{suffix}"))
        held = -1
        for file in map(_EventFile, reversed(files)):
            cut = file.find_cut(run.step)
            if cut.last == _MEDIA:  # A power cut may have taken the step's scalars.
                cut = file.find_cut(cut.last_step)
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
        source.fill_in(self, held)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        scalars = [{"tag": key, "simple_value": value} for key, value in values.items()]
        self._file.add(step=step, summary={"value": scalars})

    def log_media(self, step: int, media: Sequence[Media]) -> None:
        tagged = ((self._source.label(item), _FIELDS[item.kind](item.content)) for item in media)
        if values := [{"tag": tag, **fields} for tag, fields in tagged if fields]:
            self._file.add(step=step, summary={"value": values})


def _image(content: bytes) -> dict[str, Any]:
    width, height = (int.from_bytes(content[at : at + 4]) for at in (16, 20))  # PNG's header
    return {"image": {"width": width, "height": height, "encoded_image_string": content}}


def _text(content: bytes) -> dict[str, Any]:
    # TensorBoard takes a text for Markdown, and only a block of code shows it as it is.
    fence = b"`" * (1 + max(map(len, re.findall(b"`{3,}", content)), default=2))
    return {
        "tensor": {"dtype": "DT_STRING", "string_val": [b"\n".join([fence, content, fence])]},
        "metadata": {"plugin_data": {"plugin_name": "text"}},
    }


def _histogram(content: bytes) -> dict[str, Any]:
    if (found := Histogram.decode(content)) is None:
        return {}
    ends = {"min": found.min, "max": found.max, "num": sum(found.counts)}
    return {"histo": {**ends, "bucket_limit": found.edges[1:], "bucket": found.counts}}


_FIELDS = {"image": _image, "text": _text, "histogram": _histogram}


class _EventFile(StepFile):
    def add(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        record = io.BytesIO()
        RecordWriter(record).write(Event(wall_time=time.time(), **fields).SerializeToString())
        self.append(record.getvalue())

    def _backwards(self, file: BinaryIO) -> Iterator[Entry]:
        steps, ends = array("q"), array("q")  # Records can only be told apart from the front.
        has_media = bytearray()
        for step, end, is_media in _events(file, self.path.stat().st_size):
            steps.append(step)
            ends.append(end)
            has_media.append(is_media)
        for at in reversed(range(len(steps))):
            yield Entry(steps[at], ends[at], content=_MEDIA if has_media[at] else _SCALARS)


def _events(file: BinaryIO, size: int) -> Iterator[tuple[int, int, bool]]:
    """The step and the end of each, and whether it holds media, up to a torn one. TensorBoard's
    own reader gives no offsets, and computes checksums in pure Python."""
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
        is_media = any(not value.HasField("simple_value") for value in event.summary.value[:1])
        # The events without a summary open a file, and stay whatever the step.
        yield event.step if event.HasField("summary") else -1, end, is_media
