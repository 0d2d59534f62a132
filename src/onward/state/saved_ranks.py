"""Whose own state a rank takes from a checkpoint, when the ranks may be others than saved it."""

from onward.checkpoint.contents import DATA_RANKS, Contents
from onward.checkpoint.reader import Checkpoint
from onward.distributed import World
from onward.distributed.mesh import data_ranks, data_world


def note_data_ranks(contents: Contents) -> None:
    if len(peers := data_ranks()) < World().size and contents.rank == 0:
        contents.add_plain(DATA_RANKS, [*peers])


def saved_data_ranks(checkpoint: Checkpoint) -> list[int]:
    """The `data_ranks` of the checkpoint's rank 0."""
    if DATA_RANKS in checkpoint.sections():
        return [*checkpoint.read(DATA_RANKS)]
    return [*range(checkpoint.manifest.ranks)]


def saved_rank(checkpoint: Checkpoint, world: World) -> int:
    """Whose own sections this rank takes: those of the rank that had its share of the data, or
    rank 0's if the data is now divided otherwise."""
    before, now = saved_data_ranks(checkpoint), data_ranks()
    # A mesh's slices differ only in where they begin.
    if checkpoint.manifest.ranks == world.size and [rank - now[0] for rank in now] == before:
        return world.rank
    return before[data_world().rank] if len(before) == len(now) else 0
