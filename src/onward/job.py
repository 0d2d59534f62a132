"""Job: what a recipe builds, and `onward train` runs."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from onward.callbacks.base import Callback
from onward.generation import Generate
from onward.state.train_state import TrainState
from onward.step.loss import LossFn


@dataclass
class Job:
    """What the `build` function of a recipe or a YAML job returns: those of the `Trainer`'s
    arguments that are objects rather than config."""

    state: TrainState
    """The model, its optimizer and whatever else is saved."""
    loss_fn: LossFn | Mapping[str, LossFn]
    """`loss_fn(model, batch)`, or a dict of them with the optimizers' keys."""
    data: Any
    """The training data, in any form that the `Trainer` takes."""
    _: KW_ONLY
    validation: Any = None
    """The validation data, or a dict of sets by name."""
    callbacks: Sequence[Callback] = ()
    """The job's own callbacks."""
    data_mesh: Any = None
    """For a tensor-parallel model, the `DeviceMesh` over which the data is divided."""
    generate: Generate | None = None
    """For `onward generate`: a function that writes text, as `onward.generation` describes."""
