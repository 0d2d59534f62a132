"""A mixture with a seed: a dataset whose indices are positions."""

from collections.abc import Mapping
from typing import Any

import torch
from xxhash import xxh3_64_intdigest

from onward.data.mixing.blend import Blend
from onward.data.shuffle import BLOCK, Indices, permuted
from onward.data.tokens.windows import can_stack, stacked
from onward.errors import InputError
from onward.torchutil import rng

# Of a long pass, a stretch is worked out at once. A long one is quicker overall and slower to
# begin, so they grow.
_FIRST_STRETCH, _GROWTH, _LONGEST_STRETCH = 8, 8, 4096


class Draws:
    def __init__(
        self, datasets: Mapping[str, Any], blend: Blend, seed: int, *, shuffle: bool = True
    ) -> None:
        self._datasets, self._blend = datasets, blend
        self._passes = {
            path: _Passes(len(dataset), seed, path, shuffle) for path, dataset in datasets.items()
        }
        self.has_token_batches = can_stack([*datasets.values()])

    def locate(self, position: int) -> tuple[str, int]:
        path, count = self._blend.locate(position)
        return path, self._passes[path].index(count)

    def __getitem__(self, position: int) -> Any:
        path, index = self.locate(position)
        try:
            return self._datasets[path][index]
        except Exception as error:
            error.add_note(f"It is example {index} of the mixture's source {path!r}.")
            raise

    def gather(self, positions: Indices) -> torch.Tensor:
        """What collating the examples would give, if it `has_token_batches`."""
        located = map(self.locate, positions.tolist())
        try:
            return stacked([(self._datasets[path], index) for path, index in located])
        except InputError:
            pass  # Read one by one, the error comes again with the source's name.
        return torch.stack([self[position] for position in positions.tolist()])


class _Passes:
    """One source's indices, pass after pass."""

    def __init__(self, length: int, seed: int, path: str, shuffle: bool) -> None:
        self._length, self._seed, self._shuffle = length, seed, shuffle
        # By name, so that adding a source changes no other's order.
        self._name = xxh3_64_intdigest(path.encode())
        self._start = self._stop = 0
        self._stretch = _FIRST_STRETCH
        self._known: Indices

    def index(self, count: int) -> int:
        if not self._shuffle:
            return count % self._length
        if not self._start <= count < self._stop:
            self._compute(count)
        return self._known.item(count - self._start)

    def _compute(self, count: int) -> None:
        number, start = divmod(count, self._length)
        stop = self._length if self._length <= BLOCK else min(start + self._stretch, self._length)
        self._stretch = min(self._stretch * _GROWTH, _LONGEST_STRETCH)
        key = rng.derive(self._seed, rng.Purpose.MIXTURE, self._name, number)
        self._known = permuted(self._length, key, start, stop)
        self._start, self._stop = count, count + stop - start
