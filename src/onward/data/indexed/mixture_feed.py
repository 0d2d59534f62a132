"""The steps of a mixture: one epoch that never ends, whose indices are positions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onward.data.batching import Batching
from onward.data.indexed.contents import files_of
from onward.data.indexed.feed import IndexedFeed
from onward.data.indexed.samplers import check_ranks_agree
from onward.data.mixing.blend import Blend
from onward.data.mixing.draws import Draws
from onward.data.mixing.mixture import flattened
from onward.data.ramp import Ramp
from onward.data.shuffle import Indices
from onward.data.spec import Data

_FROM_THE_START: Mapping[str, Any] = {"step": 0, "drawn": {"": 0}}


class MixtureFeed(IndexedFeed):
    def __init__(self, data: Data, batching: Batching) -> None:
        self._datasets, self._weights = flattened(data.dataset)
        self._origin = batching.origin or _FROM_THE_START
        self._blend = Blend(self._weights, self._origin["drawn"])
        self._shuffle = data.shuffle is not False
        draws = Draws(self._datasets, self._blend, batching.seed, shuffle=self._shuffle)
        # Workers are left in charge if there are any, since the files may be on a slow disk.
        is_plain = data.collate_fn is None and data.transform is None and not batching.workers
        gather = draws.gather if is_plain and draws.has_token_batches else None
        super().__init__(data, draws, batching, gather)
        for dataset in self._datasets.values():
            check_ranks_agree(dataset, None, batching.world, refuse=True)

    def _select(self, step: int) -> tuple[int, int, int, bool]:
        sizes = self._batching.step_sizes
        return 0, _position(step, sizes, self._origin), sizes.size(step), False

    def _indices(self, epoch: int, start: int, stop: int) -> Indices:
        return np.arange(start, stop, dtype=np.int64)

    def figures(self, step: int) -> dict[str, float]:
        if not self._data.dataset.log:
            return {}
        drawn = self._blend.drawn(_position(step, self._batching.step_sizes, self._origin))
        figures: dict[str, float] = {}
        for path, examples in drawn.items():
            figures[f"data/{path}/examples" if path else "data/examples"] = examples
            if path in self._datasets:
                figures[f"data/{path}/passes"] = examples / len(self._datasets[path])
        return figures

    def identity(self) -> dict[str, Any]:
        files = {path: files_of(dataset) for path, dataset in self._datasets.items()}
        return {
            "order": "mixture" if self._shuffle else "sequential mixture",
            "source_lengths": {path: len(dataset) for path, dataset in self._datasets.items()},
            "source_files": {path: found for path, found in files.items() if found},
            "weights": self._weights,
        }

    def has_the_examples_of(self, parent: Mapping[str, Any], step: int) -> bool:
        return bool(self._kept_from(parent))

    def _kept_from(self, parent: Mapping[str, Any]) -> list[str]:
        """The datasets that the parent had too."""
        mine = self.identity()
        return [
            path
            for path in self._datasets
            if parent["order"] == mine["order"]
            and all(
                parent[k].get(path) == mine[k].get(path) for k in ("source_lengths", "source_files")
            )
        ]

    def origin_of_fork(self, parent: Mapping[str, Any], step: int, position: Any) -> Any:
        """Each source that the parent had goes on where it stood, whatever the weights are now."""
        if "weights" not in parent:
            return {**_FROM_THE_START, "step": step}
        origin = parent.get("origin", _FROM_THE_START)
        blend = Blend(parent["weights"], origin["drawn"])
        drawn = blend.drawn(_position(step, Ramp.of(parent), origin))
        kept = {*self._kept_from(parent), *(self._weights.keys() & parent["weights"].keys())}
        return {"step": step, "drawn": {path: drawn[path] for path in sorted(kept)}}


def _position(step: int, sizes: Ramp, origin: Mapping[str, Any]) -> int:
    """How many examples the steps before `step` have had."""
    position: int = origin["drawn"][""] + sizes.total(step) - sizes.total(origin["step"])
    return position
