"""A logged histogram, as its JSON file holds it."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Self


@dataclass(frozen=True)
class Histogram:
    """Bin i counts the values from `edges[i]` up to, but without, `edges[i + 1]`.

    Values that are all alike have one bin of no width. Without a finite value there are no bins,
    and `min` and `max` are None.
    """

    edges: list[float]
    counts: list[int]
    min: float | None
    max: float | None
    nonfinite: int

    def encode(self) -> bytes:
        return json.dumps(asdict(self), allow_nan=False).encode()

    @classmethod
    def decode(cls, content: bytes) -> Self | None:
        """None for anything else: a script may keep files of its own among the results."""
        try:
            found = cls(**json.loads(content))
            return found if found._is_sound() else None
        except (ValueError, TypeError, OverflowError, RecursionError):
            return None

    def _is_sound(self) -> bool:
        if not self.counts:
            return not self.edges and self.nonfinite >= 0
        if self.min is None or self.max is None or len(self.edges) != len(self.counts) + 1:
            return False
        numbers = [*self.edges, *self.counts, self.min, self.max, self.nonfinite]
        return all(map(math.isfinite, numbers)) and min(self.counts) >= 0 and any(self.counts)
