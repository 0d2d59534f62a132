"""A format-1 checkpoint doesn't know how long its log was, so the other signs must do."""

import runpy
import shutil
from pathlib import Path

import pytest
import support

from onward.errors import OnwardWarning

TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def fit():
    return runpy.run_path(str(TESTS / "checkpoint/test_formats.py"))["fit"]


@pytest.fixture
def old(run_dir):
    """Saved at steps 4 and 5, with lines for the steps 2, 3 and 4."""
    return shutil.copytree(TESTS / "fixtures/format-1/run", run_dir)


@pytest.mark.parametrize("lines", [0, 1])
def test_a_shortened_log_is_noticed(old, fit, lines):
    log = old / "metrics.jsonl"
    log.write_text(left := "".join(log.read_text().splitlines(keepends=True)[:lines]))
    with pytest.warns(OnwardWarning, match="doesn't lead up to step 5"):
        fit(old)
    assert (old / "set-aside/000001/metrics.jsonl").read_text() == left


def test_a_missing_checkpoint_is_noticed(old, fit):
    shutil.rmtree(support.checkpoint_path(old))
    with pytest.warns(OnwardWarning, match="was saved at step 5, but that checkpoint is gone"):
        fit(old)


def test_its_old_lines_are_counted_from_then_on(old, fit):
    fit(old)
    log = old / "metrics.jsonl"
    log.write_text(log.read_text().partition("\n")[2])
    with pytest.warns(OnwardWarning, match="had 6 lines before step 10, and 5 can be read"):
        fit(old)


def test_a_summary_that_was_no_longer_due_is_not_missed(old, fit):
    """As if a callback had raised the cadence that the config has."""
    config, log = old / "config.yaml", old / "metrics.jsonl"
    config.write_text(config.read_text().replace("summary_freq: 3", "summary_freq: 1"))
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:2]))
    fit(old)
    assert not (old / "set-aside").exists()
