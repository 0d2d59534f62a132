"""Noticing when ranks that share a model don't do the same work.

Nothing in torch does: they would train on, to wrong weights, and a checkpoint would hold only the
first rank's copy of what all should have alike. Looking waits for the device, so it is done in the
first, second, fourth, eighth step of a start, and so on. The causes lie in how the job is built,
and so show early.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onward.distributed import World, is_sharded
from onward.distributed.mesh import model_ranks, model_world, slices
from onward.distributed.shards import local
from onward.distributed.spread import ranks_with_other_parts
from onward.errors import InputError
from onward.step.tally import Tally
from onward.step.tensor_parallel import TensorParallelLoss
from onward.torchutil.modules import Buffers
from onward.torchutil.tree import digest, leaves

_OTHER_DATA = (
    "got different examples. Build the data alike on all ranks, without the rank in any seed, and "
    "cut a batch for sequence parallelism inside loss_fn."
)
_OTHER_LOSS = (
    "computed different losses from the same examples. Each must compute the whole loss: gather "
    "the last layer's output, as with ColwiseParallel(output_layouts=Replicate()), or keep it a "
    "DTensor, with use_local_output=False."
)
_OTHER_GRADIENT = (
    "have different gradients for a parameter of shape {} that each holds in full, so their copies "
    "would drift apart. If it works on a rank's own part of a tensor, as a norm does under "
    "sequence parallelism, put its module into the plan of parallelize_module."
)
_OTHER_BUFFER = (
    "have different values in a buffer of shape {}, and a checkpoint holds only the first one's. "
    "Make it a DTensor, or, if it never changes, register it with persistent=False."
)

Sizes = list[tuple[list[int], float]]
"""The shape and the norm of each tensor."""


class SharersAgree:
    def __init__(self, loss: TensorParallelLoss) -> None:
        self._loss, self._count, self._is_due = loss, 0, False
        self._batches: list[str] = []

    def begin(self) -> None:
        self._count += 1
        self._is_due = slices() is not None and self._count.bit_count() == 1
        self._batches, self._loss.on_batch = [], self._note if self._is_due else None

    def _note(self, batch: Any) -> None:
        # Strings may be paths, which differ from machine to machine.
        numbers = Tensor | np.ndarray | int | float
        parts = sorted(leaves(batch), key=lambda pair: pair[0])
        own = [leaf for _, leaf in parts if isinstance(leaf, numbers) and not is_sharded(leaf)]
        self._batches.append(digest(own))

    def check_pass(self, tally: Tally, parameters: Sequence[Tensor]) -> None:
        if not self._is_due:
            return
        self._loss.on_batch = None
        losses = [float(it) for _, _, got in tally.batches for it in (got.loss, got.weight)]
        gradients = [p.grad for p in parameters if p.grad is not None]
        _compare(self._batches, losses, _sizes(gradients), _OTHER_GRADIENT)

    def check_buffers(self, buffers: Buffers) -> None:
        if self._is_due:
            _compare([], [], _sizes([*buffers]), _OTHER_BUFFER)


def _sizes(tensors: Sequence[Any]) -> Sizes:
    """Of those that every rank of a model holds alike."""
    sharers = {*model_ranks()}

    def is_alike(tensor: Any) -> bool:
        return not is_sharded(tensor) or len(ranks_with_other_parts(tensor) & sharers) < 2

    alike = [tensor for tensor in tensors if tensor.layout == torch.strided and is_alike(tensor)]
    return [([*tensor.shape], _norm(local(tensor))) for tensor in alike]


def _norm(tensor: Tensor) -> float:
    wide = tensor if tensor.is_complex() or tensor.dtype == torch.float64 else tensor.float()
    return float(torch.linalg.vector_norm(wide))


def _compare(batches: list[str], losses: list[float], sizes: Sizes, if_sizes_differ: str) -> None:
    """Every rank calls this, and all raise."""
    sharers, world = model_ranks(), World.on_host()
    first, *others = model_world().gather((batches, losses, sizes))
    largest = max((norm for _, norm in sizes if math.isfinite(norm)), default=0.0)
    problems = []  # Each with its place in the chain of causes, since one leads to the next.
    for their_batches, their_losses, their_sizes in others:
        if their_batches != first[0]:
            problems.append((0, _OTHER_DATA))
        if not all(map(_close, first[1], their_losses)):
            problems.append((1, _OTHER_LOSS))
        for (shape, norm), (_, their_norm) in zip(first[2], their_sizes, strict=False):
            if not _close(norm, their_norm, 1e-6 * largest):
                problems.append((2, if_sizes_differ.format(shape)))
    if world.any(bool(problems)):
        everyone = world.gather([(order, [*sharers], text) for order, text in sorted(problems)[:1]])
        _, ranks, problem = min(entry for entries in everyone for entry in entries)
        raise InputError(f"The ranks {ranks} share a model, but {problem}")


def _close(a: float, b: float, slack: float = 0.0) -> bool:
    """A GPU's kernels may round differently on each rank."""
    return math.isclose(a, b, rel_tol=1e-3, abs_tol=slack) or not math.isfinite(a + b)
