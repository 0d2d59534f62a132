"""A training batch, beside the model's predictions for it."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from onward.callbacks.run import Run, data_origin
from onward.conf import Cadence
from onward.data.batching import Batching
from onward.data.feed import open_feed
from onward.data.spec import as_data
from onward.distributed import World
from onward.errors import InputError
from onward.physics.fields import Fields
from onward.physics.output import FORMATS
from onward.physics.recorders.base import Recorder
from onward.step.loss import Loss, LossFn
from onward.torchutil import rng
from onward.torchutil.tree import leaves, to_device


class ConstraintRecorder(Recorder):
    """A callback that writes a training batch, every `rec_constraint_freq` steps.

    It takes the step's first batch, with its targets and the predictions after the step, and writes
    to `results/constraints/`. A `Problem` brings its own.

    Args:
        loss_fn: the Trainer's. It returns `"outputs": (prediction, target)`.
        data: the Trainer's. The first tensor of a batch is recorded as its inputs.
        every: a cadence in place of the config's.
        formats: some of "npz", "vtu" and "png".
    """

    _folder, _cadence_key = "constraints", "rec_constraint_freq"

    def __init__(
        self,
        loss_fn: LossFn,
        data: Any,
        *,
        every: Cadence | None = None,
        formats: Sequence[str] = FORMATS,
    ) -> None:
        super().__init__(every, formats)
        self._loss_fn, self._data = loss_fn, as_data(data)
        if self._data.is_stream:
            raise InputError("A stream can't give a past batch again. Record an indexed dataset.")

    def _record(self, run: Run, model: nn.Module) -> None:
        if run.run_dir is None or not self._formats:
            return
        with rng.preserved(run.device):
            batch = self._batch(run)
        result = Loss("", self._loss_fn, model, run.conf, run.device).call(batch)
        for name, fields in _by_term(batch, result).items():
            values = {"prediction": fields.prediction, "target": fields.target}
            alike = fields.prediction.shape == fields.target.shape
            if alike and fields.target.is_floating_point():
                values["error"] = fields.residual
            self._write(run, name, fields.inputs, values)

    def _batch(self, run: Run) -> Any:
        """A batch is a function of its step, so it can be loaded again at any time."""
        conf = run.conf
        batching = Batching(
            batch_size=conf.batch_size,
            batches=conf.grad_agg_freq,
            world=World(alone=True),
            device=run.device,
            seed=conf.seed,
            workers=0,
            training=True,
            lockstep=False,
            schedule=conf.grad_agg_schedule,
            origin=data_origin(run),
        )
        with closing(open_feed(self._data, batching).steps(run.step - 1, run.step)) as steps:
            return to_device(next(iter(next(steps).load())).batch, run.device)


def _by_term(batch: Any, result: Any) -> Mapping[str, Fields]:
    outputs = result.get("outputs") if isinstance(result, Mapping) else None
    if isinstance(outputs, Mapping) and all(isinstance(v, Fields) for v in outputs.values()):
        return outputs
    inputs = [leaf for _, leaf in leaves(batch) if isinstance(leaf, Tensor)]
    pair = isinstance(outputs, tuple | list) and [*map(torch.is_tensor, outputs)] == [True, True]
    if not (pair and inputs):
        raise InputError(
            "A ConstraintRecorder needs a batch with a tensor in it, and a loss_fn that returns "
            '{"loss": loss, "outputs": (prediction, target)}.'
        )
    return {"default": Fields(inputs[0], *outputs)}  # type: ignore[misc]
