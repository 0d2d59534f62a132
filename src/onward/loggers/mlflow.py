"""The log as a run in MLflow."""

import math
import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_64_hexdigest

from onward.errors import InputError, needs_extra, warn
from onward.files import remove, replace_file
from onward.loggers.base import Logger
from onward.loggers.source import Source
from onward.runfolder.media import Media, media_path

if TYPE_CHECKING:
    from onward.callbacks.run import Run

_ID_TAG, _MEDIA_TAG = "onward.id", "onward.media_step"
_BATCH = 1000
_MAX_NAME, _MAX_VALUE = 230, 6000
_STATUS = {"finished": "FINISHED", "stopped early": "FINISHED", "failed": "FAILED"}
# MLflow's own defaults would stall the training for minutes when its server is down.
_TIMEOUTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}
# The time from one request to the next, as a multiple of the time that the first took.
_SPACING = 20


class MLflowLogger(Logger):
    """Copies the log to a run in MLflow: values as metrics, the config as parameters, and media as
    artifacts.

    It needs the `mlflow` extra. A resume goes on with the same run there.

    Args:
        tracking_uri: by default MLflow's own: MLFLOW_TRACKING_URI, or else ./mlflow.db.
        experiment: its name. By default MLFLOW_EXPERIMENT_NAME or MLFLOW_EXPERIMENT_ID says
            which, or else it is "onward".
        name: the run's name, by default that of the run folder.
        tags: further tags for the run.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        *,
        experiment: str | None = None,
        name: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        with needs_extra("mlflow"):
            import mlflow

            if (tracking_uri or mlflow.get_tracking_uri()).startswith("sqlite:"):
                import alembic  # noqa: F401
        self._uri, self._name, self._tags = tracking_uri, name, dict(tags or {})
        self._experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        self._experiment_id = None if experiment else os.environ.get("MLFLOW_EXPERIMENT_ID")
        self._run_id: str | None = None

    def start(self, run: "Run") -> None:
        from mlflow import MlflowClient

        self._source = Source(run)
        self._pending: list[Any] = []
        self._next_request, self._warned = 0.0, False
        self._outbox = _Outbox()
        with _short_timeouts():
            self._client = MlflowClient(self._uri)
            found = self._find_or_create()
            self._run_id = found.info.run_id
            self._client.update_run(found.info.run_id, status="RUNNING")
            self._log_settings(found.data.params)
        self._newest = {metric.key: metric for metric in found.data.to_proto().metrics}
        # Requests go in order, so only the newest step that arrived can be incomplete.
        held = max((metric.step for metric in self._newest.values()), default=0) - 1
        for step, values in self._source.lines_after(held):
            self._queue(step, values)
            if len(self._pending) >= _BATCH:
                self._send()
        self._send()
        # These go later, so that an artifact store which fails doesn't cost the metrics too.
        for step, media in self._source.media_after(int(found.data.tags.get(_MEDIA_TAG, -1))):
            self._outbox.add(step, media)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._queue(step, values)
        self._send_if_due()

    def log_media(self, step: int, media: Sequence[Media]) -> None:
        self._outbox.add(step, media)
        self._send_if_due()

    def _send_if_due(self) -> None:
        # Not on a thread: the client's retries draw from `random`, which a step may be using.
        if (started := time.monotonic()) >= self._next_request:
            try:
                self._send()
                self._send_media()
            finally:
                self._next_request = started + _SPACING * (time.monotonic() - started)

    def close(self) -> None:
        if (run_id := self._run_id) is None:
            return
        try:
            self._send()
            with _short_timeouts():
                self._client.set_terminated(run_id, _STATUS.get(self._source.outcome(), "KILLED"))
            self._send_media()
        finally:
            self._run_id = None
            self._outbox.clear()

    def _find_or_create(self) -> Any:
        experiment_id, identity = self._find_experiment(), self._source.identity()[1]
        if found := self._client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{identity}'"):
            return found[0]
        tags = {**self._tags, _ID_TAG: identity}
        name = self._name or self._source.name
        return self._client.create_run(experiment_id, tags=tags, run_name=name)

    def _find_experiment(self) -> str:
        """Its id. As in MLflow, only a name can create one, and the two variables must agree."""
        from mlflow.exceptions import MlflowException

        client = self._client
        if self._experiment_id:
            actual = client.get_experiment(self._experiment_id).name
            if self._experiment and self._experiment != actual:
                raise InputError(
                    f"MLFLOW_EXPERIMENT_ID={self._experiment_id} is the experiment {actual!r}, but "
                    f"MLFLOW_EXPERIMENT_NAME is {self._experiment!r}. Unset one of them."
                )
            return self._experiment_id
        name = self._experiment or "onward"
        if client.get_experiment_by_name(name) is None:
            try:
                client.create_experiment(name)
            except MlflowException as error:  # The jobs of a sweep start together.
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        experiment: Any = client.get_experiment_by_name(name)
        return str(experiment.experiment_id)

    def _log_settings(self, held: Mapping[str, str]) -> None:
        from mlflow.entities import Param, RunTag

        settings = {_name(k): str(v)[:_MAX_VALUE] for k, v in self._source.settings().items()}
        # A parameter can't be changed, so what a resume changes becomes a tag.
        params = [Param(key, value) for key, value in settings.items() if key not in held]
        tags = [RunTag(f"changed.{k}", v) for k, v in settings.items() if held.get(k, v) != v]
        assert self._run_id is not None
        self._client.log_batch(self._run_id, params=params, tags=tags)

    def _queue(self, step: int, values: Mapping[str, float]) -> None:
        """MLflow can't forget a step, so one that is redone after a kill isn't sent again."""
        from mlflow.entities import Metric

        now = round(1000 * time.time())
        for key, value in values.items():
            newest = self._newest.get(name := _name(key))
            if newest is None or step > newest.step:
                self._pending.append(Metric(name, float(value), now, step))
            elif step == newest.step and not self._warned and _differs(key, newest.value, value):
                self._warned = True
                warn(
                    f"{key} is now {value:.6g} at step {step}, but MLflow keeps {newest.value:.6g} "
                    "from before the restart, as it can't replace steps. For a true copy, delete "
                    "the run in MLflow: the next start sends the whole log."
                )

    def _send(self) -> None:
        """What fails to go stays queued, so an outage leaves no gap."""
        assert self._run_id is not None
        with _short_timeouts():
            while self._pending:
                self._client.log_batch(self._run_id, self._pending[:_BATCH], synchronous=True)
                del self._pending[:_BATCH]

    def _send_media(self) -> None:
        """A file that goes again replaces itself, so the tag only has to prevent gaps."""
        assert self._run_id is not None
        if (folder := self._outbox.folder) is not None:
            with _short_timeouts():
                self._client.log_artifacts(self._run_id, str(folder))
                self._client.set_tag(self._run_id, _MEDIA_TAG, self._outbox.step, synchronous=True)
            self._outbox.clear()


class _Outbox:
    """The media that are yet to be sent. They wait on disk, since an outage may be long."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        self.step = -1

    def add(self, step: int, media: Sequence[Media]) -> None:
        self.folder = self.folder or Path(tempfile.mkdtemp(prefix="onward-mlflow-"))
        for item in media:
            path = media_path(self.folder, step, item.kind, _name(item.name))
            replace_file(path, [item.content], flush=False)
        self.step = step

    def clear(self) -> None:
        folder, self.folder = self.folder, None
        if folder is not None:
            remove(folder)


def _differs(key: str, held: float, value: float) -> bool:
    comparable = math.isfinite(held + value) and not key.startswith("performance/")
    return comparable and not math.isclose(held, value, rel_tol=1e-3)


def _name(key: str) -> str:
    """A name that MLflow accepts. One that had to change gets a hash, so that no two collide."""
    parts = re.sub(r"[^\w./ -]", "_", key)[: _MAX_NAME - 10].split("/")
    name = "/".join(re.sub(r"^(\.\.|\.$|$)", "_", part) for part in parts)
    digest = xxh3_64_hexdigest(key.encode(errors="backslashreplace"))
    return key if name == key else f"{name}-{digest[:6]}"


@contextmanager
def _short_timeouts() -> Iterator[None]:
    """The client takes these from the environment only. The user's own values win."""
    added = {name: value for name, value in _TIMEOUTS.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
