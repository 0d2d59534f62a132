"""Feeding validation's outputs to a metric."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from onward.callbacks.dispatch import Scorer
from onward.callbacks.run import Run
from onward.errors import InputError, warn
from onward.metrics.aside import set_states_aside
from onward.metrics.best import Best
from onward.metrics.direction import compute_with_directions
from onward.metrics.foreign import Direct, feeder_for, torchmetrics_in
from onward.metrics.scalars import as_scalar


class MetricCallback(Scorer):
    """Logs an Onward or torchmetrics metric of validation's "outputs" as `<prefix>/<name>`.

    Args:
        metric: its `update` gets the outputs; a tuple is spread over the arguments, and a dict
            over the keywords.
        name: a metric with several values logs `<name>_<key>`, and a vector `<name>_<index>`.
        select: picks from the outputs what to pass instead.
        scale: multiplies the values, for example by the targets' standard deviation.
        mode: whether the best value, logged at the end as `<prefix>/best_<name>`, is the "min"
            or the "max". By default a torchmetrics metric says which, and gets no best value if
            it doesn't. For other metrics the default is "min".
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
        self._feeder = Direct(metric)

    @contextmanager
    def set_aside(self, run: Run, *, in_hook: bool) -> Iterator[None]:
        own, self._best = (self._best, self._feeder), {}
        # Outside a fit, the user may want to read more from the metric afterwards.
        restore = set_states_aside(self.metric) if in_hook else lambda: None
        try:
            yield
        finally:
            restore()
            self._best, self._feeder = own

    def on_validation_start(self, run: Run) -> None:
        if isinstance(self.metric, torch.nn.Module):
            self.metric.to(run.device)
        self.metric.reset()
        self._feeder = feeder_for(self.metric, run.device)

    def on_validation_step(self, run: Run, batch: Any, outputs: Any) -> None:
        if outputs is None:
            raise InputError(
                f"The metric {self._name!r} needs loss_fn to return a dict with "
                '"outputs", such as {"loss": loss, "outputs": (prediction, target)}.'
            )
        self._feeder.update(outputs if self._select is None else self._select(outputs))

    def on_validation_end(self, run: Run, metrics: dict[str, float]) -> None:
        with self._feeder.complete():
            computed = compute_with_directions(self.metric)
        for key, part, direction in computed:
            stem = self._name if key == "value" else f"{self._name}_{key}"
            values = part.flatten().tolist() if hasattr(part, "flatten") else [part]
            if direction is not None and self._scale < 0 and torchmetrics_in(self.metric):
                direction = "min" if direction == "max" else "max"
            for index, value in enumerate(values):
                name = stem if len(values) == 1 else f"{stem}_{index}"
                score = metrics[self._prefix + name] = as_scalar(value, name) * self._scale
                self._offer(name, self._mode or direction, score, run.step)

    def _offer(self, name: str, mode: str | None, score: float, step: int) -> None:
        if name in self._best and (saved := self._best[name].mode) != mode:
            del self._best[name]
            if mode is not None:
                warn(
                    f"The checkpoint kept the {saved} of {name!r}, but its best is the {mode}. "
                    f"So {self._prefix}best_{name} counts from step {step}."
                )
        if mode is not None:
            self._best.setdefault(name, Best(name, mode)).offer(score, step)

    def on_checkpoint_save(self, run: Run, checkpoint: dict[str, Any]) -> None:
        checkpoint.update({name: best.state_dict() for name, best in self._best.items()})

    def on_checkpoint_load(self, run: Run, checkpoint: dict[str, Any]) -> None:
        self._best = {name: Best(name, saved["mode"]) for name, saved in checkpoint.items()}
        for name, best in self._best.items():
            best.load_state_dict(checkpoint[name])

    def on_fit_end(self, run: Run) -> None:
        found = {name: best.value for name, best in self._best.items() if best.value is not None}
        run.log({f"{self._prefix}best_{name}": value for name, value in found.items()})
