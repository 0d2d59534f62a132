"""Averaging the gradients of replicated parameters over the ranks, with DDP."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from onward import gradients
from onward.distributed import is_sharded
from onward.scalars import Scalar, as_scalar


class _Holder(nn.Module):
    """Shows DDP one optimizer's parameters. Its forward pass only hands on a finished loss, so
    the user's module is never wrapped, and a loss may call it in any way, as often as it likes."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        super().__init__()
        # DDP starts reducing when a first gradient arrives. This one always does, even on a rank
        # with no examples. It comes last, because DDP expects gradients in reverse order.
        anchor = nn.Parameter(weights[-1].new_zeros(()))
        self.weights = nn.ParameterList([*weights, anchor])

    def forward(self, loss: torch.Tensor | None) -> torch.Tensor:
        anchor: torch.Tensor = self.weights[-1]
        anchor.grad = None
        return anchor.real * 0 if loss is None else loss + anchor.real * 0


class Replicas:
    def __init__(self) -> None:
        self._ids: list[int] = []
        self._holder: Any = None
        self._ddp: Any = None
        self._first_pass = True

    def prepare(self, weights: Sequence[torch.Tensor]) -> None:
        """Follow the set of trainable parameters, which a callback may change between steps."""
        if (ids := [id(weight) for weight in weights]) == self._ids:
            return
        self._ids, self._ddp = ids, None
        if replicated := [weight for weight in weights if not is_sharded(weight)]:
            self._holder = _Holder(replicated)
            # Looking for unused parameters also stops DDP from rebuilding its buckets after the
            # first step, which would change the order of sums between a run and its resume.
            self._ddp = nn.parallel.DistributedDataParallel(
                self._holder,
                init_sync=False,
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
            )

    def backward(self, loss: torch.Tensor | None, inputs: list[torch.Tensor] | None) -> None:
        """A step's last backward pass, during which the gradients are reduced."""
        if self._ddp is not None:
            with _without_stderr() if self._first_pass else nullcontext():
                loss = self._ddp(loss)
            self._first_pass = False
            inputs = inputs and [*inputs, self._holder.weights[-1]]
        if loss is not None:
            gradients.backward(loss, inputs)


@contextmanager
def _without_stderr() -> Iterator[None]:
    """Once in a process, DDP's C++ advises turning off find_unused_parameters. Users can't, and
    Python's warning filters don't reach it."""
    kept = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def start_sum(
    values: Sequence[Scalar], device: torch.device, group: Any = None
) -> Callable[[], list[Scalar]]:
    """Begin adding up `values` over the ranks. Calling the result gives the sums."""
    if device.type == "cpu":
        packed = torch.tensor(
            [float(value) for value in values], dtype=torch.float64, device=device
        )
    else:  # Filling needs no copy from the host, which would wait for the device.
        zero = torch.zeros((), dtype=torch.float64, device=device)
        packed = torch.stack([zero + value for value in values])
    pending = dist.all_reduce(packed, group=group, async_op=True)

    def finish() -> list[Scalar]:
        pending.wait()
        return [as_scalar(value, "A sum") for value in packed.unbind()]

    return finish
