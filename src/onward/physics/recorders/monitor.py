"""Scalars that are measured on the model."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn

from onward.callbacks.run import Run
from onward.conf import Cadence
from onward.distributed import World
from onward.errors import InputError
from onward.metrics.scalars import as_scalar
from onward.physics import checks
from onward.physics.recorders.base import Recorder
from onward.physics.tables import add_row


class Monitor(Recorder):
    """A callback that follows scalars of the model, every `rec_monitor_freq` steps.

    It logs each as `monitor/<key>`, and writes its history to `results/monitors/<key>.csv`.

    Args:
        measure: `measure(model)` returns a dict of scalars, and may take derivatives.
        every: a cadence in place of the config's.
    """

    _folder, _cadence_key = "monitors", "rec_monitor_freq"

    def __init__(
        self, measure: Callable[[Any], Mapping[str, Any]], *, every: Cadence | None = None
    ) -> None:
        super().__init__(every, ())
        if not callable(measure):
            raise InputError(f"measure must be a function of the model, not {measure!r:.80}.")
        self._measure = measure

    def _record(self, run: Run, model: nn.Module) -> None:
        measured = self._measure(model)
        if not isinstance(measured, Mapping):
            raise InputError('A Monitor\'s function returns a dict, such as {"energy": value}.')
        for key, scalar in measured.items():
            name = checks.plain_name(key, "A monitored value's name")
            value = float(as_scalar(scalar, f"The monitored value {name!r}"))
            run.log(f"monitor/{name}", value)
            if run.run_dir is not None:
                add = partial(add_row, run.run_dir, f"{self._folder}/{name}.csv", run.step)
                World.on_host().on_first(partial(add, {name: value}))
