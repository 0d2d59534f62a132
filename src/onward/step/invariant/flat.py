"""The gradients of many parameters as one flat tensor, laid out alike on any number of ranks."""

import math
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor

from onward.errors import InputError
from onward.torchutil.private import copy_each

# Some kernels order their sums by a tensor's address. This is what a GPU's allocator gives.
_ALIGNMENT_BYTES = 512


class FlatLayout:
    """For `parameters` of one dtype and device, by their numbers. A complex one takes two reals."""

    def __init__(self, parameters: Mapping[int, Tensor], ranks: int) -> None:
        first = next(iter(parameters.values()))
        unit, end = _ALIGNMENT_BYTES // first.element_size(), 0
        self._parameters, self._dtype = parameters, first.dtype
        self._places: dict[int, tuple[torch.Size, tuple[int, ...], int]] = {}
        for number, parameter in parameters.items():
            # The strides that autograd gives a gradient: the parameter's, if they leave no gaps.
            strides = torch.empty_like(parameter, device="meta").stride()
            self._places[number] = parameter.shape, strides, end
            end += math.ceil(parameter.numel() / unit) * unit
        length = math.ceil(end / ranks) * ranks * (2 if first.is_complex() else 1)
        self.like = first.new_empty((), dtype=first.dtype.to_real()).expand(length)
        """Has the flat tensor's length, dtype and device, and takes no memory."""

    def take_gradients(self) -> Tensor:
        """Move them out of `.grad`. What lies between them is never read."""
        flat, views, gradients = self.like.new_empty(len(self.like)), [], []
        for parameter, view in zip(self._parameters.values(), self._views(flat), strict=True):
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
        return flat

    def give_gradients(self, flat: Tensor, unused: Collection[int]) -> None:
        pairs = zip(self._parameters.items(), self._views(flat), strict=True)
        for (number, parameter), view in pairs:
            parameter.grad = None if number in unused else view

    def _views(self, flat: Tensor) -> Iterable[Tensor]:
        typed = flat.view(self._dtype)
        return (typed.as_strided(*place) for place in self._places.values())


def layouts_for(parameters: Iterable[Tensor], ranks: int) -> list[FlatLayout]:
    kinds: dict[tuple[torch.dtype, torch.device], dict[int, Tensor]] = {}
    for number, parameter in enumerate(parameters):
        kinds.setdefault((parameter.dtype, parameter.device), {})[number] = parameter
    return [FlatLayout(of_a_kind, ranks) for of_a_kind in kinds.values()]
