import csv

import pytest

from onward.errors import OnwardWarning
from onward.loggers import CSVLogger


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_names_stay_text_and_numbers_stay_numbers(tmp_path, train):
    names = {
        "=1+1": "'=1+1",
        "+a": "'+a",
        "-a": "'-a",
        "@SUM(A1)": "'@SUM(A1)",
        " =a": "' =a",
        "\ta": "'\ta",
        "\r=a": "'\r'=a",
        "a;=b": "a;'=b",
        "＝a": "'＝a",
        'a,"b"\nc': 'a,"b"\nc',
        "top-1 größe": "top-1 größe",
    }
    train(tmp_path, [CSVLogger()], lambda run: run.log(dict.fromkeys(names, -1.5)), max_steps=5)
    header, *rows = table(tmp_path / "metrics.csv")
    assert header[: len(names) + 1] == ["step", *names.values()]
    assert [row[1 : len(names) + 1] for row in rows] == [["-1.5"] * len(names)] * 5


def test_a_late_key_gets_a_column_even_without_a_run_folder(tmp_path, train):
    train(None, [CSVLogger(tmp_path / "new" / "log.csv")], max_steps=5)
    header, *rows = table(tmp_path / "new" / "log.csv")
    assert header == ["step", "train/loss", "train/lr", "validation/loss"]
    assert [(row[0], len(row), bool(row[3])) for row in rows] == [
        (str(step), 4, step >= 4) for step in range(1, 6)
    ]


def test_rows_can_be_read_while_it_trains(tmp_path, train):
    seen = []
    train(tmp_path, [CSVLogger()], lambda _: seen.append(len(table(tmp_path / "metrics.csv"))))
    assert seen == list(range(1, 21))


def test_a_resumed_table_equals_a_straight_one_whatever_was_done_to_it(tmp_path, train, crash):
    train(tmp_path / "straight", [CSVLogger()])
    crash(tmp_path / "resumed", [CSVLogger()], 14)
    (tmp_path / "resumed" / "metrics.csv").write_text("step;loss\r\n1;0,5", encoding="utf-16")
    train(tmp_path / "resumed", [CSVLogger()])
    assert table(tmp_path / "resumed/metrics.csv") == table(tmp_path / "straight/metrics.csv")


def test_with_nowhere_to_write_it_says_so(train):
    with pytest.warns(OnwardWarning, match="no run_dir, so give this logger a path"):
        train(None, [CSVLogger()], max_steps=1)
