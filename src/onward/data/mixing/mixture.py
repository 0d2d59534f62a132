"""Mixture: datasets and their weights."""

import math
import operator
from collections.abc import Mapping
from fractions import Fraction
from numbers import Integral, Real
from types import MappingProxyType
from typing import Any

from onward.checks import by_whole_numbers, whole_number
from onward.data.kinds import is_indexed, refuse_a_tuple_of_tensors
from onward.data.mixing.blend import Blend, Stages, path_of
from onward.data.mixing.draws import Draws
from onward.errors import InputError, suggest


class Mixture:
    """An endless mixture of indexed datasets, or of other mixtures, to train on.

    Each source uses every example once a pass, and is shuffled anew for each of its passes.

    Args:
        sources: the datasets by name.
        weights: each source's share of the examples, in any unit; equal by default. For stages,
            a dict of such dicts by the example at which each begins, from 0.
        log: whether the log shows each source's examples and passes.
    """

    def __init__(
        self,
        sources: Mapping[str, Any],
        weights: Mapping[Any, Any] | None = None,
        *,
        log: bool = True,
    ) -> None:
        self._sources, self.log = _checked_sources(sources), log
        self._stages = _checked_stages(weights, [*self._sources])
        self._seeded: dict[int, Draws] = {}

    @property
    def sources(self) -> Mapping[str, Any]:
        """The datasets and inner mixtures by name, read-only."""
        return MappingProxyType(self._sources)

    @property
    def weights(self) -> Mapping[int, Mapping[str, int]]:
        """Each stage's weights as whole numbers, by the example at which the stage begins. They are
        read-only, since the examples at all positions follow from them."""
        return MappingProxyType({at: MappingProxyType(shares) for at, shares in self._stages})

    def locate(self, position: int, seed: int = 0) -> tuple[str, int]:
        """Which example a run with that seed meets at `position`: the name of its source, and its
        index there. A source of an inner mixture has a name such as "technical/code"."""
        return self._draws(seed).locate(whole_number(position, "A position", 0))

    def __getitem__(self, position: int) -> Any:
        """The example at `position`, in a run with the seed 0."""
        return self._draws(0)[whole_number(operator.index(position), "A position", 0)]

    def _draws(self, seed: int) -> Draws:
        if seed not in self._seeded:
            datasets, weights = flattened(self)
            self._seeded = {seed: Draws(datasets, Blend(weights, {}), seed)}
        return self._seeded[seed]


def flattened(mixture: Mixture, path: str = "") -> tuple[dict[str, Any], dict[str, Stages]]:
    """All datasets in it, and the stages of all mixtures in it, each by its path."""
    datasets: dict[str, Any] = {}
    weights: dict[str, Stages] = {path: [[at, dict(own)] for at, own in mixture.weights.items()]}
    for name, source in mixture.sources.items():
        if isinstance(source, Mixture):
            inner_datasets, inner_weights = flattened(source, path_of(path, name))
            datasets |= inner_datasets
            weights |= inner_weights
        else:
            datasets[path_of(path, name)] = source
    return datasets, weights


def _checked_sources(sources: Any) -> dict[str, Any]:
    named = isinstance(sources, Mapping) and sources
    if not named or not all(isinstance(name, str) and name and "/" not in name for name in sources):
        found = [*sources][:5] if isinstance(sources, Mapping) else f"a {type(sources).__name__}"
        raise InputError(
            "A Mixture takes its sources by names without a slash, as in "
            f'{{"web": a, "code": b}}, but it got {found}.'
        )
    for name, source in sources.items():
        if isinstance(source, Mixture):
            continue
        if isinstance(source, str | bytes | Mapping) or not is_indexed(source):
            raise InputError(
                f"The source {name!r} is a {type(source).__name__}. A Mixture takes datasets that "
                "have __len__ and __getitem__ with integer indices, and other mixtures."
            )
        refuse_a_tuple_of_tensors(source)
        if len(source) == 0:
            raise InputError(f"The source {name!r} is empty. Check its path and filters.")
    return dict(sources)


def _checked_stages(weights: Any, names: list[str]) -> list[tuple[int, dict[str, int]]]:
    weights = dict.fromkeys(names, 1) if weights is None else weights
    if not isinstance(weights, Mapping):
        raise InputError(f"weights must be a dict by the sources' names, {names}, not {weights!r}.")
    if weights and all(isinstance(stage, Mapping) for stage in weights.values()):
        stages = by_whole_numbers(weights, "A stage's first example")
        if 0 not in stages:
            raise InputError(f"The first stage of weights must begin at 0, not at {min(stages)}.")
    else:
        stages = {0: weights}
    checked = [
        (start, _whole_weights(stage, names, f" from example {start}" if len(stages) > 1 else ""))
        for start, stage in stages.items()
    ]
    for name in names:
        if not any(name in stage for stage in stages.values()):
            raise InputError(f"The source {name!r} has no weight. To leave it out, give it 0.")
    return checked


def _whole_weights(weights: Mapping[Any, Any], names: list[str], when: str) -> dict[str, int]:
    """The smallest whole numbers in the same proportions."""
    exact = dict.fromkeys(names, Fraction(0))
    for name, given in weights.items():
        weight = given.item() if getattr(given, "ndim", None) == 0 else given
        if name not in exact:
            raise InputError(
                f"There is a weight but no source {name!r}. {suggest(str(name), names)}"
            )
        if (
            isinstance(weight, bool)
            or not isinstance(weight, Real)
            or not 0 <= float(weight) < math.inf
        ):
            raise InputError(
                f"The weight of {name!r}{when} must be a finite number of at least 0, "
                f"not {weight!r}."
            )
        # By its decimal digits, so that 0.1 and 0.9 deal exactly as 1 and 9 do.
        exact[name] = Fraction(str(weight if isinstance(weight, Integral) else float(weight)))
    if not any(exact.values()):
        raise InputError(f"All weights{when} are 0.")
    scale = math.lcm(*(weight.denominator for weight in exact.values()))
    whole = {name: int(weight * scale) for name, weight in exact.items()}
    common = math.gcd(*whole.values())
    return {name: weight // common for name, weight in whole.items()}
