import os
import shutil

import pytest
import toy
from stores import Store


@pytest.fixture
def store(tmp_path, monkeypatch):
    store = Store()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in store.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("ONWARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    yield store
    store.close()


@pytest.fixture
def lose_the_machine(tmp_path):
    return lambda: shutil.rmtree(tmp_path / "cache", ignore_errors=True)


@pytest.fixture(scope="session")
def straight(tmp_path_factory):
    """The toy job, unbroken, in a folder."""
    folder = tmp_path_factory.mktemp("straight") / "run"
    toy.job(folder).fit()
    return folder
