"""`onward status` on many runs, on forks, and with --watch."""

import json
import math
import os
import pty
import signal
import subprocess
import sys

import forked
import pytest
import support

from onward.errors import OnwardWarning
from onward.runfolder.folder import Attempt, RunFolder
from onward.runfolder.lineage import Fork, write_lineage
from onward.status import read_status


def make_run(path, loss, step=10, **optimizer):
    folder = RunFolder(path)
    folder.add_attempt(Attempt(0, step, 100, 1, "cpu", "finished"))
    settings = {"kind": "AdamW", "betas": [0.9, 0.999], **optimizer}
    folder.write_config({"run_dir": str(path), "optimizer_settings": settings})
    folder.log_file.add(step, {"train/loss": loss, "score": -loss})
    return path


@pytest.fixture
def sweep(tmp_path):
    make_run(tmp_path / "sweep/day/run-10", 0.5, lr=1e-4)
    make_run(tmp_path / "sweep/day/run-2", 10.0, step=100, lr=0.01, betas=[0.9, 0.95])
    make_run(tmp_path / "sweep/run-3", 9.0, lr=0.001, limit=math.inf)
    make_run(tmp_path / "sweep/run-4", math.nan, lr=0.1)
    return tmp_path / "sweep"


def columns(text):
    """The cells under each title, cut out where the titles begin."""
    header, *lines = text.partition("\n\n")[0].splitlines()
    titles = [title.strip() for title in header.split("  ") if title]
    starts = [f"  {header}  ".index(f"  {title}  ") for title in titles]
    spans = zip(titles, starts, [*starts[1:], None], strict=True)
    return {title: [line[a:b].strip() for line in lines] for title, a, b in spans}


def test_a_sweeps_folder_is_a_table_of_what_differs_and_needs_no_torch(sweep):
    command = [sys.executable, "-X", "importtime", "-m", "onward", "status", sweep]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "onward.status.table" in done.stderr and " torch\n" not in done.stderr
    assert columns(done.stdout) == {
        "run": ["run-2", "run-10", "run-3", "run-4"],
        "state": ["finished"] * 4,
        "step": ["100/100", "10/100", "10/100", "10/100"],
        "train/loss": ["10", "0.5", "9", "not finite"],
        "optimizer_settings.betas": ["[0.9, 0.95]", *["[0.9, 0.999]"] * 3],
        "optimizer_settings.lr": ["0.01", "0.0001", "0.001", "0.1"],
        "optimizer_settings.limit": ["-", "-", "Infinity", "-"],
        "time": ["0.0 s"] * 4,
    }


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ("train/loss", [10, 3, 2, 4]),
        ("train/loss --reverse", [2, 3, 10, 4]),
        ("score", [2, 3, 10, 4]),
        ("optimizer_settings.lr", [10, 3, 2, 4]),
        ("optimizer_settings.betas --reverse", [10, 3, 4, 2]),
        ("step", [10, 3, 4, 2]),
        ("run", [2, 3, 4, 10]),
    ],
)
def test_sorting(sweep, options, order):
    table = columns(forked.onward("status", sweep, "--sort", *options.split()))
    assert table["run"] == [f"run-{number}" for number in order]
    assert options.split()[0] in table


def test_mistakes_are_named(sweep):
    assert "mean 'optimizer_settings.lr'?" in forked.onward("status", sweep, "--sort=lr", code=1)
    assert "doesn't exist" in forked.onward("status", sweep / "a", sweep / "b", "--watch", code=1)
    assert "above 0" in forked.onward("status", sweep, "--watch", "--interval=0", code=1)


def test_unreadable_runs_hide_no_other_in_text_or_json(sweep):
    (sweep / "run-4/config.yaml").write_text("a: [")
    attempt = make_run(sweep / "bad\x1b[2J", 1.0) / "attempts/000001.json"
    attempt.write_text(json.dumps(json.loads(attempt.read_text()) | {"step": "x"}))
    arguments = ["status", sweep, sweep / "run-3", sweep / "absent", "--sort", "score"]
    text = forked.onward(*arguments)
    assert columns(text)["state"] == ["finished"] * 3 + ["unreadable", "finished", "unreadable"]
    assert "\x1b" not in text and "not valid YAML" in text and "doesn't exist" in text

    rows = json.loads(forked.onward(*arguments, "--json"), parse_constant=pytest.fail)
    assert [bool(row["error"]) for row in rows] == [False] * 3 + [True] * 3
    settings = {"betas": [0.9, 0.999], "lr": 0.001, "limit": "Infinity"}
    assert rows[1] == json.loads(forked.onward("status", sweep / "run-3", "--json")) | {
        "name": "run-3",
        "settings": {f"optimizer_settings.{key}": value for key, value in settings.items()},
        "error": None,
    }


def test_a_forks_lineage(sweep):
    fork = sweep / "run-3"
    assert "lineage" not in json.loads(read_status(fork).to_json())
    assert "forked" not in str(read_status(fork))
    forks = [Fork("/runs/base", 4, []), Fork("/runs/mid", 8, ["the seed was 0", "\x1b[2J"])]
    write_lineage(fork, forks)
    assert json.loads(read_status(fork).to_json())["lineage"] == [*map(vars, forks)]
    assert (
        "  forked from  /runs/mid at step 8\n"
        "                 the seed was 0\n"
        "                 \\x1b[2J\n"
        "               which is from /runs/base at step 4\n"
    ) in str(read_status(fork))
    assert columns(forked.onward("status", sweep))["forked from"] == ["-", "-", "mid at 8", "-"]
    (fork / "lineage.json").write_text("[")
    with pytest.warns(OnwardWarning, match="lineage.json is damaged"):
        assert read_status(fork).step == 10


@pytest.mark.parametrize("output", ["terminal", "pipe", "json"])
def test_watching_finds_new_runs_and_ends_quietly_on_ctrl_c(sweep, output):
    ours, theirs = pty.openpty() if output == "terminal" else os.pipe()
    command = [*support.ONWARD, "status", sweep, "--watch", "--interval", "0.05"]
    process = subprocess.Popen(
        command + ["--json"] * (output == "json"),
        stdout=theirs,
        stderr=subprocess.PIPE,
        env=os.environ | {"TERM": "xterm"},
        # A shell that puts the tests in the background has them ignore it.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.close(theirs)
    with open(ours, errors="replace") as lines:  # noqa: PTH123
        try:
            assert any("run-4" in line for line in lines)
            make_run(sweep.parent / "[new]", 1.0).rename(sweep / "[new]")
            seen = [next(lines)]
            while "[new]" not in seen[-1]:
                seen.append(next(lines))
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=60)[1], process.returncode) == (b"", 0)
        finally:
            process.kill()
    assert ("\x1b[2K" in "".join(seen)) == (output == "terminal"), "it erases the last table"
    assert output != "json" or len(json.loads(seen[-1])) == 5
