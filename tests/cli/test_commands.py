"""The help, the list of recipes, and copying one."""

import re
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import support
from forked import onward

from onward import recipes
from onward.cli.copying import copy_recipe
from onward.errors import OnwardError
from onward.yaml_jobs.compose import compose


@pytest.mark.parametrize(
    ("arguments", "code", "expected"),
    [
        (["--help"], 0, "Examples:\n    onward recipes\n    onward train digits"),
        (["check", "--help"], 0, "Examples:\n    onward check digits\n"),
        (["recipes"], 0, "Classify scikit-learn's handwritten digits"),
        (["copy", "digits", "here"], 0, "onward train here/digits.yaml"),
        (["train", "digits", "training.seed=-1"], 1, "Error: seed must be"),
    ],
)
def test_these_need_no_torch(tmp_path, arguments, code, expected):
    command = [sys.executable, "-X", "importtime", "-m", "onward", *arguments]
    printed = support.run(*command, code=code, cwd=tmp_path)
    assert expected in printed
    assert re.search(r"\| +typer$", printed, re.MULTILINE)
    assert not re.search(r"\| +torch$", printed, re.MULTILINE)


def test_the_script_and_the_module_are_one_command():
    script = shutil.which("onward", path=Path(sys.executable).parent)
    assert support.run(script, "--version") == f"onward {version('onward')}\n"
    assert support.onward("--version") == f"onward {version('onward')}\n"


def test_every_recipe_is_listed_with_a_sentence():
    printed = onward("recipes")
    for name in recipes.bundled():
        assert re.search(rf"^{name} +[A-Z].*\.$", printed, re.MULTILINE), name


def test_a_copy_trains_like_its_recipe_and_runs_its_own_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onward("copy", "digits", "mon été")
    code = Path("mon été/my_digits/digits.py")
    code.write_text(code.read_text() + "\nprint('my own code')\n")
    printed = onward("train", "mon été/digits.yaml", "training.max_steps=3", "run_dir=copy")
    assert "my own code" in printed
    onward("train", "digits", "training.max_steps=3", "run_dir=original")
    support.assert_same_run("copy", "original")


@pytest.mark.parametrize("name", recipes.bundled())
def test_a_copy_holds_all_that_it_names(name, tmp_path):
    job, *_ = files = copy_recipe(name, tmp_path)
    text = "\n".join(path.read_text() for path in files if path.suffix in (".py", ".yaml"))
    assert "onward.recipes" not in text
    modules = re.findall(rf"\bmy_{name}\.(\w+)", text)
    modules += re.findall(rf"from my_{name} import (\w+)", text)
    assert modules
    for module in modules:
        path = tmp_path / f"my_{name}" / module
        assert path.is_dir() or path.with_suffix(".py").is_file()
    copied, original = compose(str(job)), compose(name)
    assert copied.build == original.build.replace("onward.recipes", f"my_{name}")
    assert copied.training == original.training


@pytest.mark.parametrize(
    ("name", "existing", "message"),
    [
        ("digits", "project/my_digits/digits.py", "would replace .*digits.py"),
        ("digits", "project/my_digits", "would replace .*my_digits"),
        ("digits", "project", "would replace .*project"),
        ("digit", "other", "Did you mean 'digits'"),
    ],
)
def test_a_refused_copy_writes_nothing(tmp_path, name, existing, message):
    mine = tmp_path / existing
    mine.parent.mkdir(parents=True, exist_ok=True)
    mine.write_text("mine")
    with pytest.raises(OnwardError, match=message):
        copy_recipe(name, tmp_path / "project")
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [mine]
    assert mine.read_text() == "mine"
