"""A start erases only what a kill explains, and what the resume then makes again."""

import codecs
import json
import os
import shutil
import threading
import tracemalloc

import pytest
import support

from onward import Callback
from onward.errors import CheckpointError, OnwardWarning
from onward.loggers import CSVLogger, TensorBoardLogger
from onward.physics import Monitor
from onward.report import write_report
from onward.status import read_status

ASIDE = "set-aside/000001"


def steps(run_dir):
    return [line["step"] for line in support.read_log(run_dir)]


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def some_lines(chosen):
    return lambda data: b"".join(data.splitlines(keepends=True)[chosen])


def reformat(indent):
    def change(data):
        return "".join(json.dumps(json.loads(x), indent=indent) + "\n" for x in data.splitlines())

    return lambda data: change(data).encode()


POWER_CUTS = {
    "nothing lost": lambda data: data,
    "a torn line": lambda data: data[:-9],
    "a torn line break": lambda data: data[:-1],
    "the step's own line lost": some_lines(slice(7)),
    "zeros at the end": lambda data: data[:-30] + bytes(300_000),
    "a small hole": lambda data: data[:-40] + bytes(5) + data[-35:],
    "a hole": lambda data: data[:-150] + bytes(100) + data[-50:],
}


@pytest.mark.parametrize("attempt_is_torn", [False, True])
@pytest.mark.parametrize("harm", POWER_CUTS)
def test_a_kill_or_a_power_cut_raises_no_doubt(
    run_dir, train, kill, reference, contents, harm, attempt_is_torn
):
    kill(run_dir, 11, loggers=[CSVLogger()])
    (run_dir / "notes.bin").write_bytes(b"\0step-000000011")
    for name in ("metrics.jsonl", "metrics.csv"):
        edit(run_dir / name, POWER_CUTS[harm])
    if attempt_is_torn:
        (run_dir / "attempts/000001.json").write_bytes(b"")
    train(run_dir, loggers=[CSVLogger()])
    support.assert_same_run(run_dir, reference)
    assert contents(run_dir / "results") == contents(reference / "results")
    rows = [",".join(map(str, line.values())) for line in support.read_log(reference)]
    assert (run_dir / "metrics.csv").read_text().splitlines()[1:] == rows
    assert (run_dir / "notes.bin").read_bytes() == b"\0step-000000011"
    assert not (run_dir / "set-aside").exists()


def test_a_kill_during_a_slow_save_raises_no_doubt(run_dir, train, kill, reference, monkeypatch):
    def never(*_):
        threading.Event().wait()

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", never)
        kill(run_dir, 8, save_in_background=True)
    assert support.checkpoint_steps(run_dir) == [] and steps(run_dir)[-1] == 7
    train(run_dir)
    support.assert_same_run(run_dir, reference)


def test_another_cadence_doesnt_make_the_old_tail_suspect(run_dir, train, kill, reference):
    kill(run_dir, 11, save_network_freq=100)
    train(run_dir, save_network_freq=1)
    support.assert_same_run(run_dir, reference)


HARMLESS = {
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "BOM": lambda data: codecs.BOM_UTF8 + data,
    "compact": lambda data: data.replace(b" ", b""),
    "blank lines": lambda data: data + b"\n\r\n",
    "no last line break": lambda data: some_lines(slice(7))(data).rstrip(),
}


@pytest.mark.parametrize("change", HARMLESS)
def test_a_log_that_an_editor_saved_goes_on(run_dir, train, kill, reference, change):
    kill(run_dir, 10)
    edit(run_dir / "metrics.jsonl", HARMLESS[change])
    train(run_dir)
    lines = (run_dir / "metrics.jsonl").read_text(encoding="utf-8-sig").splitlines()
    assert [*map(json.loads, lines)] == support.read_log(reference)
    assert not (run_dir / "set-aside").exists()


