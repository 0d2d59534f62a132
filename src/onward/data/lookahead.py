"""Looking at the next step's data before its turn."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from onward.data.batching import Microbatch, StepData
from onward.data.feed import Steps, raise_later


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
        load: Callable[[], list[Microbatch]]
        try:
            microbatches = data.load()
            load = partial(list, microbatches)
        except Exception as error:
            microbatches, load = [], partial(raise_later, error)
        if keep:
            data.load = load
        return microbatches

    def watch_next(self, watch: Callable[[list[Microbatch]], Any]) -> None:
        """Call `watch` with what the step that was peeked at loads in its turn."""
        if isinstance(data := self._next, StepData):
            load = data.load

            def watched() -> list[Microbatch]:
                watch(microbatches := load())
                return microbatches

            data.load = watched

    def close(self) -> None:
        self._next = None
        self._steps.close()
