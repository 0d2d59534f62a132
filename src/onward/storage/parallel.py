"""Many requests at once, in bounded memory."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import TypeVar

_THREADS, _LARGE_AT_ONCE, _LARGE_BYTES = 12, 4, 2**20

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_parallel(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    if len(items) < 2:
        return [*map(work, items)]
    pool = ThreadPoolExecutor(_THREADS, "onward-transfer")
    try:
        return [*pool.map(work, items)]
    except Exception:
        pool.shutdown(cancel_futures=True)  # The caller may remove what they work on.
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class Room:
    """Memory for the pieces that are on their way."""

    def __init__(self) -> None:
        self._large = threading.Semaphore(_LARGE_AT_ONCE)

    @contextmanager
    def for_bytes(self, size: int) -> Iterator[None]:
        with self._large if size > _LARGE_BYTES else nullcontext():
            yield
