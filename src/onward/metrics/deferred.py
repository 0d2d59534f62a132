"""Numbers that a GPU computes, collected in one buffer there and read by the host later.

The GPU does no bookkeeping. It copies a batch's scalars into the buffer with one kernel for each
dtype, and once they have arrived, the host adds them up exactly as it does a CPU's.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onward.distributed.shards import local
from onward.torchutil.private import copy_each

_PAGE_SIZE = 1024
_PLAIN = (Tensor, torch.nn.Parameter)


class _Page:
    """A stretch of the buffer. Each slot is written once, so nothing is lost by reading late."""

    def __init__(self, device: torch.device, size: int) -> None:
        self.size, self.used = size, 0
        self._numbers = torch.zeros(size, dtype=torch.float64, device=device)
        self._slots: dict[int, Sequence[Tensor]] = {}
        self._known: list[float] = []
        self._on_its_way: tuple[Tensor, Any] | None = None

    def slots(self, dimensions: int) -> Sequence[Tensor]:
        """They are made all at once, or each scalar would cost an operation of its own."""
        if dimensions not in self._slots:
            shaped = self._numbers.view(-1, *[1] * dimensions) if dimensions else self._numbers
            self._slots[dimensions] = shaped.unbind()
        return self._slots[dimensions]

    def send(self) -> None:
        """Begin copying what the page holds by now. Nothing waits for that."""
        copy = self._numbers[: self.used].to("cpu", non_blocking=True, copy=True)
        event = torch.get_device_module(self._numbers.device).Event()
        event.record()
        self._on_its_way = copy, event

    def has(self, index: int, *, wait: bool) -> bool:
        """Whether that slot has reached the host. If not, it is sent for."""
        while index >= len(self._known):
            if self._on_its_way is None:
                self.send()
                continue
            copy, event = self._on_its_way
            if wait:
                event.synchronize()
            elif not event.query():
                return False
            self._known, self._on_its_way = copy.tolist(), None
        return True

    def read(self, index: int) -> float:
        self.has(index, wait=True)
        return self._known[index]


class Deferred:
    """A number that the device may not have computed yet. `float()` waits for it."""

    __slots__ = ("_index", "_page")

    def __init__(self, page: _Page, index: int) -> None:
        self._page, self._index = page, index

    @property
    def tensor(self) -> Tensor:
        """For further work on the device. It must not be changed in place."""
        return self._page.slots(0)[self._index]

    def has_arrived(self) -> bool:
        """If it has, so have all that its buffer collected before it."""
        return self._page.has(self._index, wait=False)

    def __float__(self) -> float:
        return self._page.read(self._index)


class ScalarBuffer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._page: _Page | None = None
        self.newest: Deferred | None = None

    def collect(self, values: Sequence[Any]) -> list[Any]:
        """`values`, with a Deferred in place of each tensor. Those must have one element each."""
        page, collected = self._page_with_room(len(values)), []
        by_dtype: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
        for value in values:
            if isinstance(value, Tensor):
                slots, sources = by_dtype.setdefault(value.dtype, ([], []))
                slots.append(page.slots(value.dim())[page.used])
                sources.append(value if type(value) in _PLAIN else local(value))
                value = self.newest = Deferred(page, page.used)
                page.used += 1
            collected.append(value)
        with torch.no_grad():
            for slots, sources in by_dtype.values():
                copy_each(slots, sources)
        return collected

    def _page_with_room(self, count: int) -> _Page:
        page = self._page
        if page is None or page.used + count > page.size:
            if page is not None:
                page.send()
            page = self._page = _Page(self._device, max(_PAGE_SIZE, 16 * count))
        return page
