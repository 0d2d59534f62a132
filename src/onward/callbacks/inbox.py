"""What callbacks have asked for, until the loop takes it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from onward.callbacks.histograms import ShardBins, add_up
from onward.distributed import World, invariance
from onward.errors import some, warn
from onward.metrics.scalars import Scalar
from onward.runfolder.media import Kind, Media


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
        numbers, shards = {}, []
        for key, item in mine.items():
            if isinstance(item, Media):
                self._media.append(item)
            elif isinstance(item, ShardBins):
                shards.append(item)
            else:
                numbers[key] = item
        everyone = world.gather((numbers, shards, self.stop_requested))
        self._media += _histograms((s for _, theirs, _ in everyone for s in theirs), world)
        by_key: dict[str, list[float]] = {}
        for logged, _, _ in everyone:
            for name, value in logged.items():
                by_key.setdefault(name, []).append(value)
        if invariance.is_required():
            _warn_if_they_differ(by_key)
        means = {
            key: values[0] if len(set(values)) == 1 else sum(values) / len(values)
            for key, values in by_key.items()
        }
        return means, any(stop for _, _, stop in everyone)

    def take_media(self) -> list[Media]:
        """This rank's own, and the histograms of tensors that are sharded over all."""
        media, self._media = self._media, []
        return media


def _warn_if_they_differ(by_key: dict[str, list[float]]) -> None:
    """Measured times are never the same. As text, one NaN equals another."""
    untimed = (key for key in by_key if not key.startswith("performance/"))
    if keys := [key for key in untimed if len({*map(repr, by_key[key])}) > 1]:
        warn(
            f"The ranks log different values for {some(keys, 3)}, so their mean isn't "
            "rank_invariant. Return such a figure from loss_fn, or use a Metric."
        )


def _histograms(shards: Iterable[ShardBins], world: World) -> Iterator[Media]:
    by_name = defaultdict(list)
    for shard in shards:
        by_name[shard.name].append(shard)
    for name, parts in by_name.items():
        bins = add_up(part.bins for part in parts)
        if bins.size == parts[0].whole_size:
            yield Media("histogram", name, bins.histogram().encode())
        elif world.size > 1:  # A rank that is failing takes its inbox alone.
            warn(
                f"The histogram {name!r} is left out: the ranks that logged it don't hold each "
                "shard of its tensor once. Call run.log_histogram on every rank of its mesh."
            )
