"""Copying batches to a GPU through pinned memory, on a side stream, while earlier ones are used.

A step's batches wait on the host. The GPU holds the first of this step and of the next, and the
one in use with its two neighbours, however many a step has.
"""

from collections.abc import Iterator
from contextlib import closing
from functools import partial

import torch

from onward.data.batching import Microbatch, StepData, Steps, raise_later
from onward.torchutil.tree import pinned, to_device


class _SideStream:
    def __init__(self, device: torch.device) -> None:
        self._device, self._backend = device, torch.get_device_module(device)
        self._stream = self._backend.Stream()

    def send(self, microbatch: Microbatch) -> Microbatch:
        """Begin to copy it. Call `receive` before using the result."""
        # The copy may reuse the memory of an earlier batch, so that batch's passes must be over.
        # This also covers graph objects, whose tensors record_stream() couldn't reach.
        self._stream.wait_stream(self._backend.current_stream(self._device))
        with self._backend.stream(self._stream):
            batch = pinned(microbatch.batch) if self._device.type == "cuda" else microbatch.batch
            return Microbatch(to_device(batch, self._device), microbatch.offset, microbatch.size)

    def receive(self) -> None:
        self._backend.current_stream(self._device).wait_stream(self._stream)


class _Prefetched:
    """One step's microbatches. Each time through, all but the first are copied anew."""

    def __init__(self, on_host: list[Microbatch], side: _SideStream) -> None:
        self._first, self._rest, self._side = [*map(side.send, on_host[:1])], on_host[1:], side

    def __len__(self) -> int:
        return len(self._first) + len(self._rest)

    def __iter__(self) -> Iterator[Microbatch]:
        arrived = self._first
        for following in self._rest:
            on_its_way = [self._side.send(following)]
            yield from arrived
            self._side.receive()
            arrived = on_its_way
        yield from arrived


def prefetched(steps: Steps, device: torch.device) -> Steps:
    """`steps`, each loaded while the one before it runs."""
    side = _SideStream(device)
    upcoming: list[StepData | Exception] = []

    def load_next() -> None:
        """An error waits for its own step's turn, which may never come."""
        try:
            step_data = next(steps, None)
        except Exception as error:
            upcoming.append(error)
            return
        if step_data is not None:
            try:
                step_data.load = partial(hand_over, [_Prefetched([*step_data.load()], side)])
            except Exception as error:
                step_data.load = partial(raise_later, error)
            upcoming.append(step_data)

    def hand_over(loaded: list[_Prefetched]) -> _Prefetched:
        side.receive()
        load_next()
        return loaded.pop()  # Then the step alone decides how long they take up memory.

    with closing(steps):
        load_next()
        while upcoming:
            following = upcoming.pop()
            if isinstance(following, Exception):
                raise following
            yield following
