"""Recorders: callbacks that look at the model now and then. They work with any Trainer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from onward.callbacks.base import Callback
from onward.callbacks.run import Run, data_origin
from onward.checkpoint.naming import step_name
from onward.conf import Cadence
from onward.data.batching import Batching
from onward.data.feed import open_feed
from onward.data.spec import as_data
from onward.distributed import World
from onward.errors import InputError
from onward.metrics.scalars import as_scalar
from onward.physics import checks
from onward.physics.fields import Fields, named_tensors, shaped_like
from onward.physics.output import FORMATS, check_formats, require_writers, write_fields
from onward.physics.tables import add_row
from onward.physics.terms import ONLY, by_equation, folder_of
from onward.runfolder.folder import RunFolder
from onward.state.scoring import scoring
from onward.step.loss import Loss, LossFn
from onward.torchutil import rng
from onward.torchutil.modules import without_replica_wrapper
from onward.torchutil.tree import leaves, to_device

Predict = Callable[[Any, Tensor], Any]
_SEED_PLACE = 1000  # among the hooks' seeds, and beyond those of the hooks themselves
_FOLDERS_IN_USE: WeakKeyDictionary[Run, set[tuple[str, str]]] = WeakKeyDictionary()


class _Recorder(Callback, ABC):
    """Every rank evaluates the whole record, so it is the same on any number; rank 0 writes."""

    _folder: str
    _cadence_key: str

    def __init__(
        self, every: Cadence | None, formats: Sequence[str], labels: Sequence[str] = ()
    ) -> None:
        self._every = every if every in (None, "epoch") else checks.whole(every, "every")
        self._formats, self._labels = check_formats(formats), labels
        self._recorded_step: int | None = None

    @abstractmethod
    def _record(self, run: Run, model: nn.Module) -> None: ...

    def on_fit_start(self, run: Run) -> None:
        self._recorded_step = None
        if run.run_dir is not None:
            require_writers(self._formats)

    def on_step_end(self, run: Run) -> None:
        if run.due(self._every or getattr(run.conf, self._cadence_key)):
            self._record_once(run)

    def on_fit_end(self, run: Run) -> None:
        """For a run that stopped early, and for a finished one that is started again."""
        self._record_once(run)

    def _record_once(self, run: Run) -> None:
        if self._recorded_step != run.step:
            self._recorded_step = run.step
            with _observing(run) as model:
                self._record(run, model)

    def _write(self, run: Run, name: str, inputs: Tensor, values: Mapping[str, Tensor]) -> None:
        if run.run_dir is not None:
            stem = RunFolder(run.run_dir).results / self._folder / name / step_name(run.step)
            World.on_host().on_first(
                lambda: write_fields(stem, inputs, values, self._formats, self._labels)
            )


@contextmanager
def _observing(run: Run) -> Iterator[nn.Module]:
    """The model as validation sees it, but with autograd, and seeded alike from any hook."""
    state = run.state
    with ExitStack() as stack:
        stack.enter_context(rng.preserved(run.device))
        rng.seed_all(rng.derive(run.conf.seed, rng.Purpose.HOOK, run.step, _SEED_PLACE), run.device)
        stack.enter_context(scoring(state))
        stack.enter_context(torch.enable_grad())
        yield without_replica_wrapper(state.model)


class Inferencer(_Recorder):
    """Writes predictions to `results/inferencers/<name>/`, every `rec_inference_freq` steps.

    Args:
        inputs: points as [N, d], or any tensor with a row for each example.
        predict: `predict(model, x)` gives a tensor or a dict of them, and may differentiate by
            `x`. By default it is `model(x)`.
        every: a cadence in place of the config's.
        batch_size: the most inputs that one pass sees.
        formats: some of "npz", "vtu" and "png".
        labels: the names of a picture's axes.
    """

    _folder, _cadence_key = "inferencers", "rec_inference_freq"

    def __init__(
        self,
        inputs: Any,
        predict: Predict | None = None,
        *,
        name: str = "default",
        every: Cadence | None = None,
        batch_size: int = 4096,
        formats: Sequence[str] = FORMATS,
        labels: Sequence[str] = (),
    ) -> None:
        super().__init__(every, formats, labels)
        if predict is not None and not callable(predict):
            raise InputError(f"predict must be a function of (model, x), not {predict!r:.80}.")
        self._inputs = checks.rows(inputs, "inputs")
        self._predict = predict or (lambda model, x: model(x))
        self._name = checks.plain_name(name, "A recorder's name")
        self._batch_size = checks.whole(batch_size, "batch_size")

    def on_fit_start(self, run: Run) -> None:
        super().on_fit_start(run)
        taken = _FOLDERS_IN_USE.setdefault(run, set())
        if (self._folder, self._name) in taken:
            raise InputError(
                f"Two {self._folder} are called {self._name!r}, and one would overwrite the other. "
                "Give each its own name=..."
            )
        taken.add((self._folder, self._name))

    def _predictions(self, model: nn.Module) -> dict[str, Tensor]:
        parts = []
        for chunk in self._inputs.split(self._batch_size):
            x = checks.for_model(chunk, model).detach().requires_grad_(chunk.is_floating_point())
            parts.append(named_tensors(self._predict(model, x), "prediction"))
        return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}

    def _record(self, run: Run, model: nn.Module) -> None:
        if run.run_dir is not None:
            self._write(run, self._name, self._inputs, self._predictions(model))


class Validator(Inferencer):
    """Compares with a reference every `rec_validation_freq` steps, and in `Trainer.validate()`.

    It logs ‖prediction − truth‖ / ‖truth‖ as `validation/l2_relative_error`, or with a `name` as
    `validation/<name>/l2_relative_error`, and writes to `results/validators/<name>/`. Named fields
    are scored together, and each by itself as `validation/<field>/l2_relative_error`.

    Args:
        truth: a row for each input, or a dict of such fields, or a function that gives either.
        predict: as for an Inferencer. So are the `options`.
    """

    _folder, _cadence_key = "validators", "rec_validation_freq"

    def __init__(
        self, inputs: Any, truth: Any, predict: Predict | None = None, **options: Any
    ) -> None:
        super().__init__(inputs, predict, **options)
        given = by_equation(truth(self._inputs) if callable(truth) else truth)
        self._truths = {}
        for field, values in given.items():
            what = "truth" if field == ONLY else f"truth[{field!r}]"
            self._truths[field] = rows = checks.rows(values, what)
            if len(rows) != len(self._inputs):
                raise InputError(f"{what} has {len(rows)} rows, for {len(self._inputs)} inputs.")
            if not rows.any():
                raise InputError(f"The {what} is 0 everywhere, so no error is relative to it.")

    def _compare(self, model: nn.Module) -> dict[str, Fields]:
        predictions = self._predictions(model)
        if len(predictions) == len(self._truths) == 1 and (
            ONLY in self._truths or "prediction" in predictions
        ):
            predictions = dict(zip(self._truths, predictions.values(), strict=True))
        if not self._truths.keys() <= predictions.keys():
            truths = "one tensor" if ONLY in self._truths else f"the fields {[*self._truths]}"
            raise InputError(
                f"The truth is {truths}, but the model or predict gives {[*predictions]}. To score "
                "several fields, give both as dicts with the same names."
            )
        found = {field: predictions[field].double() for field in self._truths}
        return {
            field: Fields(self._inputs, prediction, shaped_like(prediction, self._truths[field]))
            for field, prediction in found.items()
        }

    def _errors(self, compared: Mapping[str, Fields]) -> dict[str, float]:
        scope = "validation/" if self._name == "default" else f"validation/{self._name}/"
        groups = {f"{field}/": [each] for field, each in compared.items() if field != ONLY}
        errors = {}
        for group, members in {"": [*compared.values()], **groups}.items():
            error = torch.cat([fields.residual.flatten() for fields in members])
            truth = torch.cat([fields.target.flatten() for fields in members])
            errors[f"{scope}{group}l2_relative_error"] = float(error.norm() / truth.norm())
        return errors

    def _record(self, run: Run, model: nn.Module) -> None:
        compared = self._compare(model)
        run.log(self._errors(compared))
        for field, each in compared.items():
            values = {"prediction": each.prediction, "truth": each.target, "error": each.residual}
            self._write(run, folder_of(self._name, field), self._inputs, values)

    def on_validation_end(self, run: Run, metrics: dict[str, float]) -> None:
        with _observing(run) as model:
            metrics.update(self._errors(self._compare(model)))


class Monitor(_Recorder):
    """Logs the scalars in the dict that `measure(model)` returns as `monitor/<key>`, every
    `rec_monitor_freq` steps, and writes each one's history to `results/monitors/<key>.csv`."""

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


class ConstraintRecorder(_Recorder):
    """Writes the first batch of a training step, with targets and the predictions after the step,
    to `results/constraints/`, every `rec_constraint_freq` steps. A Problem brings its own.

    Args:
        loss_fn: the Trainer's. It returns `"outputs": (prediction, target)`.
        data: the Trainer's. The first tensor of a batch is recorded as its inputs.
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
