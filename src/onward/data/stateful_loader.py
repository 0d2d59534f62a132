"""torchdata's StatefulDataLoader as a stream of examples, which resumes by the loader's state."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from onward.data.kinds import has_state, is_indexed
from onward.data.start_method import start_method
from onward.errors import warn
from onward.processes import die_with_parent
from onward.torchutil.tree import leaves


class LoaderStream:
    """The loader's state counts whole batches. If a step ends inside one, the stream's state is an
    earlier one of the loader's, with the number of examples since."""

    def __init__(self, loader: Any) -> None:
        # Its examples are collated later, once each step is divided between the ranks.
        self._loader = copy.copy(loader)
        self._loader.collate_fn = list
        self._loader.load_state_dict({})
        context = loader.multiprocessing_context
        self._its_method = context and context.get_start_method()
        self._its_init_fn = loader.worker_init_fn
        self._known: dict[str, Any] = {}
        self._since = 0
        self._running = self._inside_a_batch = self._known_is_wanted = False

    def set_epoch(self, epoch: int) -> None:
        for part in (self._loader.dataset, self._loader.sampler):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._examples()
        except GeneratorExit:  # Left to the garbage collector, its workers take seconds to end.
            self.load_state_dict({"loader": self._known, "since": self._since})
            raise

    def _examples(self) -> Iterator[Any]:
        to_skip, self._since = self._since, 0
        if to_skip and not self._known:
            warn(
                "The StatefulDataLoader's stream has no state_dict, so it is replayed: "
                f"{to_skip} examples. That is exact if it yields the same examples each time."
            )
        if self._loader.num_workers:
            self._loader.multiprocessing_context = start_method(self._its_method)
            self._loader.worker_init_fn = partial(_prepare_worker, os.getpid(), self._its_init_fn)
        batches, self._running = iter(self._loader), True
        self._note_state()
        for batch in batches:
            for number, example in enumerate(batch, 1):
                self._since += 1
                self._inside_a_batch = number < len(batch)
                if (to_skip := to_skip - 1) < 0:
                    yield example
            if self._known_is_wanted:
                self._note_state()
        self._note_state(ended=True)

    def _note_state(self, *, ended: bool = False) -> None:
        state, dataset = self._loader.state_dict(), self._loader.dataset
        self._inside_a_batch = self._known_is_wanted = False
        if is_indexed(dataset) or has_state(dataset) or _has_an_iterators_state(state):
            self._known, self._since = copy.deepcopy(state), 0
        elif ended:  # The loader would skip ahead by itself, but 0.11 then miscounts its batches.
            self._since = 0

    def state_dict(self) -> dict[str, Any]:
        dataset = self._loader.dataset
        # Asking the loader before it runs would start its workers.
        if not (self._running or self._known or self._since):
            return {"dataset": dataset.state_dict() if has_state(dataset) else None}
        if self._running and not self._inside_a_batch:
            self._note_state()
        self._known_is_wanted = self._inside_a_batch
        return {"loader": self._known, "since": self._since}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("dataset") is not None:
            self._loader.dataset.load_state_dict(state["dataset"])
        self._known, self._since = state.get("loader", {}), state.get("since", 0)
        self._loader.load_state_dict(copy.deepcopy(self._known))
        self._running = False


def _prepare_worker(job: int, init_fn: Callable[[int], object] | None, number: int) -> None:
    die_with_parent(job)
    if init_fn is not None:
        init_fn(number)


def _has_an_iterators_state(state: Mapping[str, Any]) -> bool:
    return any("dataset_iter_state" in path and leaf is not None for path, leaf in leaves(state))
