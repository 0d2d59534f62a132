"""Looking at the next step's data before its turn."""

from collections.abc import Callable, Iterator
from functools import partial

from onward.data.batching import Microbatches, StepData, Steps, raise_later

Load = Callable[[], Microbatches]


class Lookahead:
    """Iterates over steps, and can fetch the next one early."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._next: StepData | Exception | None = None

    def __iter__(self) -> Iterator[StepData]:
        while (data := self._next or next(self._steps, None)) is not None:
            self._next = None
            if isinstance(data, Exception):
                raise data
            yield data

    def reach(self) -> StepData | None:
        """Ask for the next step, but don't load it. An error is raised when its turn comes."""
        try:
            self._next = self._next or next(self._steps, None)
        except Exception as error:
            self._next = error
        return self._next if isinstance(self._next, StepData) else None

    def peek(self, *, keep: bool) -> Microbatches:
        """The next step's microbatches. With `keep` the step gets these very ones, and otherwise it
        loads its own. An error gives none here, and is raised when the step's turn comes."""
        if (data := self.reach()) is None:
            return []
        try:
            microbatches = data.load()
        except Exception as error:
            if keep:
                data.load = partial(raise_later, error)
            return []
        if keep:
            data.load = lambda: microbatches
        return microbatches

    def wrap_next(self, wrapper: Callable[[Load], Microbatches]) -> None:
        """Have the step that was peeked at call `wrapper(load)` in its turn, instead of `load`."""
        if isinstance(data := self._next, StepData):
            data.load = partial(wrapper, data.load)

    def close(self) -> None:
        self._next = None
        self._steps.close()
