"""Having workers load a feed's steps ahead of their turn."""

import pickle
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from onward.data.batching import LoadRequest, Microbatch, StepData, Steps
from onward.data.loading.fetch import Fetcher
from onward.data.loading.transfer import to_worker
from onward.data.loading.workers import worker_results


def loaded_by_workers(steps: Steps, fetcher: Fetcher, workers: int, *, pin: bool) -> Steps:
    """Each step's `load` must be called once, before the next step is asked for."""
    waiting: deque[StepData | Exception] = deque()

    def messages() -> Iterator[bytes]:
        """An error waits for its own step's turn, which may never come."""
        try:
            for step_data in steps:
                requests = step_data.requests()
                pickled = [*map(_message, requests)]
                step_data.load = partial(collect, [r and (r.offset, r.size) for r in requests])
                waiting.append(step_data)
                yield from pickled
        except Exception as error:
            waiting.append(error)

    def collect(spans: Sequence[tuple[int, int] | None]) -> list[Microbatch]:
        batches = [next(results) for _ in spans]
        return [Microbatch(b, *span) for b, span in zip(batches, spans, strict=True) if span]

    work = partial(_fetch, fetcher)
    with closing(steps), worker_results(work, messages(), workers, pin=pin) as results:
        while waiting:
            following = waiting.popleft()
            if isinstance(following, Exception):
                raise following
            yield following


def _message(request: LoadRequest | None) -> bytes:
    try:
        return to_worker(request)
    except Exception as error:
        error.add_note(
            "A stream's examples are pickled for the workers that transform them. Have it give "
            "plain values, such as paths, or set num_workers to 0."
        )
        raise


def _fetch(fetcher: Fetcher, message: bytes) -> Any:
    request = pickle.loads(message)
    return None if request is None else fetcher.fetch(request)
