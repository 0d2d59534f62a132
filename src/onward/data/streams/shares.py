"""Dividing a stream's steps between the ranks, which read either the same or a stream each."""

from itertools import islice
from typing import Any

from onward.data.batching import Batching, Span
from onward.data.spec import Data
from onward.distributed import World
from onward.distributed.interruptible import interruptible_gather
from onward.distributed.mesh import Slice, slices, with_sharers
from onward.errors import CheckpointError, InputError, warn
from onward.torchutil.tree import digest, is_opaque


class StreamShares:
    def __init__(self, data: Data, world: World) -> None:
        self._world, self._drop_last = world, data.drop_last
        # Another rank's stream may hang.
        self._gather_from_all = interruptible_gather(with_sharers(world))
        self._slices = slices() if isinstance(world, Slice) else None
        self.per_rank = data.per_rank if world.size > 1 else False
        """None until the ranks have compared their streams."""

    @property
    def rank(self) -> int | None:
        """Whose stream this is, if each rank has its own."""
        return self._world.rank if self.per_rank else None

    @property
    def ranks(self) -> int | None:
        """How many streams there are, if each rank has its own."""
        return self._world.size if self.per_rank else None

    def _gather(self, value: Any) -> list[Any]:
        """The value of each rank between which the data is divided."""
        everyone = self._gather_from_all(value)
        if self._slices is None:
            return everyone
        first, *others = ([everyone[rank] for rank in ranks] for ranks in self._slices)
        if any(other != first for other in others):
            raise InputError(
                "Ranks that share a model must read the same stream, and theirs differ. Choose a "
                "rank's part of the data by its place in data_mesh, and not by its rank in the job."
            )
        return first

    def check_ranks(self, saved: int | None) -> None:
        if saved not in (None, self._world.size) or (self.per_rank and saved is None):
            where = "" if self._slices is None else " of data_mesh"
            raise CheckpointError(
                f"Each rank reads a stream of its own, so this run resumes on {saved or 1} ranks"
                f"{where}, not on {self._world.size}. Or fork it, with fork_from and "
                "Data(stream, first_step=...), to begin the streams anew."
            )

    def compare(self, first: list[Any]) -> None:
        """Settle `per_rank` by the streams' first examples."""
        if self.per_rank is not None:
            return
        self.per_rank = len(set(self._gather(digest(first)))) > 1
        if not self.per_rank and is_opaque(first):
            raise InputError(
                "The ranks can't compare this stream's examples. Pass Data(stream, per_rank=True) "
                "if each rank has its own part of the data, and False if all have the whole."
            )

    def wanted(self, batching: Batching) -> int:
        """How many examples this rank reads for a step."""
        if not self.per_rank:
            return batching.step_size
        if batching.rank_invariant:
            raise InputError(
                "Each rank has a stream of its own, so the examples depend on the number of ranks. "
                "For rank_invariant, give every rank the whole stream."
            )
        if self._drop_last or not _spans(batching, batching.step_size, self._world.size - 1):
            raise InputError(
                "When each rank has a stream of its own, drop_last must be off and "
                f"batch_size at least the number of ranks, {self._world.size}."
            )
        return sum(size for _, size in _spans(batching, batching.step_size, self._world.rank))

    def of(self, items: list[Any], batching: Batching) -> list[tuple[int, list[Any]]]:
        """This rank's microbatches of the `items` that it has read, each with its offset."""
        rank = self._world.rank
        if not self.per_rank:
            return [(at, items[at : at + size]) for at, size in _spans(batching, len(items), rank)]
        rest, spans = iter(items), _spans(batching, batching.step_size, rank)
        shares = [(at, [*islice(rest, size)]) for at, size in spans]
        return [(offset, share) for offset, share in shares if share]

    def count(self, items: list[Any], batching: Batching) -> tuple[int, int]:
        """The step's number of examples, and the most passes of any rank. All ranks call this."""
        shares = self.of(items, batching)
        mine = len(items), sum(len(share) for _, share in shares), len(shares)
        read, taken, passes = zip(*self._gather(mine), strict=True)
        if not self.per_rank and len(set(read)) > 1:
            warn(
                "The ranks' streams begin alike but differ in length, so some examples are left "
                "out. If each rank has a stream of its own, pass Data(stream, per_rank=True)."
            )
        return sum(taken), max(passes)


def _spans(batching: Batching, examples: int, rank: int) -> list[Span]:
    return [*batching.spans(batching.cut(examples), rank)]
