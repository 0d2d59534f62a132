"""Keeping a problem's adaptive weights: refreshed, logged, checkpointed and written out."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from onward.callbacks.base import Callback
from onward.callbacks.run import Run
from onward.conf import NTKConf
from onward.distributed import World
from onward.errors import InputError, NonFiniteError
from onward.physics import checks
from onward.physics.tables import add_row
from onward.physics.weighting import Weighting, plain_sum
from onward.torchutil.optimizers import by_name


class Balancer(Callback):
    """Applies the weighting rule when it is due. Checkpoints hold this class's name."""

    def __init__(
        self,
        rule: Weighting,
        keys: Callable[[], list[str]],
        residuals: Callable[[nn.Module, int], dict[str, Tensor]],
        conf: NTKConf,
    ) -> None:
        if not callable(rule):
            raise InputError(f"weighting must be a function such as ntk_weights, not {rule!r}.")
        self._rule, self._residuals, self._cadence = rule, residuals, conf.run_freq
        self._keys, self.adapts = keys, rule is not plain_sum
        self._file_name = conf.save_name and checks.plain_name(conf.save_name, "ntk.save_name")
        self.weights = dict.fromkeys(keys(), 1.0)

    def on_fit_start(self, run: Run) -> None:
        earlier = self.weights if run.step else {}
        self.weights = {key: earlier.get(key, 1.0) for key in self._keys()}

    def on_step_end(self, run: Run) -> None:
        if not self.adapts:
            return
        # Not run.due(): a refresh after the last step would set a run that is extended later
        # apart from one that was long from the start.
        cadence = self._cadence
        refresh = run.ends_epoch if isinstance(cadence, str) else run.step % cadence == 0
        if refresh:
            self.weights = World.on_host().on_first(lambda: self._refreshed(run))
        if refresh or run.due(run.conf.summary_freq):
            run.log({f"weights/{name}": weight for name, weight in self.weights.items()})

    def on_checkpoint_save(self, run: Run, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(self.weights)

    def on_checkpoint_load(self, run: Run, checkpoint: dict[str, Any]) -> None:
        if self.adapts:
            self.weights = {name: checkpoint.get(name, 1.0) for name in self.weights}

    def _refreshed(self, run: Run) -> dict[str, float]:
        groups = (g for item in by_name(run.state.optimizer).values() for g in item.param_groups)
        parameters = [p for group in groups for p in group["params"] if p.requires_grad]
        with torch.enable_grad():
            given = self._rule(self._residuals(run.state.model, run.step), parameters)
        if not isinstance(given, Mapping) or given.keys() != self.weights.keys():
            raise InputError(
                f"A weighting rule must return a dict with the keys {[*self.weights]}."
            )
        weights = {name: float(given[name]) for name in self.weights}
        if not all(0 <= weight < math.inf for weight in weights.values()):
            if run.conf.on_nonfinite == "skip":
                return self.weights
            raise NonFiniteError(
                f"After step {run.step} the weighting rule gave {weights}, but weights must be "
                "finite and not negative. Check the constraints' functions and the learning rate."
            )
        if self._file_name and run.run_dir is not None:
            suffix = "" if Path(self._file_name).suffix else ".csv"
            add_row(run.run_dir, self._file_name + suffix, run.step, weights)
        return weights