DAMAGE = {
    "emptied": lambda data: b"",
    "shortened": some_lines(slice(3)),
    "beheaded": some_lines(slice(2, None)),
    "thinned": some_lines(slice(None, None, 2)),
    "zeroed": lambda data: data[:150] + bytes(5) + data[155:],
    "indented": reformat(2),
    "UTF-16": lambda data: data.decode().encode("utf-16"),
    "CR": lambda data: data.replace(b"\n", b"\r"),
    "a remark": lambda data: data + b"# diverges here?\n",
    "another run's": lambda data: data.replace(b'loss": 0', b'loss": 7'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_log_is_kept_and_its_copy_stays_whole(run_dir, train, kill, reference, damage):
    kill(run_dir, 10, loggers=[CSVLogger()])
    edit(run_dir / "metrics.jsonl", DAMAGE[damage])
    log, table = ((run_dir / name).read_bytes() for name in ("metrics.jsonl", "metrics.csv"))
    with pytest.warns(OnwardWarning, match=f"metrics.jsonl.*{ASIDE}") as warnings:
        train(run_dir, loggers=[CSVLogger()])
    assert len(warnings) == 1
    assert (run_dir / ASIDE / "metrics.jsonl").read_bytes() == log
    assert (run_dir / ASIDE / "metrics.csv").read_bytes() == table
    last_lines = some_lines(slice(-5, None))((reference / "metrics.jsonl").read_bytes())
    assert (run_dir / "metrics.jsonl").read_bytes().endswith(last_lines)
    train(run_dir, loggers=[CSVLogger()], max_steps=13)  # It is said once.
    if damage != "another run's":
        rows = (run_dir / "metrics.csv").read_bytes()
        assert rows.startswith(table) and rows.count(b"\n") == 1 + 13


def test_a_finished_run_without_its_log_is_told_once(run_dir, train):
    train(run_dir)
    (run_dir / "metrics.jsonl").unlink()
    with pytest.warns(OnwardWarning, match="had 11 lines before step 12, and 0 can be read"):
        train(run_dir)
    train(run_dir)
    assert f"set aside    {ASIDE}" in str(read_status(run_dir))
    assert [path.name for path in (run_dir / "set-aside").iterdir()] == ["000001"]


def test_a_table_that_is_the_only_copy_is_never_just_replaced(run_dir, train, kill, contents):
    kill(run_dir, 10, loggers=[CSVLogger()])
    (run_dir / "metrics.jsonl").unlink()
    with pytest.warns(OnwardWarning, match="deleted"):
        train(run_dir)
    edit(run_dir / "metrics.csv", lambda data: data.replace(b",", b";"))
    table = (run_dir / "metrics.csv").read_bytes()
    train(run_dir, loggers=[CSVLogger()], max_steps=13)
    assert table in contents(run_dir / "set-aside").values()


def test_a_log_that_is_deleted_under_its_job_is_noticed(run_dir, train):
    with pytest.warns(OnwardWarning, match="while the job ran.*before step 8"):
        train(run_dir, {8: lambda _: (run_dir / "metrics.jsonl").unlink()})
    assert steps(run_dir) == [8, 9, 10, 11, 12]


def remove(*names):
    def change(run_dir, older):
        for name in names:
            path = run_dir / name
            path.unlink() if path.is_file() else shutil.rmtree(path)

    return change


def restore(*names):
    def change(run_dir, older):
        for name in names:
            shutil.rmtree(run_dir / name)
            shutil.copytree(older / name, run_dir / name)

    return change


LOSSES = {
    "all checkpoints": (remove("checkpoints"), 0),
    "the newest checkpoint": (remove("checkpoints/step-000000020"), 16),
    "checkpoints and attempts": (remove("checkpoints", "attempts"), 0),
    "all but the results": (remove("checkpoints", "attempts", "metrics.jsonl"), 0),
    "attempts": (remove("attempts"), 20),
    "older checkpoints": (restore("checkpoints"), 4),
    "older checkpoints and attempts": (restore("checkpoints", "attempts"), 4),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_history_beyond_the_checkpoints_is_set_aside(
    tmp_path, run_dir, train, kill, contents, loss
):
    def options():
        monitor = Monitor(lambda model: {"bias": model.bias[0]}, every=1)
        loggers = [CSVLogger(tmp_path / "table.csv"), TensorBoardLogger()]
        return {"callbacks": [monitor], "loggers": loggers}

    kill(run_dir, 6, max_steps=30, **options())
    older = shutil.copytree(run_dir, tmp_path / "older")
    kill(run_dir, 23, max_steps=30, **options())
    change, step = LOSSES[loss]
    change(run_dir, older)
    before = contents(run_dir) | {"table.csv": (tmp_path / "table.csv").read_bytes()}

    # Another clipping, so that nothing which is lost could come back by being made again.
    with pytest.warns(OnwardWarning, match=f"goes on from step {step}, .*{ASIDE}"):
        train(run_dir, max_steps=step + 1, grad_clip_max_norm=1e-3, **options())
    now, aside = contents(run_dir), contents(run_dir / ASIDE)
    for name, data in before.items():
        if not name.startswith(("checkpoints/", "logger-id", "trace.bin")):
            assert data in (now.get(name), aside.get(name)), name
    assert steps(run_dir) == [*range(1, step + 2)]
    assert len([*(run_dir / "results/note").iterdir()]) == step + 1
    train(run_dir, max_steps=step + 2, grad_clip_max_norm=1e-3, **options())
    assert contents(run_dir / ASIDE) == aside


def test_a_result_from_beyond_a_clean_end_is_set_aside(run_dir, train):
    train(run_dir)
    (run_dir / "results/step-000000500").mkdir()
    (run_dir / "results/step-000000500/mine.txt").write_text("mine")
    with pytest.warns(OnwardWarning, match="reach step 500, but its last job ended at step 12"):
        train(run_dir)
    assert (run_dir / ASIDE / "results/step-000000500/mine.txt").read_text() == "mine"


def test_checkpoints_on_a_disk_that_isnt_mounted_are_refused(tmp_path, run_dir, train, contents):
    train(run_dir)
    shutil.rmtree(run_dir / "checkpoints")
    (run_dir / "checkpoints").symlink_to(tmp_path / "scratch")
    before = contents(run_dir)
    with pytest.raises(CheckpointError, match="link to .*scratch, which isn't there"):
        train(run_dir)
    assert contents(run_dir) == before


@pytest.mark.parametrize("change", [{}, {"keep_checkpoints": 1}])
def test_starting_a_finished_run_again_changes_nothing(run_dir, train, contents, change):
    train(run_dir, best_metric="near_2", at_end={"test/score": 0.5})
    before = contents(run_dir)
    train(run_dir, **change)
    assert contents(run_dir) == before and support.read_log(run_dir)[-1]["test/score"] == 0.5


def test_a_longer_run_keeps_what_was_logged_at_its_first_end(run_dir, train):
    train(run_dir, at_end={"test/score": 0.5}, max_steps=6)
    train(run_dir, at_end={"test/score": 0.75})
    scores = {x["step"]: x["test/score"] for x in support.read_log(run_dir) if "test/score" in x}
    assert scores == {6: 0.5, 12: 0.75}


@pytest.mark.parametrize(
    ("change", "bests"),
    [
        ({}, [2]),
        ({"best_metric": "near_6"}, [2, 6]),
        ({"best_metric": "near_2", "best_mode": "max"}, [2, 20]),
    ],
)
def test_a_former_best_stays_while_the_run_trains_on(run_dir, train, kill, change, bests):
    train(run_dir, best_metric="near_2", max_steps=4, keep_checkpoints=1)
    kill(run_dir, 14, max_steps=20, keep_checkpoints=1, **change)
    train(run_dir, max_steps=20, keep_checkpoints=1, **change)
    assert support.checkpoint_steps(run_dir) == sorted({*bests, 20})
    back = train(run_dir, best_metric="near_2", max_steps=24, keep_checkpoints=1)
    assert (back.best, back.best_step) == (0, 2)
    assert support.checkpoint_steps(run_dir) == [*bests, 24]


def test_a_giant_line_is_passed_over_in_bounded_memory(tmp_path, run_dir, train, kill, reference):
    kill(run_dir, 6)
    os.truncate(run_dir / "metrics.jsonl", 10**9)
    tracemalloc.start()
    try:
        assert read_status(run_dir).step == 5
        write_report(run_dir, tmp_path / "report.html")
        train(run_dir)
        assert tracemalloc.get_traced_memory()[1] < 3 * 10**8
    finally:
        tracemalloc.stop()
    support.assert_same_run(run_dir, reference)


@pytest.mark.parametrize("hook", ["on_fit_start", "on_step_end"])
@pytest.mark.parametrize("every", [7, 99])
def test_cadences_that_a_callback_raised_are_no_damage(run_dir, train, kill, hook, every):
    def rarely(self, run):
        if hook == "on_fit_start" or run.step >= 3:
            run.conf.summary_freq = run.conf.save_network_freq = every

    options = {"callbacks": [type("Rarely", (Callback,), {hook: rarely})()], "save_network_freq": 1}
    kill(run_dir, 12, **options)
    train(run_dir, **options)
    assert not (run_dir / "set-aside").exists()


def test_what_came_after_the_last_sound_checkpoint_is_set_aside(run_dir, train, contents):
    def options():
        monitor = Monitor(lambda model: {"bias": model.bias[0]}, every=1)
        return {"callbacks": [monitor], "loggers": [CSVLogger()]}

    train(run_dir, at_end={"test/score": 0.5}, **options())
    (support.checkpoint_path(run_dir) / "model.safetensors").write_bytes(b"x")
    before = contents(run_dir)
    with pytest.warns(OnwardWarning, match=f"damaged.*at step 8.*{ASIDE}") as warnings:
        train(run_dir, max_steps=9, grad_clip_max_norm=1e-3, **options())
    now, aside = contents(run_dir), contents(run_dir / ASIDE)
    for name, data in before.items():
        if not name.startswith(("checkpoints/", "logger-id", "trace.bin")):
            assert data in (now.get(name), aside.get(name)), name
    assert len(warnings) == 1
