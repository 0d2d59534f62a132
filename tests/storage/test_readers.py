"""Whatever takes a run's path takes its URL, and fetches only what it needs."""

import json
import shutil

import forked
import pytest
import support
import torch
import toy
from safetensors.torch import load_file, save_file
from stores import Store
from toy import At

from onward.errors import CheckpointError, InputError, StorageError
from onward.report import write_report
from onward.status import read_status
from onward.weights import describe, export, load_weights

OPTIONS = {"best_metric": "train/loss", "best_mode": "max", "keep_every": 5}


def job(run_dir, **options):
    def leave_results(step):
        def leave(run):
            run.log_text("sample", f"the text of step {step}")
            run.write_result("weights.bin", b"large")

        return At(step, leave)

    return toy.job(run_dir, callbacks=[*map(leave_results, (3, 12))], **OPTIONS | options)


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    """The same run in a folder, and the objects that it has in a bucket."""
    folder, store = tmp_path_factory.mktemp("readers"), Store()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (store.environment | {"ONWARD_CACHE": str(folder / "cache")}).items():
            patch.setenv(name, value)
        job(store.url()).fit()
    store.close()
    return store.copy_to(folder / "run"), {key: store.get(key) for key in store.keys()}  # noqa: SIM118


@pytest.fixture
def local(objects, store):
    for key, content in objects[1].items():
        store.put(key, content)
    return objects[0]


def fetched(store):
    """The files that were read since the last call, as "folder/name"."""
    names = {key: name for name, keys in store.index().items() for key in keys}
    keys = {it.path.split("/", 2)[-1] for it in store.requests if it.method == "GET"}
    assert {it.method for it in store.requests} <= {"GET", "HEAD"}
    store.requests.clear()
    return {names[key].removeprefix("checkpoints/step-0000000") for key in keys & names.keys()}


SMALL = {"config.yaml", "attempts/000001.json", "metrics.jsonl", "18/manifest.json"}


def test_status(store, local, tmp_path):
    expected = json.loads(read_status(local).to_json()) | {"run_dir": store.url()}
    assert json.loads(forked.onward("status", store.url() + "/", "--json")) == expected
    assert fetched(store) == SMALL
    assert not [*(tmp_path / "cache").rglob("job-*")]


def test_the_status_of_a_sweep(store, local):
    store.put_folder(local, "more/copied")
    table = json.loads(forked.onward("status", store.url(""), local, "--json"))
    assert [row["run_dir"] for row in table] == [store.url("more/copied"), store.url(), str(local)]
    assert {row["state"] for row in table} == {"finished"}


def test_a_url_with_nothing_there(store, local):
    with pytest.raises(InputError, match=f"^{store.url('other')} doesn't exist"):
        read_status(store.url("other"))
    for wrong in ("other", "run/checkpoints/step-000000011", "other.safetensors"):
        with pytest.raises(CheckpointError, match=f"^{store.url(wrong)} doesn't exist"):
            load_weights(toy.net(), store.url(wrong))


def test_status_names_a_refusal_that_comes_in_the_middle(store, local):
    store.fault = lambda request: 403 if "manifest" in request.path else None
    with pytest.raises(StorageError, match="credentials .* are wrong"):
        read_status(store.url())


