"""Derivatives of a field by its points. Row i of the field must depend on row i of `x` alone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from onward.errors import InputError

NO_HALF_PRECISION = (
    "16-bit floats keep 2 or 3 digits, and a residual is a small difference of large derivatives, "
    "so it would be rounding noise. Turn amp off, and keep the model in float32 or float64."
)


def gradient(u: Tensor, x: Tensor) -> Tensor:
    """∇u as [N, d], for points `x` of shape [N, d] and `u` of shape [N] or [N, 1]."""
    _check(u, x)
    if u.numel() != len(x):
        raise InputError(
            f"u must have one value for each of the {len(x)} points, but its shape is "
            f"{[*u.shape]}. Take one component at a time: u[:, 0]."
        )
    found = None
    if u.requires_grad:
        (found,) = torch.autograd.grad(
            u, x, torch.ones_like(u), create_graph=True, allow_unused=True
        )
    if found is None and not x.is_leaf:
        raise InputError(
            "u was not computed from this x. Differentiate by the whole tensor that went into "
            "the model, and slice afterwards: gradient(u, x)[:, 0], not gradient(u, x[:, 0])."
        )
    return torch.zeros_like(x) if found is None else found


def divergence(v: Tensor, x: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    """Σ ∂v[:, i]/∂x[:, dims[i]] as [N]. By default `dims` is 0, 1, ... for each column of `v`,
    which leaves out time, the last column of `x`, when `v` has one column fewer."""
    _check(v, x)
    columns = v.reshape(len(x), -1).unbind(1)
    dims = range(min(len(columns), x.shape[1])) if dims is None else dims
    if len(dims) != len(columns):
        raise InputError(f"v has {len(columns)} components, for {len(dims)} coordinates.")
    return torch.stack(
        [_gradient_or_zero(part, x)[:, dim] for part, dim in zip(columns, dims, strict=True)]
    ).sum(0)


def laplacian(u: Tensor, x: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    """Σ ∂²u/∂x[:, i]² as [N], over the columns in `dims`. By default that is all, time too."""
    first = gradient(u, x)
    return divergence(first if dims is None else first[:, list(dims)], x, dims)


def hessian(u: Tensor, x: Tensor) -> Tensor:
    """All second derivatives, as [N, d, d]."""
    return torch.stack([_gradient_or_zero(part, x) for part in gradient(u, x).unbind(1)], dim=1)


def _gradient_or_zero(u: Tensor, x: Tensor) -> Tensor:
    return gradient(u, x) if u.requires_grad else torch.zeros_like(x)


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
