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
    """The Trainer's arguments that are objects rather than config."""

    state: TrainState
    loss_fn: LossFn | Mapping[str, LossFn]
    data: Any
    _: KW_ONLY
    validation: Any = None
    callbacks: Sequence[Callback] = ()
    data_mesh: Any = None
    """For a tensor-parallel model, the DeviceMesh over which the data is divided."""
    generate: Generate | None = None
    """For `onward generate`: takes a batch of Requests and yields Chunks. See onward.generation."""
