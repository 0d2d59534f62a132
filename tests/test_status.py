import json
import math
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import support
import torch

from onward import Callback, Trainer, TrainingConf, TrainState, setup
from onward.errors import InputError, OnwardWarning
from onward.runfolder.folder import Attempt, RunFolder
from onward.status import read_status


def train(run_dir, at=(), **options):
    """`at` maps steps to what should happen in them. The score is best at step 7."""

    class Script(Callback):
        def on_step_end(self, run):
            run.log(score=abs(run.step - 7))
            dict(at).get(run.step, bool)(run)

    options = {"max_steps": 20, "rec_validation_freq": 4, "save_network_freq": 10} | options
    conf = TrainingConf(batch_size=4, summary_freq=1, save_in_background=False, **options)
    setup(conf)
    model, data = torch.nn.Linear(2, 1), torch.randn(16, 2)
    Trainer(
        TrainState(model, torch.optim.SGD(model.parameters(), 0.1)),
        lambda model, batch: model(batch).square().mean(),
        data,
        conf,
        run_dir=run_dir,
        validation=data,
        callbacks=[Script()],
    ).fit()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_running_then_killed_then_finished(tmp_path):
    code = (
        f"import runpy, time; job = runpy.run_path({__file__!r}); "
        "sleep = lambda _: (print('asleep', flush=True), time.sleep(600)); "
        f"job['train']({str(tmp_path)!r}, {{14: sleep}})"
    )
    process = support.start(sys.executable, "-c", code, cwd=Path(__file__).parent)
    try:
        assert "asleep\n" in process.stdout  # Until then the job itself writes.
        support.wait_until(lambda: support.checkpoint_steps(tmp_path), process)
        before = contents(tmp_path)
        live = read_status(tmp_path)
        assert (live.state, live.step, live.max_steps) == ("running", 13, 20)
        assert live.seconds_left > 0
        assert live.attempts[0].pid == process.pid
        assert contents(tmp_path) == before
    finally:
        process.kill()
        process.communicate()

    killed = read_status(tmp_path)
    assert (killed.state, killed.detail, killed.step) == ("interrupted", "killed", 13)
    assert (killed.checkpoints, killed.restarts, killed.seconds_left) == ([10], 0, None)
    assert {key: found["step"] for key, found in killed.last.items()} == {
        "score": 13,
        "train/loss": 13,
        "train/lr": 13,
        "validation/loss": 12,
    }

    train(tmp_path)
    done = read_status(tmp_path)
    assert (done.state, done.step, done.restarts, done.steps_redone) == ("finished", 20, 1, 3)
    assert done.last["train/loss"]["value"] == support.read_log(tmp_path)[-1]["train/loss"]
    assert done.record["iterations"] == 20
    assert "work redone  3 steps" in str(done)


@pytest.mark.parametrize(
    ("action", "raised", "headline"),
    [
        (lambda run: run.stop(), None, "stopped early at step 13 of 20 (callback)"),
        (
            lambda _: signal.raise_signal(signal.SIGTERM),
            SystemExit,
            "interrupted at step 13 of 20 (SIGTERM)",
        ),
        (lambda _: {}["x"], KeyError, "failed at step 13 of 20 (KeyError: 'x')"),
    ],
)
def test_the_other_endings(action, raised, headline, tmp_path):
    if raised:
        with pytest.raises(raised):
            train(tmp_path, {13: action})
    else:
        train(tmp_path, {13: action})
    assert str(read_status(tmp_path)).splitlines()[0] == f"{tmp_path}: {headline}"


def test_starting_a_finished_run_again_is_no_restart(tmp_path):
    train(tmp_path, best_metric="score")
    train(tmp_path, best_metric="score")
    status = read_status(tmp_path)
    assert (status.state, status.restarts) == ("finished", 0)
    assert status.best == {"metric": "score", "value": 0, "step": 7}
    assert status.checkpoints == support.checkpoint_steps(tmp_path)


def test_time_adds_up_and_no_lost_step_counts_twice(tmp_path):
    folder = RunFolder(tmp_path)
    # The second start loses 100 to 130. The third goes back behind the second's own start.
    for first, last in [(0, 130), (100, 160), (50, 210)]:
        steps = last - first
        spent = {"steps": 0.75 * steps, "data": 0.25 * steps, "validation": 2, "saving": 1}
        attempt = Attempt(first, last, 210, 1, "cpu", "finished", seconds=spent)
        attempt.started, attempt.updated = 1000, 1000 + steps + 8
        folder.add_attempt(replace(attempt)).path.write_text(json.dumps(vars(attempt)))
    status = read_status(tmp_path)
    assert status.steps_redone == status.seconds_redone == 130 + 60 + 160 - 210
    assert status.seconds == {
        "steps": 262.5,
        "data": 87.5,
        "validation": 6,
        "saving": 3,
        "other": 15,
    }


def test_the_command_prints_strict_json_and_loads_no_torch(tmp_path):
    train(tmp_path, {20: lambda run: run.log({"bad\x1b[2J": math.inf})})
    output = support.run(sys.executable, "-X", "importtime", "-m", "onward", "status", tmp_path)
    assert "onward.status" in output and " torch\n" not in output and " numpy\n" not in output
    assert "finished at step 20 of 20" in output
    assert "\x1b" not in output and r"bad\x1b[2J" in output
    found = json.loads(support.onward("status", tmp_path, "--json"), parse_constant=pytest.fail)
    assert (found["state"], found["step"], found["checkpoints"]) == ("finished", 20, [10, 20])
    assert found["last"]["bad\x1b[2J"] == {"value": None, "step": 20}


def test_only_the_end_of_a_long_log_is_read(tmp_path):
    train(tmp_path)
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.writelines(f'{{"step": {step}, "x": 1.5}}\n' for step in range(21, 30_001))
    assert read_status(tmp_path).last == {"x": {"value": 1.5, "step": 30_000}}


def test_a_damaged_folder_still_has_a_status(tmp_path):
    train(tmp_path, best_metric="score")
    with (tmp_path / "metrics.jsonl").open("ab") as log:
        log.write(b'\0\0\n[1]\n{"step": 20, "note": "text", "x": NaN}\r\n{"step": 21, "sco')
    (support.checkpoint_path(tmp_path) / "manifest.json").write_text("{")
    status = read_status(tmp_path)
    assert (status.step, status.best["step"], status.last["x"]["value"]) == (20, 7, None)
    assert "note" not in status.last
    shutil.rmtree(tmp_path / "attempts")
    assert "unknown at step 20" in str(read_status(tmp_path))


def test_a_run_that_starts_over_has_redone_everything(tmp_path):
    train(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.warns(OnwardWarning, match="start again"):
        train(tmp_path)
    assert read_status(tmp_path).steps_redone == 20


def test_a_wrong_path_points_to_the_right_one(tmp_path):
    train(tmp_path / "a", max_steps=1)
    for path in (tmp_path, support.checkpoint_path(tmp_path / "a"), tmp_path / "a/metrics.jsonl"):
        with pytest.raises(InputError, match="is no run folder") as error:
            read_status(path)
        assert str(error.value).endswith(f"Did you mean {tmp_path / 'a'}?")
    with pytest.raises(InputError, match="doesn't exist"):
        read_status(tmp_path / "b")
    assert [*tmp_path.iterdir()] == [tmp_path / "a"]
