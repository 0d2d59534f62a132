"""The writer keeps to the reader's limits, and `verify` knows them."""

import json

import numpy as np
import pytest
import support
import torch
import toy
import xxhash
from round_trips import Box, round_trip, state_of
from safetensors.torch import load_file

from onward.checkpoint import limits
from onward.errors import InputError
from onward.weights import export


def test_numpy_scalars_cost_no_header_entry(tmp_path):
    scores = dict(enumerate(np.arange(500, dtype=np.float32)))
    assert round_trip(scores, tmp_path) == scores
    assert sum(len(load_file(file)) for file in tmp_path.glob("saved/*.safetensors")) < 10


@pytest.mark.parametrize("limit", ["MAX_HEADER_BYTES", "MAX_STATE_BYTES"])
def test_too_large_a_state_is_refused_by_name_and_the_last_stays(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 10_000)
    round_trip("before", tmp_path)
    with pytest.raises(InputError, match="^extras/box/many can't be saved.* 10,000"):
        round_trip({"few": torch.ones(1), "many": [*torch.ones(500)]}, tmp_path)
    (state := state_of(toy.Dial(), box=Box())).restore_checkpoint(tmp_path / "saved")
    assert state.extras["box"].content == "before"


def test_too_large_an_export_is_refused(tmp_path, monkeypatch):
    round_trip(None, tmp_path)
    monkeypatch.setattr(limits, "MAX_HEADER_BYTES", 100)
    with pytest.raises(InputError, match="^model.* can't be saved"):
        export(tmp_path / "saved", tmp_path / "exported")
    assert not (tmp_path / "exported").exists()


def spoil_header(folder, version):
    """Add a name that the library refuses, and mend the checksums."""
    file = folder / "model.safetensors"
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header["\ud800"] = {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write_bytes(data := len(text).to_bytes(8, "little") + text + data[end:])
    manifest = json.loads((folder / "manifest.json").read_text()) | {"format": version}
    del manifest["checksum"]
    manifest["files"][file.name] = {"bytes": len(data), "xxh3_128": xxhash.xxh3_128_hexdigest(data)}
    checksum = xxhash.xxh3_128_hexdigest(json.dumps(manifest, sort_keys=True).encode())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"checksum": checksum}))


def test_verify_says_ok_only_of_what_opens(tmp_path):
    state_of(model := torch.nn.Linear(2, 2)).save_checkpoint(folder := tmp_path / "saved")
    spoil_header(folder, version=2)
    assert "DAMAGED" in support.onward("verify", folder, code=1)
    spoil_header(folder, version=1)
    assert " ok" in support.onward("verify", folder)
    export(folder, tmp_path / "exported")
    support.assert_same_tensors(load_file(tmp_path / "exported"), model.state_dict())
