"""Checkpoints that aren't what was written."""

import json
import shutil

import pytest
import support
import toy
import xxhash

from onward.errors import CheckpointError, DamagedCheckpointError, OnwardWarning

FILES = ["manifest.json", "model.safetensors", "state-00000.json", "state-00000.safetensors"]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("reference")
    toy.job(run_dir).fit()
    return run_dir


@pytest.fixture
def run_dir(reference, tmp_path):
    return shutil.copytree(reference, tmp_path / "run")


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-7])


def link_elsewhere(path):
    path.symlink_to(path.rename(path.parents[3] / "elsewhere"))


@pytest.mark.parametrize("harm", [flip, truncate, lambda path: path.unlink(), link_elsewhere])
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_checkpoint_is_set_aside(run_dir, reference, name, harm):
    harm(support.checkpoint_path(run_dir) / name)
    with pytest.warns(OnwardWarning, match=f"step-000000018/{name} is damaged.*at step 15"):
        toy.job(run_dir).fit()
    support.assert_same_run(run_dir, reference)
    assert (run_dir / "checkpoints" / "damaged-step-000000018").is_dir()


def content(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_with_none_sound_nothing_changes(run_dir):
    for path in run_dir.glob("checkpoints/*/model.safetensors"):
        flip(path)
    before = content(run_dir)
    with pytest.raises(DamagedCheckpointError, match="No checkpoint.*is sound"):
        toy.job(run_dir).fit()
    assert content(run_dir) == before


def edit_manifest(folder, edit):
    """Change a manifest and give it the right checksum, as the format's description says."""
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["checksum"]
    edit(manifest)
    checksum = xxhash.xxh3_128_hexdigest(json.dumps(manifest, sort_keys=True).encode())
    (folder / "manifest.json").write_text(json.dumps({**manifest, "checksum": checksum}))


def entry(data):
    return {"bytes": len(data), "xxh3_128": xxhash.xxh3_128_hexdigest(data)}


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m["files"].update({"../../../outside": entry(b"mine")}),
        lambda m: m["files"].update({"/outside": entry(b"mine")}),
        lambda m: m["files"]["model.safetensors"].update(bytes=10**18),
        lambda m: m.update(ranks=10**15),
        lambda m: m.update(step=17),
        lambda m: m.update(best={"step": "../../../outside"}),
        lambda m: m.update(files=[]),
    ],
)
def test_a_manifest_with_a_right_checksum_and_wrong_content_is_damage(run_dir, edit):
    (outside := run_dir.parent / "outside").write_bytes(b"mine")
    edit_manifest(support.checkpoint_path(run_dir), edit)
    with pytest.warns(OnwardWarning, match="set aside"):
        toy.job(run_dir).fit()
    assert outside.read_bytes() == b"mine"


@pytest.mark.parametrize(
    "text", [b"[" * 10**6, b" " * 2**25, b"null"], ids=["deep", "long", "null"]
)
def test_an_absurd_manifest_is_damage(run_dir, text):
    (support.checkpoint_path(run_dir) / "manifest.json").write_bytes(text)
    with pytest.warns(OnwardWarning, match="manifest.json is damaged"):
        toy.job(run_dir).fit()


@pytest.mark.parametrize(
    "node",
    [
        {"$": "os.system", "v": "true"},
        {"$": "dtype", "v": "load"},
        {"$": "tensor", "in": "shards", "name": "x", "dtype": "float32", "shape": [10**6, 10**6]},
        json.loads("[" * 200 + "]" * 200),
    ],
)
def test_a_skeleton_can_neither_run_code_nor_claim_memory(run_dir, node):
    folder = support.checkpoint_path(run_dir)
    skeleton = json.loads((folder / FILES[2]).read_text())
    skeleton["sections"]["run"] = node
    (folder / FILES[2]).write_bytes(data := json.dumps(skeleton).encode())
    edit_manifest(folder, lambda manifest: manifest["files"].update({FILES[2]: entry(data)}))
    with pytest.raises(DamagedCheckpointError, match="step-000000018 is damaged"):
        toy.job(run_dir).fit()


def test_a_newer_format_is_refused_and_not_set_aside(run_dir):
    edit_manifest(support.checkpoint_path(run_dir), lambda manifest: manifest.update(format=99))
    before = content(run_dir)
    with pytest.raises(CheckpointError, match="format 99.*Upgrade"):
        toy.job(run_dir).fit()
    assert content(run_dir) == before


def test_the_verify_command(run_dir):
    assert support.onward("verify", run_dir).count(" ok") == 3
    flip(support.checkpoint_path(run_dir, 15) / "model.safetensors")
    output = support.onward("verify", run_dir, code=1)
    assert "step-000000015  DAMAGED" in output and "1 of 3" in output and "Traceback" not in output
