"""Turning indices, or a stream's examples, into a batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import default_collate

from onward.data.batching import Batching, LoadRequest, Microbatch
from onward.data.loading import failures
from onward.data.spec import Data
from onward.torchutil import rng


class Fetcher(ABC):
    """Makes a requested microbatch, the same in any process."""

    def __init__(self, data: Data, batching: Batching) -> None:
        self._collate, self._transform = data.collate_fn or default_collate, data.transform
        self._seed, self._purpose, self._source = batching.seed, batching.purpose, batching.source

    @abstractmethod
    def fetch(self, request: LoadRequest) -> Any: ...

    @abstractmethod
    def _name(self, request: LoadRequest, at: int) -> str:
        """What to call one of the request's examples."""

    def source(self, epoch: int, rank: int | None) -> str:
        return self._source

    def load(self, requests: Iterable[LoadRequest | None]) -> list[Microbatch]:
        return [Microbatch(self.fetch(r), r.offset, r.size) for r in requests if r is not None]

    def _batch(self, examples: list[Any], request: LoadRequest) -> Any:
        if self._transform is not None:
            examples = self._transformed(self._transform, examples, request)
            rng.seed_all(request.seed)
        try:
            return self._collate(examples)
        except Exception as error:
            self._note_batch(error, self._collate, examples, request)
            raise

    def _transformed(
        self, transform: Callable[[Any], Any], examples: list[Any], request: LoadRequest
    ) -> list[Any]:
        """Each is seeded by its own place, so the batch that it falls into makes no difference."""
        reader = 0 if request.rank is None else 1 + request.rank
        key = rng.derive(self._seed, rng.Purpose.TRANSFORM, self._purpose, request.epoch, reader)
        done: list[Any] = []
        try:
            for place, example in enumerate(examples, request.place):
                rng.seed_all(rng.derive(key, rng.Purpose.TRANSFORM, place))
                # People set keys in the dict that they are given, and it may be loaded again.
                done.append(transform(dict(example) if type(example) is dict else example))
        except Exception as error:
            self._note_example(error, request, len(done))
            raise
        return done

    def _note_example(self, error: Exception, request: LoadRequest, at: int) -> None:
        source = self.source(request.epoch, request.rank)
        failures.note_example(error, self._name(request, at), source)

    def _note_batch(
        self, error: Exception, work: Callable[[Any], Any], inputs: list[Any], request: LoadRequest
    ) -> None:
        names = [self._name(request, at) for at in range(len(inputs))]
        failures.note_batch(error, work, inputs, names, self.source(request.epoch, request.rank))


class StreamFetcher(Fetcher):
    def fetch(self, request: LoadRequest) -> Any:
        rng.seed_all(request.seed)
        return self._batch(request.examples, request)

    def _name(self, request: LoadRequest, at: int) -> str:
        return str(request.place + at)

    def source(self, epoch: int, rank: int | None) -> str:
        own = "" if rank is None else f" of rank {rank}"
        return f"{self._source} (the stream{own} in epoch {epoch}, counted from 0)"


class IndexFetcher(Fetcher):
    def __init__(self, dataset: Any, data: Data, batching: Batching) -> None:
        super().__init__(data, batching)
        self._dataset = dataset

    def fetch(self, request: LoadRequest) -> Any:
        rng.seed_all(request.seed)
        dataset, indices = self._dataset, request.examples.tolist()
        if read_many := getattr(dataset, "__getitems__", None):
            return self._fetch_at_once(read_many, indices, request)
        examples: list[Any] = []
        try:
            for index in indices:
                examples.append(dataset[index])
        except Exception as error:
            self._note_example(error, request, len(examples))
            raise
        return self._batch(examples, request)

    def _fetch_at_once(
        self, read: Callable[[list[int]], Any], indices: list[int], request: LoadRequest
    ) -> Any:
        """What `read` gives may be a batch already, so a failure is looked into by the indices."""

        def work(some: list[int]) -> Any:
            return read(some) if self._transform is not None else self._collate(read(some))

        try:
            found = work(indices)
        except Exception as error:
            self._note_batch(error, work, indices, request)
            raise
        return found if self._transform is None else self._batch(found, request)

    def _name(self, request: LoadRequest, at: int) -> str:
        return failures.name_in_dataset(self._dataset, int(request.examples[at]))
