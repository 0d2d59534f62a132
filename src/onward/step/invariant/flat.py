"""The gradients of many parameters as a few flat tensors, laid out alike on any number of ranks."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from onward.distributed.tree import Term
from onward.errors import InputError
from onward.torchutil.private import copy_each

# Some kernels order their sums by a tensor's address. This is what a GPU's allocator gives.
_ALIGNMENT_BYTES = 512
# From this size on, a message of its own costs a gradient less than a copy does.
_LARGE_BYTES = 2**20


class FlatGradients:
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        """They go by their numbers in `parameters`."""
        by_kind: dict[Any, dict[int, Tensor]] = {}
        for number, it in enumerate(parameters):
            kind = number if it.nbytes >= _LARGE_BYTES else (it.dtype, it.device)
            by_kind.setdefault(kind, {})[number] = it
        self._buckets = [*map(_Bucket, by_kind.values())]
        self.like: Term = [bucket.like for bucket in self._buckets]

    def take(self) -> Term:
        """Move them out of `.grad`."""
        taken: set[int] = set()
        return [bucket.take(taken) for bucket in self._buckets]

    def give(self, term: Term, unused: Collection[int]) -> None:
        for bucket, flat in zip(self._buckets, term, strict=True):
            for number, parameter, view in bucket.views(flat):
                parameter.grad = None if number in unused else view


class _Bucket:
    """For parameters of one dtype and device. A complex number counts as two real ones."""

    def __init__(self, parameters: Mapping[int, Tensor]) -> None:
        first = next(iter(parameters.values()))
        unit, end = _ALIGNMENT_BYTES // first.element_size(), 0
        self._parameters, self._dtype = parameters, first.dtype
        self._places: list[tuple[torch.Size, tuple[int, ...], int]] = []
        for parameter in parameters.values():
            # The strides that autograd gives a gradient: the parameter's, if they leave no gaps.
            strides = torch.empty_like(parameter, device="meta").stride()
            self._places.append((parameter.shape, strides, start := math.ceil(end / unit) * unit))
            end = start + parameter.numel()
        length = end * (2 if first.is_complex() else 1)
        self.like = first.new_empty((), dtype=first.dtype.to_real()).expand(length)
        """Has the flat tensor's length, dtype and device, and takes no memory."""

    def take(self, taken: set[int]) -> Tensor:
        """`taken` has the addresses of the gradients that serve as they are. What lies between two
        gradients is never used."""
        only, *others = self._parameters.values()
        if not others and self._serves_as_it_is(gradient := only.grad, taken):
            assert gradient is not None
            taken.add(gradient.data_ptr())
            only.grad = None
            return gradient.detach().as_strided([only.numel()], [1]).view(self.like.dtype)
        flat = self.like.new_empty(len(self.like))
        self._move_into(self.views(flat))
        return flat

    def _serves_as_it_is(self, gradient: Tensor | None, taken: set[int]) -> bool:
        """Autograd may leave a view there, even the same one for two parameters."""
        return (
            gradient is not None
            and not (gradient.is_sparse or gradient.is_conj() or gradient.is_neg())
            and gradient.stride() == self._places[0][1]
            and gradient.untyped_storage().nbytes() == gradient.nbytes
            and gradient.data_ptr() not in taken
        )

    @staticmethod
    def _move_into(places: Iterable[tuple[int, Tensor, Tensor]]) -> None:
        views, gradients = [], []
        for _, parameter, view in places:
            if (gradient := parameter.grad) is None:
                # Adding -0.0 changes no number at all, where 0.0 would change -0.0.
                (torch.view_as_real(view) if view.is_complex() else view).fill_(-0.0)
            elif gradient.is_sparse:
                raise InputError("rank_invariant doesn't cover sparse gradients. Set sparse=False.")
            else:
                views.append(view)
                gradients.append(gradient.detach())
            parameter.grad = None
        if views:
            copy_each(views, gradients)

    def views(self, flat: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each parameter with its number, and its place in `flat`."""
        typed = flat.view(self._dtype)
        for (number, parameter), place in zip(self._parameters.items(), self._places, strict=True):
            yield number, parameter, typed.as_strided(*place)
