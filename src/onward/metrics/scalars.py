"""Logged numbers and their weighted means."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from onward.distributed import World
from onward.errors import InputError

Scalar = Any
"""A Python number. Until a GPU's is read, it is a Deferred or a tensor there."""


def as_scalar(value: Any, name: str, deferred_on: str | None = None) -> Scalar:
    """A tensor on the kind of device `deferred_on` is only checked: reading it means waiting."""
    if isinstance(value, torch.Tensor):
        if value.numel() != 1 or value.is_complex():
            raise InputError(
                f"{name} must be a real scalar, but it is a {value.dtype} tensor of shape "
                f"{[*value.shape]}. Reduce it, for example with .mean()."
            )
        return value if deferred_on and deferred_on == value.device.type else value.item()
    if type(value) in (int, float):
        return value
    if not isinstance(value, str | bytes) and hasattr(value, "__float__"):
        try:
            return float(value)
        except TypeError:
            pass
    raise InputError(f"{name} must be a scalar number, not a {type(value).__name__}.")


class Means:
    """Weighted means by key. The sums grow in order and in double precision, so saving and
    restoring them half way changes no bit."""

    __slots__ = ("sums",)

    def __init__(self, sums: Mapping[str, tuple[float, float]] | None = None) -> None:
        self.sums = dict(sums) if sums else {}

    def add(self, key: str, value: float, weight: float) -> None:
        """A weight of 0 also silences a NaN."""
        weighted = value * weight if weight else 0.0
        total, count = self.sums.get(key, (0.0, 0.0))
        self.sums[key] = (total + weighted, count + weight)

    def merge(self, other: "Means") -> None:
        sums = self.sums
        for key, (value, weight) in other.sums.items():
            total, count = sums.get(key, (0.0, 0.0))
            sums[key] = (total + value, count + weight)

    @classmethod
    def of(cls, parts: Iterable[Mapping[str, tuple[float, float]]]) -> "Means":
        merged = cls()
        for part in parts:
            merged.merge(cls(part))
        return merged

    def take(self, world: World) -> dict[str, float]:
        """The means over all ranks, whichever keys each has. The sums then start again."""
        sums, self.sums = world.combine(lambda: self.sums, lambda *pair: Means.of(pair).sums), {}
        return {key: total / count for key, (total, count) in sums.items() if count}
