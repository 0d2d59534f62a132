import runpy

import pytest
import support


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("classifier", 0.95, 1), ("gan", 1.7, 2.3), ("language_model", 0, 0.8)],
)
def test_an_example_learns_and_says_the_same_when_run_again(
    name, low, high, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    last_lines = []
    for _ in range(2):
        runpy.run_path(support.ROOT / "examples" / f"{name}.py", run_name="__main__")
        last_lines.append(capsys.readouterr().out.splitlines()[-1])
    assert low <= float(last_lines[0].split()[-1]) <= high
    assert last_lines[0] == last_lines[1]
