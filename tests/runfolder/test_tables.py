"""The CSV logger's and the monitors' tables, after other programs have saved them."""

import codecs
import csv
import json

import pytest
import support

from onward import Callback
from onward.errors import OnwardWarning
from onward.loggers import CSVLogger
from onward.physics import Monitor

SAVES = {
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "BOM": lambda data: codecs.BOM_UTF8 + data,
    "quotes": lambda data: b'"' + data.replace(b",", b'","').replace(b"\n", b'"\n"')[:-1],
    "no last line break": bytes.rstrip,
}


def rows(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


def monitor():
    return [Monitor(lambda model: {"k": model.bias[0]}, every=2)]


@pytest.mark.parametrize("save", SAVES)
def test_tables_go_on_after_a_spreadsheet_saved_them(run_dir, train, save):
    train(run_dir, max_steps=8, callbacks=monitor(), loggers=[CSVLogger()])
    tables = run_dir / "metrics.csv", run_dir / "results/monitors/k.csv"
    for table in tables:
        table.write_bytes(SAVES[save](table.read_bytes()))
    train(run_dir, {10: lambda run: run.log(late=1)}, callbacks=monitor(), loggers=[CSVLogger()])
    log = support.read_log(run_dir)
    assert rows(tables[0]) == log
    assert rows(tables[1]) == [{"step": x["step"], "k": x["monitor/k"]} for x in log[1::2]]


@pytest.mark.parametrize(
    ("change", "steps"),
    [
        (lambda data: data.replace(b",", b";"), [10, 12]),
        (lambda data: data.decode().encode("utf-16"), [10, 12]),
        (lambda data: data + b"mean,0.3\n", [2, 4, 6, 8, 10, 12]),
    ],
)
def test_a_monitors_table_that_cant_go_on_is_kept(run_dir, train, change, steps):
    train(run_dir, max_steps=8, callbacks=monitor())
    table = run_dir / "results/monitors/k.csv"
    table.write_bytes(changed := change(table.read_bytes()))
    with pytest.warns(OnwardWarning, match="k.csv.*as it was is in"):
        train(run_dir, callbacks=monitor())
    assert (run_dir / "set-aside/000001/results/monitors/k.csv").read_bytes() == changed
    assert [row["step"] for row in rows(table)] == steps


def test_awkward_names_find_their_columns_again(tmp_path, run_dir, train, kill):
    class Logging(Callback):
        def on_step_end(self, run):
            run.log({"=a": 1, "'=a": 2, 'b,"\n3,c': 3, "": 4, "\udc80": 5})

    train(tmp_path / "straight", callbacks=[Logging()], loggers=[CSVLogger()])
    kill(run_dir, 7, callbacks=[Logging()], loggers=[CSVLogger()])
    train(run_dir, callbacks=[Logging()], loggers=[CSVLogger()])
    assert rows(run_dir / "metrics.csv") == rows(tmp_path / "straight/metrics.csv")
    assert [len(row) for row in rows(run_dir / "metrics.csv")] == [10] * 12


def test_a_resume_parses_only_the_end_of_a_long_log(run_dir, train, kill, monkeypatch):
    options = {"max_steps": 300, "save_network_freq": 290}
    kill(run_dir, 295, loggers=[CSVLogger()], **options)
    parsed, loads = [], json.loads

    def counting(text, **kwargs):
        parsed.append(text)
        return loads(text, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(json, "loads", counting)
        train(run_dir, loggers=[CSVLogger()], **options)
    assert len(parsed) < 50
    assert rows(run_dir / "metrics.csv") == support.read_log(run_dir)


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.replace(b"\n", b",my remark\n"),
        lambda data: data + b"mean,0.3\n",
        lambda data: data.replace(b",", b";"),
    ],
)
def test_an_edited_copy_of_the_log_is_kept_and_written_anew(run_dir, train, change):
    train(run_dir, max_steps=8, loggers=[CSVLogger()])
    table = run_dir / "metrics.csv"
    table.write_bytes(changed := change(table.read_bytes()))
    train(run_dir, loggers=[CSVLogger()])
    assert rows(table) == support.read_log(run_dir)
    assert (run_dir / "set-aside/000001/metrics.csv").read_bytes() == changed


def test_a_new_run_keeps_the_table_that_it_finds_at_its_path(tmp_path, run_dir, train):
    table = tmp_path / "table.csv"
    train(tmp_path / "first", loggers=[CSVLogger(table)])
    train(run_dir, loggers=[CSVLogger(table)], max_steps=3)
    assert rows(table) == support.read_log(run_dir)
    assert rows(run_dir / "set-aside/000001/table.csv") == support.read_log(tmp_path / "first")


@pytest.mark.parametrize("harm", [lambda d: d[:200] + bytes(5) + d[205:], lambda d: d[:200]])
def test_rows_that_a_power_cut_took_come_back_from_the_log(run_dir, train, kill, harm):
    kill(run_dir, 10, loggers=[CSVLogger()])
    table = run_dir / "metrics.csv"
    table.write_bytes(harm(table.read_bytes()))
    train(run_dir, loggers=[CSVLogger()])
    assert rows(table) == support.read_log(run_dir) and not (run_dir / "set-aside").exists()
