"""What callbacks have asked for, until the loop takes it."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from onward.callbacks.histograms import ShardBins, add_up
from onward.distributed import World, invariance
from onward.errors import some, warn
from onward.metrics.scalars import Scalar
from onward.runfolder.media import Kind, Media


class _Number(NamedTuple):
    """What some ranks have logged under one key."""

    first: float
    total: float
    ranks: int
    alike: bool

    def joined(self, other: "_Number") -> "_Number":
        # As text, one NaN equals another.
        same = self.first == other.first or repr(self.first) == repr(other.first)
        alike = same and self.alike and other.alike
        return _Number(self.first, self.total + other.total, self.ranks + other.ranks, alike)

    def mean(self) -> float:
        return self.first if self.alike else self.total / self.ranks


class _Logged(NamedTuple):
    numbers: dict[Any, _Number]
    shards: dict[str, ShardBins]
    stop_requested: bool

    def joined(self, other: "_Logged") -> "_Logged":
        numbers, shards = dict(self.numbers), dict(self.shards)
        for key, number in other.numbers.items():
            numbers[key] = numbers[key].joined(number) if key in numbers else number
        for name, shard in other.shards.items():
            first = shards.setdefault(name, shard)
            if first is not shard:
                shards[name] = ShardBins(name, add_up([first.bins, shard.bins]), first.whole_size)
        return _Logged(numbers, shards, self.stop_requested or other.stop_requested)


class Inbox:
    """Each rank has its own."""

    def __init__(self) -> None:
        self.logged: dict[str | tuple[Kind, str], Scalar | Media | ShardBins] = {}
        """Numbers by their keys, and media by kind and name. Whatever drops one drops both."""
        self.stop_requested = False
        self.skip_requested = False
        self._media: list[Media] = []

    def take(self, world: World) -> tuple[dict[str, float], bool]:
        """The numbers that all ranks logged since the last call, and whether any has asked to stop.
        Where they agree on a value, it is exact. The media then wait for `take_media`."""
        mine, self.logged = self.logged, {}
        own = _Logged({}, {}, self.stop_requested)
        for key, item in mine.items():
            if isinstance(item, Media):
                self._media.append(item)
            elif isinstance(item, ShardBins):
                own.shards[item.name] = item
            else:
                own.numbers[key] = _Number(item, item, 1, alike=True)
        numbers, shards, stop_requested = world.combine(lambda: own, _Logged.joined)
        self._media += _histograms(shards.values(), world)
        if invariance.is_required():
            _warn_if_they_differ(numbers)
        return {key: number.mean() for key, number in numbers.items()}, stop_requested

    def take_media(self) -> list[Media]:
        """This rank's own, and the histograms of tensors that are sharded over all."""
        media, self._media = self._media, []
        return media


def _warn_if_they_differ(numbers: dict[str, _Number]) -> None:
    """Measured times are never the same."""
    untimed = (key for key in numbers if not key.startswith("performance/"))
    if keys := [key for key in untimed if not numbers[key].alike]:
        warn(
            f"The ranks log different values for {some(keys, 3)}, so their mean isn't "
            "rank_invariant. Return such a figure from loss_fn, or use a Metric."
        )


def _histograms(shards: Iterable[ShardBins], world: World) -> Iterator[Media]:
    for shard in shards:
        name, bins = shard.name, shard.bins
        if bins.size == shard.whole_size:
            yield Media("histogram", name, bins.histogram().encode())
        elif world.size > 1:  # A rank that is failing takes its inbox alone.
            warn(
                f"The histogram {name!r} is left out: the ranks that logged it don't hold each "
                "shard of its tensor once. Call run.log_histogram on every rank of its mesh."
            )
