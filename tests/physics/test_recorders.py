import math
import sys

import matplotlib.image
import meshio
import numpy as np
import pytest
import support
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.utils.data import TensorDataset

from onward import StopCriterionConf, Trainer, TrainingConf, TrainState, WeightAverage, setup
from onward.errors import InputError, MissingExtraError
from onward.physics import (
    Box,
    Constraint,
    ConstraintRecorder,
    Inferencer,
    Interval,
    Monitor,
    Problem,
    Validator,
    gradient,
)

X = Interval(-1, 1).grid(20).float()
DATA = TensorDataset(X, 3 * X)
ERROR = "validation/l2_relative_error"


def regression(model, batch):
    prediction = model(batch[0])
    return {"loss": F.mse_loss(prediction, batch[1]), "outputs": (prediction, batch[1])}


def plain(run_dir, recorders, *, loss=regression, stop=None, decay=None, **settings):
    """A Trainer that has nothing to do with physics."""
    conf = TrainingConf(**{"max_steps": 1, "batch_size": 8, **settings})
    setup(conf)
    model = nn.Linear(1, 1)
    average = decay and WeightAverage(model, decay)
    state = TrainState(model, torch.optim.SGD(model.parameters(), lr=0.1), average=average)
    return Trainer(state, loss, DATA, conf, run_dir=run_dir, callbacks=recorders, stop=stop)


def steps(run_dir, folder):
    return [int(path.stem[5:]) for path in sorted(run_dir.glob(f"results/{folder}/*.npz"))]


def load(run_dir, folder, step=1):
    with np.load(run_dir / f"results/{folder}/step-{step:09d}.npz") as file:
        return dict(file)


def test_each_recorder_keeps_its_own_cadence_and_leaves_training_alone(tmp_path):
    recorders = [
        Validator(X, 3 * X, formats=["npz"]),
        Validator(X, 3 * X, name="rare", every=6, formats=["npz"]),
        Inferencer(X, formats=["npz"]),
        Monitor(lambda model: {"slope": model.weight, "noise": torch.rand(())}),
        ConstraintRecorder(regression, DATA, formats=["npz"]),
    ]
    cadences = {"rec_validation_freq": 2, "rec_inference_freq": "epoch", "rec_monitor_freq": 4}
    watched = plain(tmp_path, recorders, max_steps=7, rec_results_freq=5, **cadences)
    watched.fit()
    log = support.read_log(tmp_path)
    assert steps(tmp_path, "validators/default") == [2, 4, 6, 7]
    assert [line["step"] for line in log if ERROR in line] == [2, 4, 6, 7]
    assert [line["step"] for line in log if "validation/rare/l2_relative_error" in line] == [6, 7]
    assert steps(tmp_path, "inferencers/default") == [3, 6, 7]
    assert steps(tmp_path, "constraints/default") == [5, 7]
    slopes = [[line["step"], line["monitor/slope"]] for line in log if "monitor/slope" in line]
    table = np.loadtxt(tmp_path / "results/monitors/slope.csv", delimiter=",", skiprows=1)
    assert table.tolist() == slopes and table[:, 0].tolist() == [4, 7]
    alone = plain(None, [], max_steps=7)
    alone.fit()
    support.assert_same_tensors(watched.state.model.state_dict(), alone.state.model.state_dict())


def test_the_error_is_the_ratio_of_norms_over_all_points_and_validate_gives_it_too(tmp_path):
    trainer = plain(tmp_path, [Validator(X, lambda x: x[:, 0] ** 3, batch_size=3, formats="npz")])
    before = trainer.validate(DATA)[ERROR]
    assert not any(tmp_path.iterdir())
    logged = trainer.fit().metrics[ERROR]
    prediction, truth = trainer.state.model(X).detach().numpy(), X.numpy() ** 3
    assert logged == pytest.approx(np.linalg.norm(prediction - truth) / np.linalg.norm(truth))
    assert trainer.validate(DATA)[ERROR] == logged != before
    saved = load(tmp_path, "validators/default")
    expected = {"inputs": X, "prediction": prediction, "truth": truth, "error": prediction - truth}
    assert saved.keys() == expected.keys()
    for name, values in expected.items():
        assert_allclose(saved[name], values, atol=1e-6)


def test_recorders_see_the_weights_that_validation_sees():
    trainer = plain(None, [Validator(X, 3 * X)], max_steps=5, decay=0.9)
    error = trainer.fit().metrics[ERROR]
    assert error**2 * (3 * X).square().mean() == pytest.approx(
        trainer.validate(DATA)["validation/loss"], rel=1e-5
    )


def test_the_stop_criterion_watches_a_monitor_and_the_last_step_is_recorded(tmp_path):
    recorders = [
        Monitor(lambda model: {"slope": model.weight}, every=2),
        Inferencer(X, formats="npz"),
    ]
    stop = StopCriterionConf(metric="monitor/slope", patience=4, freq=2, strict=True)
    result = plain(tmp_path, recorders, stop=stop, max_steps=100, rec_monitor_freq=2).fit()
    assert (result.reason, result.step) == ("stop_criterion", 6)
    assert steps(tmp_path, "inferencers/default") == [6]


def test_a_finished_run_is_recorded_again_without_training(tmp_path):
    noise = Monitor(lambda model: {"noise": torch.rand(())})
    plain(tmp_path, [noise], max_steps=4).fit()
    weights, (line,) = support.saved_tensors(tmp_path), support.untimed_log(tmp_path)
    table = (tmp_path / "results/monitors/noise.csv").read_bytes()

    def forbidden(model, batch):
        raise AssertionError("it trained")

    slopes = Inferencer(X, lambda model, x: {"u_x": gradient(model(x), x)}, formats="npz")
    again = plain(
        tmp_path, [noise, slopes, Validator(X, X, formats=())], loss=forbidden, max_steps=4
    )
    error = again.fit().metrics[ERROR]
    assert_allclose(
        load(tmp_path, "inferencers/default", 4)["u_x"], again.state.model.weight.item()
    )
    assert support.untimed_log(tmp_path) == [{**line, ERROR: error}]
    assert (tmp_path / "results/monitors/noise.csv").read_bytes() == table
    support.assert_same_tensors(support.saved_tensors(tmp_path), weights)