def test_report(store, local, tmp_path):
    write_report(store.url(), tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "the text of step 12" in page and "cache" not in page
    assert fetched(store) == SMALL | {f"results/texts/sample/step-{n:09}.txt" for n in (3, 12)}
    write_report(local, store.url("pages/report.html"))
    assert b"the text of step 3" in store.get("pages/report.html")


@pytest.mark.parametrize("which", ["newest", "best", "average"])
def test_export(store, local, tmp_path, which):
    export(local, tmp_path / "expected", which)
    export(store.url(), tmp_path / "actual", which)
    assert (tmp_path / "actual").read_bytes() == (tmp_path / "expected").read_bytes()
    if which == "newest":
        assert {name.removeprefix("18/") for name in fetched(store)} == {
            "config.yaml",
            "manifest.json",
            "model.safetensors",
            "state-00000.json",
        }


def test_an_export_to_the_bucket_is_one_object_that_others_read(store, local, tmp_path):
    url = store.url("run/exported.safetensors")
    forked.onward("export", store.url(), url)
    export(local, tmp_path / "expected")
    assert store.get("run/exported.safetensors") == (tmp_path / "expected").read_bytes()
    assert describe(url) == describe(tmp_path / "expected")
    load_weights(model := toy.net(), url)
    support.assert_same_tensors(model.state_dict(), load_file(tmp_path / "expected"))


def test_inspect_reads_headers_only(store, local, tmp_path):
    assert describe(store.url()) == describe(local)
    assert fetched(store) == {"config.yaml", "18/manifest.json", "18/state-00000.json"}
    keys = ("video_sample_counter", "image_sample_counter", "iteration", "train_in_hours")
    record = {f"net.accum_{key}": torch.tensor(7) for key in keys}
    save_file({"large": torch.ones(2**20), **record}, tmp_path / "other")
    store.put("other.safetensors", (tmp_path / "other").read_bytes())
    store.bytes_read = 0
    found = describe(store.url("other.safetensors"))
    assert found == describe(tmp_path / "other") and found.stats.iterations == 7
    assert store.bytes_read < 20_000


def test_verify(store, local):
    assert forked.onward("verify", store.url()) == forked.onward("verify", local)
    store.delete(store.index()["checkpoints/step-000000010/state-00000.safetensors"][0])
    printed = forked.onward("verify", store.url(), code=1)
    assert f"step-000000010  DAMAGED  {store.url()}/checkpoints/step-000000010/state" in printed
    assert "step-000000015  ok" in printed


def test_download(store, local, tmp_path):
    forked.onward("download", store.url(), "whole")
    assert support.files_in(tmp_path / "whole") == support.files_in(local)
    forked.onward("download", store.url("run/results/texts"), "part")
    assert support.files_in(tmp_path / "part") == support.files_in(local / "results" / "texts")
    assert "exists already" in forked.onward("download", store.url(), "whole", code=1)
    store.delete(store.index()["trace.bin"][0])
    assert "trace.bin is damaged" in forked.onward("download", store.url(), "hurt", code=1)
    support.assert_same_run(tmp_path / "hurt", local)


@pytest.mark.parametrize("source", ["run", "run/checkpoints/step-000000010", "copied", "lone"])
def test_init_from(store, local, source):
    checkpoint = support.checkpoint_path(local, 10)
    store.put_folder(*((checkpoint, "lone") if source == "lone" else (local, "copied")))
    theirs, ours = (
        toy.job(init_from=place, max_steps=2)
        for place in (local if source in ("run", "copied") else checkpoint, store.url(source))
    )
    assert ours.fit().metrics == theirs.fit().metrics


def test_init_from_another_library(store, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1, n_positions=4)
    (saved := GPT2LMHeadModel(config)).save_pretrained(tmp_path / "hub", max_shard_size=400)
    store.put_folder(tmp_path / "hub", "hub")
    load_weights(model := GPT2LMHeadModel(config), store.url("hub"))
    support.assert_same_tensors(model.state_dict(), saved.state_dict())


@pytest.mark.parametrize("child_is_stored", [False, True])
def test_a_fork_has_its_parents_past(store, local, tmp_path, child_is_stored):
    source = store.url("run/checkpoints/step-000000010")
    child = store.url("child") if child_is_stored else tmp_path / "child"
    job(child, fork_from=source).fit()
    assert read_status(child).lineage[0].parent == store.url()
    if child_is_stored:
        store.copy_to(tmp_path / "child", "child")
    else:
        assert not [
            name for name in fetched(store) if name.startswith(("15", "18")) or "12" in name
        ]
    support.assert_same_run(tmp_path / "child", local)
    assert support.files_in(tmp_path / "child/results") == support.files_in(local / "results")
    job(child, fork_from=source).fit()  # A resume ignores it, without a warning.


def test_a_fork_is_not_put_inside_its_parent(store):
    with pytest.raises(InputError, match="never changes its parent"):
        toy.job(store.url("run/child"), fork_from=store.url("run/checkpoints/step-000000010"))


def test_replay(store, local):
    assert job(store.url()).replay(12).matches is True
    assert not [name for name in fetched(store) if name.endswith("tensors") and name[:2] != "10"]


@pytest.mark.filterwarnings("ignore:Applied from here on")
def test_a_checkpoint_that_is_pruned_while_it_is_read_is_not_called_damaged(store, local):
    def prune(request):
        if request.path.endswith("model.safetensors"):
            store.fault = lambda request: None
            job(store.url(), max_steps=19, keep_checkpoints=1).fit()

    store.fault = prune
    with pytest.raises(CheckpointError, match="has pruned or replaced a file"):
        load_weights(toy.net(), store.url())


def test_the_commands_of_a_yaml_job(store, tmp_path):
    options = ["training.save_network_freq=2", "training.summary_freq=1"]
    forked.onward("train", "digits", "run_dir=local", "training.max_steps=4", *options)
    forked.onward("train", "digits", f"run_dir={store.url()}", "training.max_steps=4", *options)
    shutil.rmtree(tmp_path / "cache")
    for run in ("local", store.url()):
        forked.onward("train", run, "training.max_steps=6")
    support.assert_same_run(store.copy_to(tmp_path / "copy"), tmp_path / "local")
    assert f"run_dir: {store.url()}\n" in (tmp_path / "copy/config.yaml").read_text()
    scores = [
        forked.onward("evaluate", run, "--json", "--batches=1", "--warmup=0").splitlines()[-1]
        for run in ("local", store.url())
    ]
    assert json.loads(scores[0])["validation/loss"] == json.loads(scores[1])["validation/loss"]
    assert '"matches": true' in forked.onward("replay", store.url(), "6", "--json")
