"""Logged numbers and their weighted means. On a GPU they stay there until they are due."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from onward.distributed import World
from onward.errors import InputError

Scalar = Any
"""A Python number, or a float64 tensor without dimensions on an asynchronous device."""


def as_scalar(value: Any, name: str, deferred_on: str = "cuda") -> Scalar:
    """A tensor on the kind of device `deferred_on` stays there, since reading it means waiting."""
    if isinstance(value, torch.Tensor):
        if value.numel() != 1 or value.is_complex():
            raise InputError(
                f"{name} must be a real scalar, but it is a {value.dtype} tensor of shape "
                f"{[*value.shape]}. Reduce it, for example with .mean()."
            )
        if deferred_on == ("cpu" if value.is_cpu else value.device.type):  # is_cpu is the quicker
            return value.detach().reshape(()).double()
        return value.item()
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

    def __init__(self, sums: Mapping[str, tuple[Scalar, Scalar]] | None = None) -> None:
        self.sums = dict(sums) if sums else {}

    def add(self, key: str, value: Scalar, weight: Scalar) -> Scalar:
        """Returns value × weight, where a weight of 0 also silences a NaN."""
        weighted: Scalar
        if type(weight) is torch.Tensor:
            weighted = torch.where(weight > 0, value * weight, 0.0)
        else:
            weighted = value * weight if weight else 0.0
        total, count = self.sums.get(key, (0.0, 0.0))
        self.sums[key] = (total + weighted, count + weight)
        return weighted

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

    def on_host(self) -> dict[str, tuple[float, float]]:
        return {key: (float(total), float(count)) for key, (total, count) in self.sums.items()}

    def take(self, world: World) -> dict[str, float]:
        """The means over all ranks, whichever keys each has. The sums then start again."""
        sums, self.sums = Means.of(world.gather(self.on_host())).sums, {}
        return {key: total / count for key, (total, count) in sums.items() if count}
