"""What `onward status` prints in an ASCII locale, and for the runs of a YAML job."""

import json
import os
import subprocess
import sys

import pytest

from onward.report import write_report
from onward.runfolder.folder import Attempt, RunFolder
from onward.status.table import read_table


def make_run(path, **config):
    folder = RunFolder(path)
    folder.add_attempt(Attempt(0, 10, 10, 1, "cpu", "finished"))
    folder.write_config(config)
    folder.log_file.add(10, {"train/Δu": 0.5})


@pytest.mark.parametrize("options", [[], ["--sort", "step"]])
def test_an_ascii_locale_gets_escapes(tmp_path, options):
    make_run(tmp_path / "a", note="Δu")
    make_run(tmp_path / "b", note="plain")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "onward",
            "status",
            tmp_path if options else tmp_path / "a",
            *options,
        ],
        env=os.environ | ascii_only | {"PYTHONIOENCODING": ""},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    assert rb"\u0394u" in done.stdout


def test_an_optimizers_setting_that_repeats_the_config_is_shown_once(tmp_path):
    sweep, page = tmp_path / "sweep", tmp_path / "report.html"
    for name, lr, eps in [("a", 0.1, 1e-8), ("b", 0.2, 1e-6)]:
        make_run(sweep / name, optimizer={"lr": lr}, optimizer_settings={"lr": lr, "eps": eps})

    def titles(sort=None):
        header = str(read_table([sweep], sort)).partition("\n")[0]
        return {title for title in header.split() if title.startswith("optimizer")}

    assert titles() == {"optimizer.lr", "optimizer_settings.eps"}
    assert "optimizer_settings.lr" in titles("optimizer_settings.lr")
    assert "optimizer_settings.lr" in json.loads(read_table([sweep]).to_json())[0]["settings"]
    write_report(sweep, page)
    differences = page.read_text("utf-8").partition('id="differences"')[2].partition("</table>")[0]
    assert "optimizer.lr" in differences and "optimizer_settings.lr" not in differences


def test_a_rate_that_the_recipe_derives_keeps_its_column(tmp_path):
    for name, lr in [("a", 0.1), ("b", 0.2)]:
        make_run(tmp_path / name, optimizer={"lr": lr}, optimizer_settings={"lr": 8 * lr})
    assert {"optimizer.lr", "optimizer_settings.lr"} <= {*str(read_table([tmp_path])).split()}