def test_the_recorded_batch_is_the_one_that_was_trained_on(tmp_path):
    seen = []

    def spy(model, batch):
        seen.append(batch)
        return regression(model, batch)

    trainer = plain(
        tmp_path, [ConstraintRecorder(regression, DATA, formats="npz")], loss=spy, max_steps=5
    )
    trainer.fit()
    saved = load(tmp_path, "constraints/default", 5)
    assert_array_equal([saved["inputs"], saved["target"]], torch.stack(seen[4]))
    assert_array_equal(saved["prediction"], trainer.state.model(seen[4][0]).detach())


def test_a_problem_records_each_constraint_by_name(tmp_path):
    conf, model, seen = TrainingConf(max_steps=2), nn.Linear(1, 1).double(), []

    def slope(model, x):
        seen.append(x.detach())
        return gradient(model(x), x)

    constraints = {
        "slope": Constraint(slope, Interval(0, 1).interior(), target=torch.cos, batch_size=5),
        "ends": Constraint(None, [0, 1], target=[4, 5]),
    }
    state = TrainState(model, torch.optim.SGD(model.parameters()))
    Problem(constraints, conf, formats=["npz"]).trainer(state, run_dir=tmp_path).fit()
    saved = load(tmp_path, "constraints/slope", 2)
    assert_array_equal([saved["inputs"], saved["target"]], torch.stack([seen[1], seen[1].cos()]))
    assert_allclose(saved["prediction"], model.weight.item())
    assert load(tmp_path, "constraints/ends", 2)["target"].tolist() == [[4], [5]]


@pytest.mark.parametrize(
    ("dim", "whole_grid", "cell"),
    [(1, True, "line"), (2, True, "quad"), (3, True, "hexahedron"), (2, False, "vertex")],
)
def test_fields_open_in_meshio_and_as_pictures(tmp_path, dim, whole_grid, cell):
    points = Box([0] * dim, [2] * dim).grid(3)[torch.randperm(3**dim)][0 if whole_grid else 1 :]
    name = 'σ<"$x_$>'  # means something to XML and to matplotlib

    def predict(model, x):
        return {name: x.sum(1), "file": torch.stack([x[:, 0], math.nan * x[:, 0]], 1)}

    plain(tmp_path, [Inferencer(points, predict)]).fit()
    stem = tmp_path / "results/inferencers/default/step-000000001"
    mesh = meshio.read(stem.with_suffix(".vtu"))
    assert_array_equal(mesh.points[:, :dim], points)
    assert_array_equal(mesh.point_data[name], points.sum(1))
    assert_array_equal(mesh.point_data["file"], load(tmp_path, "inferencers/default")["file"])
    corners = mesh.points[mesh.cells_dict[cell]]
    if whole_grid:
        vtk = [
            [0, 0, 0],
            [1, 0, 0],
            [1, 1, 0],
            [0, 1, 0],
            [0, 0, 1],
            [1, 0, 1],
            [1, 1, 1],
            [0, 1, 1],
        ]
        assert (corners - corners[:, :1]).tolist() == [vtk[: 2**dim]] * 2**dim
    if dim < 3:
        assert matplotlib.image.imread(stem.with_suffix(".png")).std() > 0.02
    else:
        assert not stem.with_suffix(".png").exists()


def test_inputs_that_are_no_points_go_to_npz_alone(tmp_path):
    tokens = torch.arange(6).view(3, 2)
    plain(tmp_path, [Inferencer(tokens, lambda model, x: x + 1)]).fit()
    assert [path.suffix for path in tmp_path.glob("results/*/*/*")] == [".npz"]
    assert_array_equal(load(tmp_path, "inferencers/default")["prediction"], tokens + 1)


def test_a_missing_package_shows_before_training(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "meshio", None)
    trainer = plain(tmp_path, [Inferencer(X)])
    with pytest.raises(MissingExtraError, match=r"onward\[physics\]"):
        trainer.fit()
    assert trainer.state.step == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [Validator(X, 0 * X)], "0 everywhere"),
        (lambda: [Validator(X, X[:5])], "5 rows"),
        (lambda: [Validator(X, X.repeat(1, 2))], "same rows and columns"),
        (lambda: [Validator(X, X, lambda model, x: {"a": x, "b": x})], "one tensor"),
        (lambda: [Validator(X, X), Validator(X, -X)], "name="),
        (lambda: [Inferencer(X, name="../up")], "file name"),
        (lambda: [Inferencer(X, formats=["vtk"])], "Did you mean 'vtu'"),
        (lambda: [Inferencer(X, every=0)], "every must be"),
        (lambda: [Inferencer(X, lambda model, x: x.sum())], "row for each"),
        (lambda: [Inferencer(X, lambda model, x: {"inputs": x})], "another name"),
        (lambda: [Monitor(lambda model: 1.0)], "returns a dict"),
        (lambda: [Monitor(lambda model: {"u": model(X)})], "Reduce it"),
        (lambda: [ConstraintRecorder(lambda model, batch: model.bias, DATA)], "outputs"),
        (lambda: [ConstraintRecorder(regression, iter([1]))], "stream"),
    ],
)
def test_bad_recorders_are_refused(tmp_path, make, message):
    with pytest.raises(InputError, match=message):
        plain(tmp_path, make()).fit()
