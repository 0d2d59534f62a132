"""Looking at the next step's data before its turn."""

from collections.abc import Callable, Iterator
from functools import partial

from onward.data.batching import Microbatch, StepData
from onward.data.feed import Steps, raise_later

Load = Callable[[], list[Microbatch]]


class Lookahead:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._next: StepData | Exception | None = None

    def __iter__(self) -> Iterator[StepData]:
        while (data := self._next or next(self._steps, None)) is not None:
            self._next = None
            if isinstance(data, Exception):
                raise data
            yield data

    def peek(self, *, keep: bool) -> list[Microbatch]:
        """The next step's microbatches. With `keep` the step gets these very ones, and otherwise it
        loads its own. An error gives none here, and is raised when the step's turn comes."""
        try:
            self._next = self._next or next(self._steps, None)
        except Exception as error:
            self._next = error
        if not isinstance(data := self._next, StepData):
            return []
        load: Load
        try:
            microbatches = data.load()
            load = partial(list, microbatches)
        except Exception as error:
            microbatches, load = [], partial(raise_later, error)
        if keep:
            data.load = load
        return microbatches

    def wrap_next(self, wrapper: Callable[[Load], list[Microbatch]]) -> None:
        """Have the step that was peeked at call `wrapper(load)` in its turn, instead of `load`."""
        if isinstance(data := self._next, StepData):
            data.load = partial(wrapper, data.load)

    def close(self) -> None:
        self._next = None
        self._steps.close()
