"""The means of training's figures since the log, and since the console, last showed them."""

from collections.abc import Mapping, Sequence
from typing import Any

from onward.distributed import World
from onward.metrics.scalars import Means
from onward.step.backlog import StepFigures
from onward.step.stepper import Stepper


class Windows:
    def __init__(self, stepper: Stepper, world: World) -> None:
        self._stepper, self._world = stepper, world
        self._means = {"summary": Means(), "console": Means()}

    def add(self, figures: StepFigures) -> None:
        for means in figures.means:
            for window in self._means.values():
                window.merge(means)

    def take(self, window: str) -> dict[str, float]:
        """The figures over all ranks. That window then starts again."""
        figures = self._means[window].take(self._world)
        for key, value in self._stepper.gauges().items():
            figures.setdefault(key, value)
        return {f"train/{key}": value for key, value in figures.items()}

    def has_figures(self, window: str) -> bool:
        return bool(self._means[window].sums)

    def state_dict(self) -> list[Any]:
        """Every rank's sums, on rank 0, which saves them."""
        own = {name: dict(means.sums) for name, means in self._means.items()}
        return self._world.gather_on_first(lambda: own)

    def load_state_dict(self, by_rank: Sequence[Mapping[str, Any]]) -> None:
        for name in self._means:
            if len(by_rank) == self._world.size:
                self._means[name] = Means(by_rank[self._world.rank][name])
            elif self._world.rank == 0:
                self._means[name] = Means.of(windows[name] for windows in by_rank)
