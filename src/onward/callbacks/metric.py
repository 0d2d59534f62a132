"""Feeding validation's outputs to a metric."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from onward.callbacks.run import Run
from onward.callbacks.scorer import Scorer
from onward.errors import InputError, suggest, warn
from onward.metrics.aside import set_states_aside
from onward.metrics.best import Best
from onward.metrics.direction import compute_with_directions
from onward.metrics.foreign import Feeder, feeder_for, torchmetrics_in
from onward.metrics.scalars import as_scalar


class MetricCallback(Scorer):
    """Logs an Onward or torchmetrics metric of validation's "outputs" as `<prefix>/<name>`.

    Args:
        metric: its `update` gets the outputs; a tuple is spread over the arguments, and a dict
            over the keywords.
        name: the last part of the logged key. A metric with several values logs `<name>_<key>`,
            and a vector `<name>_<index>`.
        select: picks from the outputs what to pass instead.
        prefix: what the logged keys begin with.
        scale: multiplies the values, for example by the targets' standard deviation.
        mode: whether the best value, logged at the end as `<prefix>/best_<name>`, is the "min"
            or the "max". By default a torchmetrics metric says which, and gets no best value if
            it doesn't. For other metrics the default is "min".
        validation_set: the name of the only set to score. By default it scores each by itself,
            as `<prefix>/<set>/<name>`.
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
        validation_set: str | None = None,
    ) -> None:
        if mode not in (None, "min", "max"):
            raise InputError(f'mode must be "min" or "max", not {mode!r}.')
        self.metric, self._name, self._select, self._scale = metric, name, select, float(scale)
        self._prefix = prefix.rstrip("/") + "/" if prefix else ""
        self._mode, self.validation_set = mode, validation_set
        self._best: dict[tuple[str, str], Best] = {}
        """By the set, and the value's name."""
        self._feeder = Feeder(metric)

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

    def _scores(self, run: Run) -> bool:
        return self.validation_set in (None, run.validation_set)

    def on_validation_start(self, run: Run) -> None:
        if not self._scores(run):
            return
        if isinstance(self.metric, torch.nn.Module):
            self.metric.to(run.device)
        self.metric.reset()
        self._feeder = feeder_for(self.metric, run.device)

    def on_validation_step(self, run: Run, batch: Any, outputs: Any) -> None:
        if not self._scores(run):
            return
        if outputs is None:
            raise InputError(
                f"The metric {self._name!r} needs loss_fn to return a dict with "
                '"outputs", such as {"loss": loss, "outputs": (prediction, target)}.'
            )
        self._feeder.update(outputs if self._select is None else self._select(outputs))

    def on_validation_end(self, run: Run, metrics: dict[str, float]) -> None:
        if not self._scores(run):
            return
        with self._feeder.complete():
            computed = compute_with_directions(self.metric)
        for key, part, direction in computed:
            stem = self._name if key == "value" else f"{self._name}_{key}"
            values = part.flatten().tolist() if hasattr(part, "flatten") else [part]
            if direction is not None and self._scale < 0 and torchmetrics_in(self.metric):
                direction = "min" if direction == "max" else "max"
            for index, value in enumerate(values):
                name = stem if len(values) == 1 else f"{stem}_{index}"
                score = as_scalar(value, name) * self._scale
                metrics[self._key(run.validation_set, name)] = score
                self._offer(name, self._mode or direction, score, run)

    def _key(self, validation_set: str, name: str) -> str:
        return f"{self._prefix}{validation_set}/{name}" if validation_set else self._prefix + name

    def _offer(self, name: str, mode: str | None, score: float, run: Run) -> None:
        which = run.validation_set, name
        if which in self._best and (saved := self._best[which].mode) != mode:
            del self._best[which]
            if mode is not None:
                warn(
                    f"The checkpoint kept the {saved} of {name!r}, but its best is the {mode}. So "
                    f"{self._key(run.validation_set, f'best_{name}')} counts from step {run.step}."
                )
        if mode is not None:
            self._best.setdefault(which, Best(name, mode)).offer(score, run.step)

    def on_checkpoint_save(self, run: Run, checkpoint: dict[Any, Any]) -> None:
        for (within, name), best in self._best.items():
            checkpoint[(within, name) if within else name] = best.state_dict()

    def on_checkpoint_load(self, run: Run, checkpoint: dict[Any, Any]) -> None:
        self._best = {}
        for key, saved in checkpoint.items():
            within, name = key if isinstance(key, tuple) else ("", key)
            best = self._best[within, name] = Best(name, saved["mode"])
            best.load_state_dict(saved)

    def on_fit_end(self, run: Run) -> None:
        for (within, name), best in self._best.items():
            if best.value is not None:
                run.log(self._key(within, f"best_{name}"), best.value)


def check_sets_are_known(callbacks: Iterable[Any], sets: Collection[str]) -> None:
    """A misspelt name would leave its metric out without a word."""
    for callback in callbacks:
        name = callback.validation_set if isinstance(callback, MetricCallback) else None
        if name is not None and sets and name not in sets:
            known = suggest(name, filter(None, sets))
            raise InputError(f"A MetricCallback names the validation set {name!r}. {known}")
