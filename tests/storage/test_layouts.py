"""The objects that each released layout wrote still open, whole.

`PYTHONPATH=tests python tests/storage/test_layouts.py` writes the fixture of the current layout.
Never rewrite the fixture of a released one.
"""

import os
import runpy
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import support
import torch
from safetensors.torch import load_file
from stores import Store

from onward.errors import CheckpointError
from onward.storage.head import LAYOUT
from onward.weights import export

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMATS = runpy.run_path(str(Path(__file__).parents[1] / "checkpoint" / "test_formats.py"))


@pytest.mark.parametrize("source", [*(f"layout-{n + 1}" for n in range(LAYOUT)), "format-1/run"])
def test_a_run_resumes_to_the_result_that_its_own_release_reached(store, tmp_path, source):
    expected = FIXTURES / ("format-2" if source.startswith("layout") else "format-1")
    store.put_folder(FIXTURES / source, "run")
    FORMATS["fit"](store.url())
    export(store.url(), tmp_path / "weights")
    final = load_file(expected / "final.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "weights"), final)
    copy = store.copy_to(tmp_path / "copy")
    torch.testing.assert_close(support.read_log(copy), support.read_log(expected))


def test_a_later_layout_is_refused(store):
    store.put("run/onward.json", b'{"layout": %d}' % (LAYOUT + 1))
    with pytest.raises(CheckpointError, match="Upgrade Onward"):
        FORMATS["fit"](store.url())


if __name__ == "__main__":
    bucket = Store()
    with tempfile.TemporaryDirectory() as cache, suppress(SystemExit):
        os.environ.update(bucket.environment, ONWARD_CACHE=cache)
        FORMATS["fit"](bucket.url(), FORMATS["Preempt"]())
    for key in bucket.keys():  # noqa: SIM118
        file = FIXTURES / f"layout-{LAYOUT}" / key.removeprefix("run/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(bucket.get(key))
