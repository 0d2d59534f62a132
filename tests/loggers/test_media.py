"""Images, texts and histograms reach each tool once a step, as the tool's own reader finds."""

import html
import io
import json
import re
import signal
from functools import cache
from pathlib import Path

import forked
import pytest
from PIL import Image

from onward.errors import OnwardWarning
from onward.loggers import NAMES, Logger, MLflowLogger, TensorBoardLogger

JOB = Path(__file__).with_name("toy_job.py")
TOOLS = ["tensorboard", "mlflow", "wandb"]


def shade(png):
    return Image.open(io.BytesIO(png)).getpixel((0, 0))


def from_tensorboard(folder):
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
    from tensorboard.plugin_util import markdown_to_safe_html
    from tensorboard.util.tensor_util import make_ndarray

    decode = {
        "images": lambda data: shade(data[2]),
        "text": lambda data: shown_text(markdown_to_safe_html(data.item())),
        "histograms": lambda data: data[:, 2].sum(),
    }
    for file in sorted(folder.iterdir()):
        for event in EventFileLoader(str(file)).Load():
            for value in event.summary.value:
                if (plugin := value.metadata.plugin_data.plugin_name) in decode:
                    yield value.tag, event.step, decode[plugin](make_ndarray(value.tensor))


def shown_text(markup):
    inside = re.search(r"<pre[^>]*>(?:<code>)?(.*?)\n?(?:</code>)?</pre>", markup, re.DOTALL)[1]
    assert "<" not in inside
    return html.unescape(inside)


def from_mlflow(read, folder):
    client, [run] = read.mlflow_runs()
    folder.mkdir()
    root = Path(client.download_artifacts(run.info.run_id, "", str(folder)))
    decode = {".png": shade, ".txt": bytes.decode, ".json": lambda b: sum(json.loads(b)["counts"])}
    for path in root.rglob("step-*"):
        name = "/".join(path.relative_to(root).parts[1:-1])
        yield name, int(path.stem[5:]), decode[path.suffix](path.read_bytes())


def from_wandb(read, folder):
    def content(path):
        return next(folder.glob(f"wandb/offline-run-*/files/{path}")).read_bytes()

    history = read.wandb(folder)
    for name in (key.removesuffix("._type") for key in history if key.endswith("._type")):
        for step, counts in history.get(f"{name}.values", ()):
            yield name, step, sum(counts)
        for step, path in history.get(f"{name}.path", ()):
            found = content(path)
            yield name, step, shade(found) if path.endswith(".png") else shown_text(found.decode())


def shown(tool, read, folder):
    if tool == "tensorboard":
        return sorted(from_tensorboard(folder / "tensorboard"))
    return sorted(
        from_mlflow(read, folder / "got") if tool == "mlflow" else from_wandb(read, folder)
    )


def expected(steps):
    """What `log_media` of the toy job logs."""
    return sorted(
        found
        for step in steps
        if step % 2 == 0
        for found in [
            ("samples/a.b", step, step),
            ("note", step, f"# <b>{step}</b>\n```\n*é*"),
            ("weights", step, step),
        ]
    )


@pytest.fixture(scope="module")
def log_media(train):
    return train.__globals__["log_media"]


def test_a_late_arrival_a_kill_and_a_finished_run_started_again(
    tmp_path, train, read, log_media, monkeypatch
):
    run_dir, options = tmp_path / "run", {"summary_freq": 3}  # Some steps have media alone.
    train(run_dir, [], log_media, max_steps=4, **options)
    forked.python(JOB, run_dir, "media", code=-signal.SIGKILL)
    for _ in range(2):
        train(run_dir, [logger() for logger in NAMES.values()], log_media, **options)
    # W&B's reader is a process for each file, so it is asked once.
    monkeypatch.setattr(read, "wandb", cache(read.wandb))
    losses = [step for step, _ in read.log(run_dir)["train/loss"]]
    for tool in TOOLS:
        assert shown(tool, read, run_dir) == expected(range(1, 21)), tool
        assert [step for step, _ in getattr(read, tool)(run_dir)["train/loss"]] == losses, tool


def test_without_a_run_folder_and_with_one_name_for_two_kinds(tmp_path, train, read, log_media):
    def log(run):
        log_media(run)
        if run.step == 3:
            run.log_text("weights", "a text")
            run.log_histogram("empty", [])

    tools = [TensorBoardLogger("tensorboard"), MLflowLogger(), NAMES["wandb"](dir=tmp_path)]
    train(None, tools, log, max_steps=4)
    for tool in TOOLS:
        more = [("weights" if tool == "mlflow" else "weights (text)", 3, "a text")]
        more += [("empty", 3, 0)] * (tool != "wandb")
        assert shown(tool, read, tmp_path) == sorted(expected(range(1, 5)) + more), tool


def test_a_power_cut_between_a_steps_media_and_its_scalars(tmp_path, train, crash, read, log_media):
    train(tmp_path, [TensorBoardLogger()], log_media, max_steps=10)
    [file] = (tmp_path / "tensorboard").iterdir()
    content = file.read_bytes()
    file.write_bytes(content[: content.index(b"train/loss", content.index(b"<b>6</b>"))])
    train(tmp_path, [TensorBoardLogger()], log_media, max_steps=12)
    assert shown("tensorboard", read, tmp_path) == expected(range(1, 13))
    assert [step for step, _ in read.tensorboard(tmp_path)["train/loss"]] == [*range(1, 13)]


def test_an_artifact_store_that_fails_costs_no_metric_and_no_gap(tmp_path, train, read, log_media):
    from mlflow import MlflowClient

    (store := tmp_path / "store").write_text("A file is in the way.")
    MlflowClient().create_experiment(tmp_path.name, str(store))
    with pytest.warns(OnwardWarning, match="MLflowLogger.* failed"):
        train(tmp_path / "run", [MLflowLogger()], log_media, max_steps=6)
    assert read.mlflow(tmp_path / "run") == read.log(tmp_path / "run")
    store.unlink()
    train(tmp_path / "run", [MLflowLogger()], log_media, max_steps=8)
    assert shown("mlflow", read, tmp_path) == expected(range(1, 9))


def test_a_logger_of_ones_own_gets_the_resumed_step_again(tmp_path, train, log_media):
    calls = []

    class Mine(Logger):
        def log(self, step, values):
            calls.append(step)

        def log_media(self, step, media):
            calls.append((step, [(item.kind, item.name) for item in media]))

    train(tmp_path, [], log_media, max_steps=2)
    train(tmp_path, [Mine()], log_media, max_steps=4)
    media = [("histogram", "weights"), ("image", "samples/a.b"), ("text", "note")]
    assert calls == [(2, media), 2, 3, (4, media), 4]
    with pytest.warns(OnwardWarning, match="has the name of a logged number"):
        train(None, [Mine()], lambda run: run.log_text("train/loss", ""), max_steps=1)
