"""The manual's examples run, and its generated pages are current. `make docs` checks the links."""

import re
import runpy

import pytest
import support

DOCS = support.ROOT / "docs"
PAGES = [support.ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


# The physics page trains for minutes; tests/physics runs a short form of it.
@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p) and p.stem != "physics"], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), names)
    if page.name == "README.md":
        assert support.read_log(tmp_path / "runs" / "first")[-1]["validation/accuracy"] > 0.9


def test_the_page_of_commands_is_current():
    writer = runpy.run_path(DOCS / "write_commands.py")
    written = writer["PAGE"].read_text(encoding="utf-8")
    assert written == writer["page"](), "Run .venv/bin/python docs/write_commands.py."


def test_the_api_page_has_every_public_module():
    stable = (DOCS / "reference/architecture.md").read_text().partition("## What stays stable")[2]
    public = re.findall(r"`(onward(?:\.\w+)?)`", stable.partition("__all__")[0])
    documented = re.findall(r"automodule:: (\S+)", (DOCS / "reference/api.md").read_text())
    assert "onward" in public and set(documented) == set(public)
