"""Pieces of distance functions, with finite derivatives of every order on the boundary too."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Search = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From plain points to the index of the nearest facet of each, and whether it is inside."""


def look_up(search: Search, x: Tensor) -> tuple[Tensor, Tensor]:
    """`search` may use NumPy, even where Gauss–Newton runs this under torch.func.vmap."""
    found: tuple[Tensor, Tensor] = _LookUp.apply(x.detach(), search)  # type: ignore[no-untyped-call]
    return found


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, search: Search) -> tuple[Tensor, Tensor]:
        # Search trees need float64 on the CPU, with finite squares.
        return search(x.cpu().double().nan_to_num().clamp(-1e100, 1e100))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        ctx.mark_non_differentiable(*output)

    @staticmethod
    def vmap(info: Any, in_dims: Any, x: Tensor, search: Search) -> Any:
        x = x.movedim(in_dims[0], 0)
        return tuple(part.view(x.shape[:2]) for part in look_up(search, x.flatten(0, 1))), (0, 0)


def length(vectors: Tensor) -> Tensor:
    """Along the last axis. Unlike `norm`, it has no NaN in its second derivative at 0."""
    squares = vectors.square().sum(-1)
    zero = squares == 0
    return squares.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def across_slabs(distances: Tensor) -> Tensor:
    """The signed distance to the overlap of shapes at right angles, from a column for each."""
    largest = distances.max(1).values
    return torch.where(largest > 0, length(distances.relu()), largest)


def from_segments(x: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """The vector to each point from the nearest point of its segment."""
    along, offset = end - start, x - start
    share = (offset * along).sum(-1, keepdim=True) / along.square().sum(-1, keepdim=True)
    return offset - share.clamp(0, 1) * along


def from_triangles(x: Tensor, corners: Tensor, normals: Tensor) -> Tensor:
    """The distance of each point from its triangle, which runs anticlockwise around its normal."""
    following, offsets = corners.roll(-1, 1), x[:, None] - corners
    inwards = torch.linalg.cross(normals[:, None], following - corners)
    above = ((offsets * inwards).sum(2) >= 0).all(1)
    to_edges = length(from_segments(x[:, None], corners, following)).min(1).values
    return torch.where(above, (offsets[:, 0] * normals).sum(1).abs(), to_edges)


def signed(distance: Tensor, height: Tensor, inside: Tensor, magnitude: float) -> Tensor:
    """Gives the distance from the nearest facet its sign.

    Straight above or below the facet it is the height over its plane. That passes smoothly through
    0, so the gradient on the boundary is the normal.
    """
    straight = distance - height.abs() <= 1e-14 * magnitude
    return torch.where(straight, height, torch.where(inside, -distance, distance))
