"""Feeding validation's outputs to a metric."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from onward.callbacks.base import Callback
from onward.callbacks.run import Run
from onward.distributed import World
from onward.errors import InputError
from onward.metrics.best import Best
from onward.metrics.scalars import as_scalar


class MetricCallback(Callback):
    """Logs an Onward or torchmetrics metric of validation's "outputs" as `<prefix>/<name>`.

    Args:
        metric: its `update` gets the outputs; a tuple is spread over the arguments, and a dict
            over the keywords.
        name: a metric with several values logs `<name>_<key>`, and a vector `<name>_<index>`.
        select: picks from the outputs what to pass instead.
        scale: multiplies the values, for example by the targets' standard deviation.
        mode: whether the best value, logged at the end as `<prefix>/best_<name>`, is the "min"
            or the "max". By default a torchmetrics metric knows; otherwise it is "min".
    """

    def __init__(
        self,
        metric: Any,
        name: str,
        *,
        select: Callable[[Any], Any] | None = None,
        prefix: str = "validation",
        scale: float = 1.0,
        mode: str | None = None,
    ) -> None:
        if mode not in (None, "min", "max"):
            raise InputError(f'mode must be "min" or "max", not {mode!r}.')
        self.metric, self._name, self._select, self._scale = metric, name, select, float(scale)
        self._prefix = prefix.rstrip("/") + "/" if prefix else ""
        self._mode = mode
        self._best: dict[str, Best] = {}

    def on_validation_start(self, run: Run) -> None:
        if isinstance(self.metric, torch.nn.Module):
            self.metric.to(run.device)
            for member in self.metric.modules():
                if run.world_size > 1 and getattr(member, "dist_sync_fn", True) is None:
                    member.dist_sync_fn = _gather_states  # type: ignore[assignment]
        self.metric.reset()

    def on_validation_step(self, run: Run, batch: Any, outputs: Any) -> None:
        if outputs is None:
            raise InputError(
                f"The metric {self._name!r} needs loss_fn to return a dict with "
                '"outputs", such as {"loss": loss, "outputs": (prediction, target)}.'
            )
        chosen = outputs if self._select is None else self._select(outputs)
        if isinstance(chosen, Mapping):
            self.metric.update(**chosen)
        else:
            self.metric.update(*(chosen if isinstance(chosen, tuple | list) else (chosen,)))

    def on_validation_end(self, run: Run, metrics: dict[str, float]) -> None:
        computed = self.metric.compute()
        parts = computed if isinstance(computed, Mapping) else {"value": computed}
        for key, part in parts.items():
            stem = self._name if key == "value" else f"{self._name}_{key}"
            values = part.flatten().tolist() if hasattr(part, "flatten") else [part]
            for index, value in enumerate(values):
                name = stem if len(values) == 1 else f"{stem}_{index}"
                score = metrics[self._prefix + name] = as_scalar(value, name) * self._scale
                self._best.setdefault(name, Best(name, self._mode_of(key))).offer(score, run.step)

    def _mode_of(self, key: str) -> str:
        member = (
            dict(self.metric.items()).get(key) if hasattr(self.metric, "items") else self.metric
        )
        return self._mode or ("max" if getattr(member, "higher_is_better", False) else "min")

    def on_checkpoint_save(self, run: Run, checkpoint: dict[str, Any]) -> None:
        checkpoint.update({name: best.state_dict() for name, best in self._best.items()})

    def on_checkpoint_load(self, run: Run, checkpoint: dict[str, Any]) -> None:
        self._best = {name: Best(name, saved["mode"]) for name, saved in checkpoint.items()}
        for name, best in self._best.items():
            best.load_state_dict(checkpoint[name])

    def on_fit_end(self, run: Run) -> None:
        found = {name: best.value for name, best in self._best.items() if best.value is not None}
        run.log({f"{self._prefix}best_{name}": value for name, value in found.items()})


def _gather_states(state: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
    """torchmetrics' own gather fails when a rank had no batch, and so can't know the dtype."""
    parts = (World.on_host() if group is None else World(group)).gather(state.cpu())
    return [part.to(state.device) for part in parts if part.numel()] or [state]
