"""Watching schedulers that nobody told the Trainer about.

One that is left out of the state may not change the rate for thousands of steps, so it has to be
found and looked at directly.
"""

import gc
from collections.abc import Iterable
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from onward.audit.trace import Fingerprints


class Schedulers:
    """This patches torch's classes for good, so it is for a process that ends with the check."""

    def __init__(self, optimizers: Iterable[Any]) -> None:
        self._optimizers = list(optimizers)
        self._loaded: list[LRScheduler] = []
        kinds = [LRScheduler]
        for kind in kinds:
            kinds += kind.__subclasses__()
            if "load_state_dict" in vars(kind):
                self._watch(kind)

    def _watch(self, kind: Any) -> None:
        load = kind.load_state_dict

        def load_state_dict(scheduler: LRScheduler, *args: Any, **kwargs: Any) -> Any:
            self._loaded.append(scheduler)
            return load(scheduler, *args, **kwargs)

        kind.load_state_dict = load_state_dict

    def _find(self) -> list[Any]:
        gc.collect()
        # Not isinstance(), which would wake lazy modules and proxies.
        found = [item for item in gc.get_objects() if LRScheduler in type(item).__mro__]
        parts = [part for item in found for part in _parts(item)]
        return [
            item
            for item in found
            if item not in parts and getattr(item, "optimizer", None) in self._optimizers
        ]

    def look(self) -> tuple[Fingerprints, list[str]]:
        """How far those of each class have come, and which were neither stepped nor restored."""
        positions: dict[str, list[int]] = {}
        idle = []
        for item in self._find():
            name, position = type(item).__name__, _position(item)
            positions.setdefault(name, []).append(position)
            if position <= 0 and item not in self._loaded:
                idle.append(name)
        texts = {name: ", ".join(map(str, sorted(steps))) for name, steps in positions.items()}
        return {f"scheduler {name}": f"last_epoch {text}" for name, text in texts.items()}, idle


def _parts(scheduler: Any) -> list[Any]:
    """The schedulers that a SequentialLR or its like is made of."""
    lists = (value for value in vars(scheduler).values() if isinstance(value, list | tuple))
    return [part for value in lists for part in value if isinstance(part, LRScheduler)]


def _position(scheduler: Any) -> Any:
    # A ChainedScheduler leaves the counting to its parts.
    parts = map(_position, _parts(scheduler))
    return getattr(scheduler, "last_epoch", max(parts, default=0))
