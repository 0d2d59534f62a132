"""The wheel holds the whole product, and works without any extra."""

import os
import re
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions, requires

import pytest
import support
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from onward import recipes

PROJECT = tomllib.loads((support.ROOT / "pyproject.toml").read_text())["project"]

WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[2:]))  # Importing these now fails.
import onward, torch
from onward.cli import main
from onward.errors import MissingExtraError
from onward.loggers import NAMES
assert onward.__file__.startswith(sys.argv[1]), onward.__file__

for steps in (2, 4):
    conf = onward.TrainingConf(max_steps=steps, device="cpu")
    model = torch.nn.Linear(1, 1)
    state = onward.TrainState(model, torch.optim.SGD(model.parameters()))
    loss_fn = lambda model, batch: model(batch).square().mean()
    onward.Trainer(state, loss_fn, torch.ones(8, 1), conf, run_dir="run").fit()

for name, logger in NAMES.items():
    try:
        logger()
    except MissingExtraError as error:
        print(name, "needs:", error)
sys.argv = ["onward", "train", "digits"]
main()
"""


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    support.run(
        sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=support.ROOT
    )
    [wheel] = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "unpacked")
    return folder / "unpacked"


def files(folder):
    found = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix() for path in found if path.is_file()}


def test_the_wheel_holds_the_package_and_nothing_else(unpacked):
    [about] = unpacked.glob("*.dist-info")
    assert {path.name for path in unpacked.iterdir()} == {"onward", about.name}
    packed = files(unpacked / "onward")
    assert packed == files(support.ROOT / "src" / "onward")
    assert {"py.typed", *(f"recipes/{name}.yaml" for name in recipes.bundled())} <= packed
    assert "onward = onward.cli:main" in (about / "entry_points.txt").read_text()
    assert "Apache License" in (about / "licenses" / "LICENSE").read_text()


def test_every_extra_that_the_code_names_exists(unpacked):
    code = "".join(path.read_text(encoding="utf-8") for path in unpacked.rglob("*.py"))
    assert {*re.findall(r'needs_extra\("(\w+)"\)', code)} == {*PROJECT["optional-dependencies"]}


def modules_beyond_the_core():
    """What is installed here, but wouldn't be after installing Onward without extras."""
    # torch imports optree if it finds the package's metadata, so hiding the module would break it.
    core, pending = {"onward", "optree"}, [*map(Requirement, PROJECT["dependencies"])]
    for requirement in pending:
        name, marker = canonicalize_name(requirement.name), requirement.marker
        if name not in core and (marker is None or marker.evaluate({"extra": ""})):
            core.add(name)
            pending += map(Requirement, requires(name) or ())
    owners = packages_distributions()
    return [name for name in owners if core.isdisjoint(map(canonicalize_name, owners[name]))]


def test_without_extras_it_trains_and_resumes_and_says_what_to_install(unpacked, tmp_path):
    hidden = modules_beyond_the_core()
    assert {"sklearn", "scipy"} <= {*hidden}
    command = [sys.executable, "-c", WITHOUT_EXTRAS, unpacked, *hidden]
    environment = os.environ | {"PYTHONPATH": str(unpacked)}
    printed = support.run(*command, code=1, cwd=tmp_path, env=environment)

    assert "Resuming at step 2" in printed
    assert support.checkpoint_steps(tmp_path / "run") == [2, 4]
    for extra in ("tensorboard", "mlflow", "wandb"):
        assert re.search(rf"^{extra} needs: .*pip install .*\[{extra}]", printed, re.MULTILINE)
    assert re.search(r"^Error: .*'sklearn.*pip install .*\[recipes]", printed, re.MULTILINE)
    assert "Traceback" not in printed
