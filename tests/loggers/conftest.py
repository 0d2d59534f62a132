"""The toy job, and each tool's own reader. A reader returns {key: [(step, value), ...]}."""

import csv
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import support

JOB = Path(__file__).with_name("toy_job.py")


@pytest.fixture(scope="session")
def tools_home(tmp_path_factory):
    """Shared, because MLflow takes seconds to lay out a database."""
    return tmp_path_factory.mktemp("tools")


@pytest.fixture(autouse=True)
def local_tools(tools_home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tools_home}/mlflow.db")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    monkeypatch.delenv("MLFLOW_EXPERIMENT_ID", raising=False)
    monkeypatch.delenv("WANDB_DIR", raising=False)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tools_home))
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


@pytest.fixture(scope="session")
def train():
    return runpy.run_path(str(JOB))["train"]


@pytest.fixture
def crash(train):
    """Train until an error in the given step."""

    def crash(run_dir, loggers, step, **options):
        with pytest.raises(ZeroDivisionError):
            train(run_dir, loggers, lambda run: 1 / (run.step - step), **options)

    return crash


@pytest.fixture
def read():
    return Readers


def by_key(lines):
    series = {}
    for step, values in lines:
        for key, value in values.items():
            series.setdefault(key, []).append((step, value))
    return series


class Readers:
    @staticmethod
    def log(run_dir):
        return by_key((line.pop("step"), line) for line in support.read_log(run_dir))

    @staticmethod
    def csv(run_dir):
        with (run_dir / "metrics.csv").open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        return by_key(
            (int(row.pop("step")), {key: float(cell) for key, cell in row.items() if cell != ""})
            for row in rows
        )

    @staticmethod
    def tensorboard(run_dir):
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        # Event by event: this reader hides no step that was written twice.
        return by_key(
            (event.step, {value.tag: value.simple_value for value in event.summary.value})
            for file in sorted((run_dir / "tensorboard").iterdir())
            for event in LegacyEventFileLoader(str(file)).Load()
        )

    @staticmethod
    def mlflow_runs():
        from mlflow import MlflowClient

        client = MlflowClient()
        experiment = client.get_experiment_by_name(os.environ["MLFLOW_EXPERIMENT_NAME"])
        return client, client.search_runs([experiment.experiment_id], order_by=["start_time"])

    @staticmethod
    def mlflow(run_dir):
        client, [run] = Readers.mlflow_runs()
        return {
            key: sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, key))
            for key in run.data.metrics
        }

    @staticmethod
    def wandb_records(run_dir):
        files = sorted(run_dir.glob("wandb/offline-run-*/*.wandb"))
        assert len({file.name for file in files}) == 1, "there is more than one run id"
        reader = [sys.executable, "-m", "wandb", "leet", "inspect", "--json"]
        # The exit status is ignored: a file that a kill has torn is read as far as it goes.
        done = [subprocess.run([*reader, file], capture_output=True) for file in files]
        return [json.loads(line) for result in done for line in result.stdout.splitlines()]

    @staticmethod
    def wandb(run_dir):
        records = Readers.wandb_records(run_dir)
        rows = [record["history"]["item"] for record in records if record["type"] == "history"]
        return by_key(
            (row["_step"], {key: value for key, value in row.items() if not key.startswith("_")})
            for row in rows
        )
