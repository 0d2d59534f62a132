"""`metrics.jsonl`: one JSON object for each step that logged."""

import codecs
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onward.errors import warn
from onward.runfolder.stepfile import Cut, LineFile


class Log(LineFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._size = 0

    def _parse(self, line: bytes) -> tuple[int, dict[str, Any]] | None:
        try:
            record = json.loads(line.removeprefix(codecs.BOM_UTF8).decode())
        except (ValueError, RecursionError):
            return None
        if isinstance(record, dict) and type(record.get("step")) is int:
            return record["step"], record
        return None

    def add(self, step: int, values: Mapping[str, float]) -> None:
        # JSON has no NaN or infinity.
        finite = {key: value if math.isfinite(value) else None for key, value in values.items()}
        line = json.dumps({"step": step, **finite}).encode() + b"\n"
        expected, found = self._size, self.append(line)
        self._size = found + len(line)
        if found < expected:
            warn(
                f"{self.path} was deleted or shortened while the job ran, so it lacks lines from "
                f"before step {step}. To edit the log of a live run, edit a copy."
            )

    def rewind(self, cut: Cut) -> None:
        super().rewind(cut)
        self._size = cut.end
