"""Which of a metric's values MetricCallback calls its best."""

import pytest
import torch
import torchmetrics as tm
import toy
from torchmetrics import wrappers

from onward.callbacks import MetricCallback
from onward.errors import OnwardWarning
from onward.metrics import MeanAbsoluteError


def trainer_of(callback, steps=3, run_dir=None):
    """Its errors are 1, 2 and 3, so every score is at its best after the first step."""

    def loss_fn(model, x):
        return {"loss": model(1), "outputs": (x + model.weight, x)}

    data = torch.arange(16.0).view(8, 2)
    options = {"validation": data, "callbacks": [callback], "run_dir": run_dir}
    return toy.dial(data, loss_fn, max_steps=steps, rec_validation_freq=1, options=options)


def r2(**options):
    return tm.R2Score(**options)


def each_column():
    return wrappers.ClasswiseWrapper(r2(multioutput="raw_values"))


def both(**options):
    return tm.MetricCollection({"fit": each_column(), "error": tm.MeanAbsoluteError()}, **options)


KNOWN = {
    "onward": MeanAbsoluteError,
    "high": r2,
    "low": tm.MeanAbsoluteError,
    "classwise": each_column,
    "multioutput": lambda: wrappers.MultioutputWrapper(r2(), 2),
    "running": lambda: wrappers.Running(r2()),
    "transformed": lambda: wrappers.LambdaInputTransformer(r2(), lambda x: x),
    "collection": both,
    "renamed": lambda: both(prefix="a_", postfix="_z"),
    "nested": lambda: tm.MetricCollection(
        [both(prefix="a_"), tm.MetricCollection(r2(), prefix="b_")]
    ),
}


@pytest.mark.parametrize("scale", [1, -1])
@pytest.mark.parametrize("name", KNOWN)
def test_the_best_is_found_through_wrappers_and_collections(name, scale):
    first, last = (
        trainer_of(MetricCallback(KNOWN[name](), "m", prefix="", scale=scale), steps).fit().metrics
        for steps in (1, 3)
    )
    keys = [key for key in first if key.startswith("m")]
    best = last if (name, scale) == ("onward", -1) else first  # "min" is for the logged value.
    assert keys and all(first[key] != last[key] for key in keys)
    assert [last[f"best_{key}"] for key in keys] == [best[key] for key in keys]


def test_where_the_direction_is_unknown_there_is_no_best_without_a_mode():
    def best(metric, **options):
        metrics = trainer_of(MetricCallback(metric, "m", **options)).fit().metrics
        return {key[16:]: value for key, value in metrics.items() if "/best_" in key}

    assert best(1 - r2()) == best(tm.MeanMetric()) == {}
    assert best(-tm.MeanAbsoluteError(), mode="max") == {"m": -1}
    assert best(wrappers.BootStrapper(tm.MeanAbsoluteError())) == {"m_mean": 1}
    assert best(tm.MetricCollection({"a": 2 * r2(), "b": tm.MeanAbsoluteError()})) == {"m_b": 1}


def test_a_saved_best_of_the_other_direction_is_dropped(tmp_path):
    trainer_of(MetricCallback(MeanAbsoluteError(), "m", mode="max"), 2, tmp_path).fit()
    with pytest.warns(OnwardWarning, match="best_m counts from step 3"):
        result = trainer_of(MetricCallback(MeanAbsoluteError(), "m"), 4, tmp_path).fit()
    assert result.metrics["validation/best_m"] == 3
