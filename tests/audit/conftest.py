import tempfile
from types import SimpleNamespace

import forked
import pytest


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """An empty working folder. Afterwards no temporary folder is left."""
    for name in ("work", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    quick = SimpleNamespace(call=forked.call, DEVNULL=None)
    monkeypatch.setattr("onward.audit.runs.subprocess", quick)
    yield
    assert not [*(tmp_path / "temporary").iterdir()]
