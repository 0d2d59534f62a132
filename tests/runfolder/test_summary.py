"""What `onward status` and the report make of the attempts, and of a wide log."""

import json

import pytest

from onward.report import write_report
from onward.status import read_status


def test_each_restart_has_the_verdict_of_its_check(tmp_path, run_dir, train, kill):
    for step in (2, 6, 10, 14):
        kill(run_dir, step, max_steps=16)
    train(run_dir, max_steps=16)
    nothing = {"steps_confirmed": 0, "diverged_at": None, "unchecked": ""}
    checks = [
        {},
        {"steps_confirmed": 1},
        {"steps_confirmed": 2, "diverged_at": 11},
        {"unchecked": "the number of ranks was 1 and is now 2"},
    ]
    for path, check in zip(sorted(run_dir.glob("attempts/*"))[1:], checks, strict=True):
        path.write_text(json.dumps(json.loads(path.read_text()) | nothing | check))
    expected = [
        "4, from step 12, 8, 4, 0",
        "from step 12: not checked (the number of ranks was 1 and is now 2)",
        "from step 8: 2 redone steps confirmed, then diverged at step 11",
        "from step 4: 1 redone step confirmed",
    ]
    status = read_status(run_dir)
    assert "  restarts     " + f"\n{'':15}".join(expected) + "\n  time" in str(status)
    attempts = json.loads(status.to_json())["attempts"][1:]
    assert [{key: found[key] for key in nothing} for found in attempts] == [
        nothing | check for check in checks
    ]
    write_report(run_dir, page := tmp_path / "report.html")
    assert "; ".join(expected) in page.read_text()


def test_only_the_end_of_a_wide_log_is_read(run_dir, train):
    train(run_dir)
    with (run_dir / "metrics.jsonl").open("a") as log:
        log.writelines(json.dumps({"step": 13 + n, "x" * 2**20: n}) + "\n" for n in range(20))
    assert [*read_status(run_dir).last.values()] == [{"value": 19, "step": 32}]


def test_a_real_restart_shows_its_confirmed_steps(run_dir, train):
    with pytest.raises(KeyError):
        train(run_dir, {7: lambda _: {}["x"]})
    train(run_dir)
    status = read_status(run_dir)
    assert (confirmed := status.attempts[1].steps_confirmed) >= 2  # Steps 5 and 6 were complete.
    assert f"from step 4: {confirmed} redone steps confirmed" in str(status)
