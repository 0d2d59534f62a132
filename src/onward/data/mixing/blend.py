"""Which source each position of a mixture goes to, in closed form.

The sources are the leaves of a binary tree. Each node deals its positions to its two sides as
evenly as their weights allow, as Bresenham's algorithm draws a line. So after any number of
positions, a source is within half an example per level of its share. The arithmetic is on Python's
integers, so that no weight is too small and no position too large.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Stages = Sequence[Sequence[Any]]
"""Each stage's first position, and its whole-number weights by name."""

_ONE = 2**64
_LONGEST_KEPT_PERIOD = 2**14


def path_of(mixture: str, name: str) -> str:
    """A source's name within the outermost mixture, whose own path is ""."""
    return f"{mixture}/{name}" if mixture else name


class _Node(NamedTuple):
    left: "_Tree"
    right: "_Tree"
    left_weight: int
    weight: int
    head_start: int
    """What the left side is owed when the stage begins, in units of 1 / `weight` examples."""
    owed: int
    """The same in units of 1 / `_ONE`. It is carried from stage to stage, or a source whose share
    of each stage is under half an example would never get one."""

    def on_left(self, positions: int) -> int:
        return (positions * self.left_weight + self.head_start) // self.weight


_Tree = _Node | str


def _tree(weights: Sequence[tuple[str, int]], before: _Tree | None = None, dealt: int = 0) -> _Tree:
    """For a stage that follows the tree `before`, which has dealt that many positions."""
    if len(weights) == 1:
        return weights[0][0]
    left, right = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    left_weight = sum(weight for _, weight in left)
    weight = left_weight + sum(weight for _, weight in right) or 1
    if isinstance(before, _Node):
        on_left = before.on_left(dealt)
        owed = (before.owed + dealt * before.left_weight * _ONE // before.weight) % _ONE
        sides = _tree(left, before.left, on_left), _tree(right, before.right, dealt - on_left)
    else:
        owed, sides = _ONE // 2, (_tree(left), _tree(right))
    return _Node(*sides, left_weight, weight, owed * weight // _ONE, owed)


def _counts(tree: _Tree, positions: int) -> dict[str, int]:
    if isinstance(tree, str):
        return {tree: positions}
    on_left = tree.on_left(positions)
    return _counts(tree.left, on_left) | _counts(tree.right, positions - on_left)


def _descend(node: _Tree, position: int) -> tuple[str, int]:
    """The leaf that `position` goes to, and how many it was dealt before."""
    while not isinstance(node, str):
        left, right, left_weight, weight, head_start, _ = node
        on_left, rest = divmod(position * left_weight + head_start, weight)
        if rest + left_weight >= weight:
            node, position = left, on_left
        else:
            node, position = right, position - on_left
    return node, position


class _Stage:
    def __init__(self, start: int, tree: _Tree, before: dict[str, int]) -> None:
        """`before` is what each source has given in the stages before."""
        self.start, self.tree, self.before = start, tree, before
        # The dealing repeats after the sum of the weights. Where those have few digits, that is
        # soon enough to remember where each place of the period goes.
        self._period = 1 if isinstance(tree, str) else tree.weight
        self._per_period = _counts(tree, self._period)
        self._known: dict[int, tuple[str, int]] = {}

    def locate(self, position: int) -> tuple[str, int]:
        periods, place = divmod(position - self.start, self._period)
        if (found := self._known.get(place)) is None:
            found = _descend(self.tree, place)
            if self._period <= _LONGEST_KEPT_PERIOD:
                self._known[place] = found
        path, count = found
        return path, self.before[path] + periods * self._per_period[path] + count

    def counts(self, position: int) -> dict[str, int]:
        within = _counts(self.tree, position - self.start)
        return {path: count + within[path] for path, count in self.before.items()}


class Blend:
    """The mixture at `path` and those inside it, whose stages are in `weights` by their paths.

    A fork goes on from what its parent has `drawn` of each path.
    """

    def __init__(
        self, weights: Mapping[str, Stages], drawn: Mapping[str, int], path: str = ""
    ) -> None:
        self._path, self._stages = path, list[_Stage]()
        for start, shares in weights[path]:
            by_path = sorted((path_of(path, name), weight) for name, weight in shares.items())
            if self._stages:
                last = self._stages[-1]
                tree, before = _tree(by_path, last.tree, start - last.start), last.counts(start)
            else:
                tree, before = _tree(by_path), {own: 0 for own, _ in by_path}
            self._stages.append(_Stage(start, tree, before))
        self._changes = [stage.start for stage in self._stages[1:]]
        first = drawn.get(path, 0)
        counts = self._stages[bisect_right(self._changes, first)].counts(first)
        self._offsets = {own: drawn.get(own, 0) - count for own, count in counts.items()}
        self._inner = {own: Blend(weights, drawn, own) for own in counts if own in weights}

    def locate(self, position: int) -> tuple[str, int]:
        """The path of the dataset that `position` goes to, and how many it has given before."""
        stage = self._stages[bisect_right(self._changes, position)]
        path, count = stage.locate(position)
        count += self._offsets[path]
        return self._inner[path].locate(count) if path in self._inner else (path, count)

    def drawn(self, position: int) -> dict[str, int]:
        """How many examples each path has given before `position`."""
        counts = self._stages[bisect_right(self._changes, position)].counts(position)
        counts = {path: self._offsets[path] + count for path, count in counts.items()}
        for path, inner in self._inner.items():
            counts |= inner.drawn(counts[path])
        return {self._path: position} | counts
