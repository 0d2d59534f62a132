"""Derivatives of a field by its points. Row i of the field must depend on row i of `x` alone."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from onward.errors import InputError

NO_HALF_PRECISION = (
    "16-bit floats keep 2 or 3 digits, and a residual is a small difference of large derivatives, "
    "so it would be rounding noise. Turn amp off, and keep the model in float32 or float64."
)


def gradient(u: Tensor, x: Tensor) -> Tensor:
    """The derivatives of `u` by each column of `x`, as [N, d].

    `x` holds the points as [N, d], and `u` is [N] or [N, 1]. Each value of `u` must have been
    computed from its own row of `x` alone. The result can be differentiated again.
    """
    _check(u, x)
    if u.numel() != len(x):
        raise InputError(
            f"u must have one value for each of the {len(x)} points, but its shape is "
            f"{[*u.shape]}. Take one component at a time: u[:, 0]."
        )
    return _required(_derivative(u, x))


def divergence(v: Tensor, x: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    """The divergence of the vector field `v` at the points `x`, as [N].

    Column i of `v` is differentiated by column `dims[i]` of `x`, and by default by column i. So
    time, the last column of `x`, is left out when `v` has one column fewer.
    """
    _check(v, x)
    columns = v.reshape(len(x), -1).unbind(1)
    dims = range(min(len(columns), x.shape[1])) if dims is None else dims
    if len(dims) != len(columns):
        raise InputError(f"v has {len(columns)} components, for {len(dims)} coordinates.")
    pairs = zip(columns, dims, strict=True)
    return reduce(torch.add, (_required(_derivative(part, x))[:, dim] for part, dim in pairs))


def laplacian(u: Tensor, x: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    """The sum of the second derivatives of `u` by the columns `dims` of `x`, as [N].

    By default it takes all columns, time too.
    """
    first = gradient(u, x)
    dims = range(x.shape[1]) if dims is None else dims
    return reduce(torch.add, (_second(first[:, dim], x)[:, dim] for dim in dims))


def hessian(u: Tensor, x: Tensor) -> Tensor:
    """All second derivatives of `u` by the columns of `x`, as [N, d, d]."""
    return torch.stack([_second(part, x) for part in gradient(u, x).unbind(1)], dim=1)


def _derivative(u: Tensor, x: Tensor) -> Tensor | None:
    """None if `u` doesn't depend on `x`."""
    if not u.requires_grad:
        return None
    return torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True, allow_unused=True)[0]


def _second(slope: Tensor, x: Tensor) -> Tensor:
    found = _derivative(slope, x)  # None for a linear field
    return torch.zeros_like(x) if found is None else found


def _required(found: Tensor | None) -> Tensor:
    if found is None:  # Zeros would hide the slip, and train on another equation.
        raise InputError(
            "The field was not computed from this x. Differentiate by the whole tensor that went "
            "into the model, and slice afterwards: gradient(u, x)[:, 0], not gradient(u, x[:, :1])."
        )
    return found


def _check(u: Tensor, x: Tensor) -> None:
    if not (x.requires_grad and torch.is_grad_enabled()):
        raise InputError(
            "A derivative needs autograd: call x.requires_grad_() before computing u from it, "
            "and inside torch.no_grad(), as in validation, use torch.enable_grad()."
        )
    autocast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    if autocast or min(u.element_size(), x.element_size()) < 4:
        raise InputError(f"Derivatives can't be taken in mixed precision: {NO_HALF_PRECISION}")
    if x.ndim != 2 or u.shape[:1] != x.shape[:1]:
        raise InputError(
            "x must be all the points as [N, d], and u must have a row for each, but their shapes "
            f"are {[*x.shape]} and {[*u.shape]}."
        )
