"""Another library's checkpoint, in one form for all of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from onward.checkpoint.stats import TrainingStats
from onward.errors import CheckpointError

USE_INIT_FROM = "To start from its weights alone, pass it as init_from."


@dataclass(frozen=True)
class Foreign:
    path: Path
    library: Literal["Lightning", "transformers"]
    weights: dict[str, Any]
    """Under the names that they were saved with. Lightning's are in the order of its module."""
    step: int
    record: TrainingStats
    """The record that the weights carried, which that library didn't add to."""
    optimizers: list[Any] = field(default_factory=list)
    """Their state dicts."""
    has_scheduler: bool = False
    adapter: Mapping[str, Any] | None = None
    """peft's config, if the weights are only those of an adapter."""
    left_behind: list[str] = field(default_factory=list)
    """What else the checkpoint holds, in phrases for the user."""

    @property
    def stats(self) -> TrainingStats:
        return replace(self.record, iterations=max(self.step, self.record.iterations))


def checked_step(value: Any, path: Path) -> int:
    if type(value) not in (int, float) or not 0 <= value < 2**63 or value != int(value):
        raise CheckpointError(f"The global_step in {path} is {value!r:.40}, not a number of steps.")
    return int(value)


def checked_optimizer(saved: Any, path: Path) -> Any:
    """`saved`, if it has the form that torch gives an optimizer's state dict."""
    if isinstance(saved, Mapping):
        state, groups = saved.get("state"), saved.get("param_groups")
        if (
            isinstance(state, Mapping)
            and all(isinstance(entries, Mapping) for entries in state.values())
            and isinstance(groups, list)
            and all(map(_is_group, groups))
            and state.keys() <= {position for group in groups for position in group["params"]}
        ):
            return saved
    raise CheckpointError(
        f"The optimizer in {path} wasn't saved in the form of torch's own, with a state for each "
        f"of the parameters in its groups. {USE_INIT_FROM}"
    )


def _is_group(group: Any) -> bool:
    positions = group.get("params") if isinstance(group, Mapping) else None
    return isinstance(positions, list) and all(isinstance(at, int) for at in positions)
