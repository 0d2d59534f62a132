"""How a DTensor is cut into parts, and which ranks hold them.

This is worked out from the placements, and not asked of torch.distributed.checkpoint. That gives
only this rank's part, and gives it wrongly for some uneven sizes under FSDP2 with tensor
parallelism, such as 7 rows on a 3 × 2 mesh.

The one private name here is the `split_factor` of `_StridedShard`, for which there is no public
way. A torch that changes it gets an error, since each part's shape is checked.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

Cut = Sequence[int]
"""A dimension, and into how many parts it is cut as by `torch.chunk`."""

# Weak, so that no process group is kept alive from here.
_known_holders: WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = WeakKeyDictionary()


class Box(NamedTuple):
    """A block of a tensor."""

    corner: list[int]
    shape: list[int]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls([0] * len(shape), [*shape])

    def part(self, cut: Cut, index: int) -> "Box":
        (dim, count), corner, shape = cut, [*self.corner], [*self.shape]
        each = -(-shape[dim] // count)
        start = min(index * each, shape[dim])
        corner[dim], shape[dim] = corner[dim] + start, min(each, shape[dim] - start)
        return Box(corner, shape)


class Sharding(NamedTuple):
    cuts: list[Cut]
    """In the order in which they are made: each divides the parts of the one before."""
    holders: tuple[int, ...]
    """For each part, the first rank of the mesh that holds it. The last cut counts fastest."""
    box: Box
    """This rank's part."""
    meets_rank_0: bool
    """Whether rank 0 is in this mesh. If not, it has the same tensor on a mesh of its own."""


def sharding_of(sharded: Any) -> Sharding:
    """Raises ValueError, with the reason, if this rank's part is no block of the whole."""
    mesh, placements = sharded.device_mesh, sharded.placements
    if (coordinate := mesh.get_coordinate()) is None:
        raise ValueError("this rank is not in its device mesh")
    axes = _cutting_axes(placements, mesh.shape)
    cuts: list[Cut] = [[placements[axis].dim, mesh.shape[axis]] for axis in axes]
    box = Box.whole(sharded.shape)
    for axis, cut in zip(axes, cuts, strict=True):
        box = box.part(cut, coordinate[axis])
    found = [*sharded.detach().to_local().shape]
    if found != box.shape and (math.prod(found) or math.prod(box.shape)):
        raise ValueError(
            f"its part on this rank has the shape {found}, where {placements} imply {box.shape}"
        )
    known = _known_holders.setdefault(mesh, {})
    holders, meets_rank_0 = known.get(axes) or known.setdefault(axes, _holders(mesh, axes))
    return Sharding(cuts, holders, box, meets_rank_0)


def _cutting_axes(placements: Sequence[Any], sizes: Sequence[int]) -> tuple[int, ...]:
    """The mesh's dimensions that cut the tensor, in the order of their cuts.

    That is from left to right, except that FSDP2 cuts what tensor parallelism has left a rank. Its
    `split_factor` says into how many parts that dimension had been cut by then.
    """
    order: list[int] = []
    for axis, placement in reversed([*enumerate(placements)]):
        if placement.is_partial():
            raise ValueError(
                "it is a partial sum, of which each rank has a term. Redistribute it, or the "
                "gradient that it was made from, to its parameter's placements"
            )
        if placement.is_replicate() or sizes[axis] == 1:
            continue
        earlier, place = getattr(placement, "split_factor", 1), 0
        while earlier > 1 and place < len(order):
            if placements[order[place]].dim == placement.dim:
                earlier /= sizes[order[place]]
            place += 1
        if earlier != 1 or not hasattr(placement, "dim"):
            raise ValueError(f"with the placements {placements}, a rank's part is not one block")
        order.insert(place, axis)
    return tuple(order)


def _holders(mesh: Any, axes: tuple[int, ...]) -> tuple[tuple[int, ...], bool]:
    ranks = mesh.mesh
    copies = [axis for axis in range(ranks.dim()) if axis not in axes]
    by_part = ranks.permute(*axes, *copies).reshape(math.prod(ranks.shape[a] for a in axes), -1)
    return tuple(by_part[:, 0].tolist()), bool((ranks == 0).any())


def overlapping(whole: Box, cuts: Sequence[Cut], wanted: Box) -> Iterator[tuple[int, Box]]:
    """The number and the place of each part that has some of `wanted`."""
    if not all(wanted.shape) or not all(whole.shape):
        return
    if not cuts:
        yield 0, whole
        return
    (dim, count), later = cuts[0], math.prod(count for _, count in cuts[1:])
    start = max(wanted.corner[dim] - whole.corner[dim], 0)
    end = min(wanted.corner[dim] + wanted.shape[dim] - whole.corner[dim], whole.shape[dim])
    each = -(-whole.shape[dim] // count)
    for index in range(start // each, (end - 1) // each + 1):
        for number, box in overlapping(whole.part(cuts[0], index), cuts[1:], wanted):
            yield index * later + number, box
