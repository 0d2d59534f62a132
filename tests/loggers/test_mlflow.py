import os
import socket
import sqlite3
from contextlib import closing

import pytest

from onward.errors import OnwardWarning
from onward.loggers import MLflowLogger


def test_the_run_has_its_name_config_and_outcome(tmp_path, train, crash, read):
    crash(tmp_path / "mine", [MLflowLogger(tags={"team": "a"})], 14)
    _, [run] = read.mlflow_runs()
    assert (run.info.run_name, run.info.status, run.data.tags["team"]) == ("mine", "FAILED", "a")

    during = set()

    def look(run):
        if run.step == 11:
            during.add(read.mlflow_runs()[1][0].info.status)

    train(tmp_path / "mine", [MLflowLogger()], look, max_steps=22)
    _, [run] = read.mlflow_runs()
    assert (during, run.info.status) == ({"RUNNING"}, "FINISHED")
    assert run.data.params["training.max_steps"] == "20"
    assert run.data.tags["changed.training.max_steps"] == "22"


def test_the_experiments_id_may_come_from_the_environment(tmp_path, train, monkeypatch):
    from mlflow import MlflowClient

    client, name = MlflowClient(), tmp_path.name
    by_id, other = (client.create_experiment(each) for each in (name, f"{name}-other"))
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", by_id)

    def log(run_name, **options):
        train(None, [MLflowLogger(name=run_name, **options)], max_steps=1)

    log("both agree")
    log("argument", experiment=f"{name}-other")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", f"{name}-other")
    with pytest.warns(OnwardWarning, match="MLFLOW_EXPERIMENT_ID.* but MLFLOW_EXPERIMENT_NAME"):
        log("they differ")
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    log("id alone")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "987654")
    with pytest.warns(OnwardWarning, match="987654"):
        log("no such id")

    found = [{run.info.run_name for run in client.search_runs([each])} for each in (by_id, other)]
    assert found == [{"both agree", "id alone"}, {"argument"}]


def test_names_that_mlflow_refuses_arrive_and_stay_apart(tmp_path, train, read):
    names = ["a(b)", "a[b]", "../x", "a//b", "/", ".", "", "x" * 300, "x" * 301, "größe/ok"]
    values = {name: float(number) for number, name in enumerate(names, 100)}
    train(tmp_path / "run", [MLflowLogger()], lambda run: run.log(values), max_steps=1)
    found = read.mlflow(tmp_path / "run")
    assert {*values.values()} <= {value for [(_, value)] in found.values()}
    assert "größe/ok" in found


def test_an_outage_leaves_no_gap(tmp_path, tools_home, train, read):
    def outage(run):
        with closing(sqlite3.connect(tools_home / "mlflow.db")) as database:
            if run.step == 1:
                database.execute(
                    "CREATE TRIGGER outage BEFORE INSERT ON metrics "
                    "BEGIN SELECT RAISE(ABORT, 'out of order'); END"
                )
            elif run.step == 15:
                database.execute("DROP TRIGGER outage")

    with pytest.warns(OnwardWarning, match="MLflowLogger.log failed"):
        train(tmp_path / "run", [MLflowLogger()], outage)
    assert read.mlflow(tmp_path / "run") == read.log(tmp_path / "run")


def test_a_server_that_is_down_costs_a_warning(train):
    environment = dict(os.environ)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        logger = MLflowLogger(f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.warns(OnwardWarning, match="MLflowLogger.start failed"):
            assert train(None, [logger]).step == 20
    assert not [name for name in os.environ.keys() - environment if "MLFLOW_HTTP" in name]


def test_redone_steps_that_differ_warn_and_deleting_the_run_mends_it(tmp_path, train, crash, read):
    run_dir = tmp_path / "run"
    crash(run_dir, [MLflowLogger()], 14)
    with pytest.warns(OnwardWarning, match="MLflow keeps .* from before the restart"):
        train(run_dir, [MLflowLogger()], grad_clip_max_norm=1e-3)
    client, [run] = read.mlflow_runs()
    client.delete_run(run.info.run_id)
    train(run_dir, [MLflowLogger()], grad_clip_max_norm=1e-3)
    assert read.mlflow(run_dir) == read.log(run_dir)


def test_starting_from_0_again_is_the_same_run_unless_the_config_changed(tmp_path, crash, read):
    for _ in range(2):
        crash(tmp_path / "run", [MLflowLogger()], 5)
    assert read.mlflow(tmp_path / "run") == read.log(tmp_path / "run")
    crash(tmp_path / "run", [MLflowLogger()], 5, summary_freq=2)
    assert [run.data.params["training.summary_freq"] for run in read.mlflow_runs()[1]] == ["1", "2"]
