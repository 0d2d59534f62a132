"""What a Problem needs of a loss term, whatever its kind."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from onward.conf import TrainingConf
from onward.errors import InputError
from onward.physics import checks
from onward.physics.adaptive import CausalWeights, ResidualSampling
from onward.physics.fields import Fields

ONLY = ""
"""The name of the equation of a term that doesn't name its equations."""


@dataclass
class Sample:
    """What a term is evaluated on."""

    rows: tuple[Tensor, ...]
    """Tensors with a row for each point or element, which can be cut into pieces."""
    shared: tuple[Tensor, ...] = ()
    importance: Tensor | None = None
    """Each row's factor in the loss."""

    def __len__(self) -> int:
        return len(self.rows[0])

    def __getitem__(self, chosen: slice | Tensor) -> "Sample":
        importance = None if self.importance is None else self.importance[chosen]
        return Sample(tuple(tensor[chosen] for tensor in self.rows), self.shared, importance)


class Term(ABC):
    """A loss term: for each of its equations, the mean square of prediction − target."""

    weight: float | dict[str, float]
    adapt: ResidualSampling | None = None
    causal: CausalWeights | None = None
    couples_points = False
    """Whether it is known to need all of a step's points at once."""
    points_per_row = 1
    sampler: Any = None

    @abstractmethod
    def edition(self, step: int, conf: TrainingConf) -> int:
        """A number that stays the same from step to step for as long as the term's points do."""

    @abstractmethod
    def draw(self, edition: int, seed: int, conf: TrainingConf) -> Sample:
        """Draw all the points of a step in that `edition`. It may seed the generators."""

    @abstractmethod
    def rows_per_step(self, conf: TrainingConf) -> int:
        """How many points a step takes, or for a weak form how many elements."""

    @abstractmethod
    def predict(self, model: nn.Module, sample: Sample) -> dict[str, Tensor]:
        """The predictions at the points of `sample`, by equation."""

    @abstractmethod
    def evaluate(self, model: nn.Module, sample: Sample) -> dict[str, Fields]:
        """The points, the predictions and the targets, by equation."""

    def steps_per_epoch(self, conf: TrainingConf) -> int:
        """How many steps it takes to use each of its fixed points once."""
        return 1

    def weight_of(self, equation: str) -> float:
        return self.weight.get(equation, 1.0) if isinstance(self.weight, dict) else self.weight


def key_of(name: str, equation: str) -> str:
    """What an equation is called in the log and among the weights."""
    return name if equation == ONLY else f"{name}.{equation}"


def folder_of(name: str, equation: str) -> str:
    return name if equation == ONLY else f"{name}/{equation}"


def by_equation(result: Any) -> dict[str, Any]:
    """What a user gave: one value, or a dict of them."""
    if not isinstance(result, Mapping):
        return {ONLY: result}
    if not result:
        raise InputError("An empty dict has no equation or field. It needs at least one.")
    return {checks.plain_name(name, "A dict's key"): value for name, value in result.items()}


def require_equations(given: Mapping[str, Any], equations: Collection[str], what: str) -> None:
    """A misspelt name would quietly leave its equation with the default."""
    if unknown := [name for name in given if name not in equations]:
        returned = "one tensor, not a dict" if ONLY in equations else f"only {[*equations]}"
        raise InputError(f"{what} names {unknown}, but the function returns {returned}.")


def differentiable(x: Tensor) -> Tensor:
    """Inside torch.func's transforms, `x` is so already, and requires_grad_() isn't allowed."""
    return x if x.requires_grad else x.detach().requires_grad_()
