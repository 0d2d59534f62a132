"""The model's predictions at fixed inputs: alone, or beside a reference."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from onward.callbacks.run import Run
from onward.conf import Cadence
from onward.errors import InputError
from onward.physics import checks
from onward.physics.fields import Fields, named_tensors, shaped_like
from onward.physics.output import FORMATS
from onward.physics.recorders.base import Recorder, observing
from onward.physics.terms import ONLY, by_equation, folder_of

Predict = Callable[[Any, Tensor], Any]
_FOLDERS_IN_USE: WeakKeyDictionary[Run, set[tuple[str, str]]] = WeakKeyDictionary()


class Inferencer(Recorder):
    """A callback that writes the model's predictions, every `rec_inference_freq` steps.

    Args:
        inputs: points as [N, d], or any tensor with a row for each example.
        predict: `predict(model, x)` gives a tensor or a dict of them, and may differentiate by
            `x`. By default it is `model(x)`.
        name: it writes to `results/inferencers/<name>/` in the run folder.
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
    """A callback that compares the model with a reference, every `rec_validation_freq` steps and in
    `Trainer.validate()`.

    It logs ‖prediction − truth‖ / ‖truth‖ as `validation/l2_relative_error`, or with a `name` as
    `validation/<name>/l2_relative_error`, and writes to `results/validators/<name>/`. Named fields
    are scored together, and each by itself as `validation/<field>/l2_relative_error`.

    Args:
        inputs: points as [N, d], or any tensor with a row for each example.
        truth: a row for each input, or a dict of such fields, or a function that gives either.
        predict: as for an `Inferencer`.
        options: those of an `Inferencer`, such as `name` and `labels`.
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
        with observing(run) as model:
            metrics.update(self._errors(self._compare(model)))
