"""A run in a bucket is the run that a folder would have held."""

import os
import shutil
import signal
from pathlib import Path

import forked
import pytest
import support
import torch
import toy
from toy import At, Crash, crash

from onward import Callback
from onward.errors import (
    CheckpointError,
    DamagedCheckpointError,
    InputError,
    OnwardWarning,
    WriteError,
)
from onward.files import replace_file
from onward.loggers import CSVLogger
from onward.status import read_status
from onward.weights import load_weights


class Writes(Callback):
    def on_step_end(self, run):
        if run.step % 3 == 0:
            self.folder = run.run_dir
            run.write_result("odd name é%?#.txt", f"{run.state.model[0].weight.sum()}")
            (run.run_dir / "results" / "latest.txt").write_text(f"{run.step:03}")


def interrupt(run):
    os.kill(os.getpid(), signal.SIGTERM)


def test_a_run_resumes_on_an_empty_machine(store, tmp_path, lose_the_machine, capsys):
    writes = Writes()

    def fit(run_dir, *callbacks):
        trainer = toy.job(run_dir, callbacks=[writes, *callbacks], keep_every=4)
        trainer._loggers.append(CSVLogger())
        trainer.fit()

    fit(tmp_path / "local")
    with pytest.raises(Crash):
        fit(store.url(), At(7, crash))
    assert read_status(store.url()).state == "failed"
    lose_the_machine()
    with pytest.raises(SystemExit, match="143"):
        fit(store.url(), At(13, interrupt))
    assert store.steps()[-1] == 13
    assert read_status(store.url()).detail == "SIGTERM"
    lose_the_machine()
    fit(store.url())

    copy, local = store.copy_to(tmp_path / "copy"), tmp_path / "local"
    support.assert_same_run(copy, local)
    assert support.files_in(copy / "results") == support.files_in(local / "results")
    assert (copy / "metrics.csv").read_bytes() == (local / "metrics.csv").read_bytes()
    assert store.steps() == support.checkpoint_steps(local) == [4, 8, 12, 15, 16, 18]
    assert read_status(store.url()).attempts[1].steps_confirmed == 2
    assert not store.leftovers()
    printed = capsys.readouterr().out
    assert f"Resuming at step 13 from {store.url()}/checkpoints/step-000000013" in printed
    assert "cache" not in printed and not Path("s3:").exists()
    assert writes.folder.is_relative_to(tmp_path / "cache")
    assert not [*(tmp_path / "cache").rglob("*.safetensors")]


def test_a_resume_fetches_one_checkpoint_and_sends_nothing_twice(store):
    toy.job(store.url(), max_steps=10, cosine=False).fit()
    store.requests.clear()
    toy.job(store.url(), max_steps=12, cosine=False).fit()
    tensors = [it for it in store.requests if it.path.endswith(".safetensors")]
    assert {(it.method, it.path.split("/")[-2]) for it in tensors} == {
        ("GET", "step-000000010"),
        ("PUT", "step-000000012"),
    }
    assert len(tensors) == 4


def test_starting_a_finished_run_again_changes_no_file(store):
    toy.job(store.url()).fit()
    before = store.index()
    assert toy.job(store.url()).fit().step == 18
    assert store.index() == before


def test_a_callback_reads_an_older_checkpoint_from_the_working_folder(store, tmp_path):
    class TakesTheBest(Callback):
        def on_fit_end(self, run):
            load_weights(run.state.model, run.run_dir, "best")

    def fit(run_dir, *callbacks):
        options = {"best_metric": "train/loss", "best_mode": "max", "keep_checkpoints": 1}
        trainer = toy.job(run_dir, callbacks=[TakesTheBest(), *callbacks], **options)
        return trainer.fit().best_step, trainer.state.model.state_dict()

    best_step, expected = fit(tmp_path / "local")
    with pytest.raises(SystemExit):
        fit(store.url(), At(17, interrupt))
    assert best_step < 17
    support.assert_same_tensors(fit(store.url())[1], expected)
    assert store.steps() == [best_step, 18]


@pytest.mark.parametrize(
    ("file", "harm"),
    [
        ("model.safetensors", "flip"),
        ("state-00000.safetensors", "delete"),
        ("manifest.json", "cut"),
    ],
)
def test_a_damaged_checkpoint_is_set_aside(store, tmp_path, straight, file, harm):
    with pytest.raises(Crash):
        toy.job(store.url(), callbacks=[At(12, crash)]).fit()
    (key,) = store.index()[f"checkpoints/step-000000010/{file}"]
    content = store.get(key)
    harmed = {"flip": content[:-1] + bytes([content[-1] ^ 1]), "cut": content[:20]}
    store.put(key, harmed[harm]) if harm in harmed else store.delete(key)
    with pytest.warns(OnwardWarning, match=f"{store.url()}/checkpoints/step-000000010/{file} is d"):
        toy.job(store.url()).fit()
    assert store.index()[f"checkpoints/damaged-step-000000010/{file}"] == [key]
    store.put(key, content)
    support.assert_same_run(store.copy_to(tmp_path / "copy"), straight)


def test_with_no_sound_checkpoint_nothing_is_changed(store):
    toy.job(store.url(), max_steps=5).fit()
    before = store.index()
    store.put(before["checkpoints/step-000000005/model.safetensors"][0], b"")
    with pytest.raises(DamagedCheckpointError, match=f"No checkpoint in {store.url()}"):
        toy.job(store.url()).fit()
    assert store.index() == before and store.head()["holder"] is None


def test_a_lost_log_is_named_and_the_run_goes_on(store, tmp_path, straight):
    with pytest.raises(Crash):
        toy.job(store.url(), callbacks=[At(12, crash)]).fit()
    store.delete(store.index()["metrics.jsonl"][0])
    with pytest.warns(OnwardWarning, match="metrics.jsonl (is damaged|had 4 lines)"):
        toy.job(store.url()).fit()
    copy = store.copy_to(tmp_path / "copy")
    support.assert_same_tensors(support.saved_tensors(copy), support.saved_tensors(straight))


@pytest.mark.parametrize("harm", ["no head", "bad head", "no index", "escaping index"])
def test_a_run_that_cannot_be_listed_is_left_alone(store, harm):
    toy.job(store.url(), max_steps=2).fit()
    key = "run/onward.json" if "head" in harm else f"run/{store.head()['index']}"
    store.delete(key) if harm.startswith("no") else store.put(key, b'{"../x": [[], 0]}')
    before = store.keys().keys()
    with pytest.raises(CheckpointError, match="nothing was changed"):
        toy.job(store.url()).fit()
    assert store.keys().keys() == before


@pytest.mark.parametrize("what", ["", "checkpoints", "config.yaml"])
def test_clearing_the_cache_under_a_job_costs_the_store_nothing(store, tmp_path, straight, what):
    def clear(run):
        support.wait_until(lambda: store.steps() == [5, 10])
        (shutil.rmtree if what != "config.yaml" else os.remove)(run.run_dir / what)

    with pytest.raises(WriteError, match="deleted while the job ran"):
        toy.job(store.url(), callbacks=[At(14, clear)]).fit()
    assert store.steps() == [5, 10] and "metrics.jsonl" in store.index()


def test_a_run_folder_that_was_copied_to_the_bucket_goes_on_there(store, tmp_path, straight):
    with pytest.raises(Crash):
        toy.job(tmp_path / "local", callbacks=[At(12, crash)]).fit()
    store.put_folder(tmp_path / "local", "run")
    assert read_status(store.url()).checkpoints == [5, 10]
    toy.job(store.url()).fit()
    support.assert_same_run(store.copy_to(tmp_path / "copy"), straight)
    assert store.leftovers() <= {"run/.lock"}


def test_other_objects_and_runs_below_are_left_alone(store):
    store.put("run/notes.txt", b"mine")
    toy.job(store.url("run/inner"), max_steps=2).fit()
    theirs = store.keys()
    for steps in (2, 4):
        toy.job(store.url(), max_steps=steps, cosine=False).fit()
    assert theirs.items() <= store.keys().items()


def test_frozen_parameters_are_sent_once(store, tmp_path):
    def fit(run_dir, *callbacks):
        def head_only(weights):
            return torch.optim.AdamW([*weights][2:])

        toy.job(run_dir, optimizer=head_only, save_frozen_once=True, callbacks=callbacks).fit()

    fit(tmp_path / "local")
    with pytest.raises(Crash):
        fit(store.url(), At(12, crash))
    fit(store.url())
    support.assert_same_run(store.copy_to(tmp_path / "copy"), tmp_path / "local")
    assert sum(it.method == "PUT" and "/frozen/" in it.path for it in store.requests) == 1


def test_a_growing_file_is_not_sent_again_as_a_whole(store, tmp_path):
    class Appends(Callback):
        def on_step_end(self, run):
            support.wait_until(lambda: run.step == 1 or store.steps()[-1:] == [run.step - 1])
            if run.step == 1:  # At once: two halves that went up apart would rightly be joined.
                replace_file(run.run_dir / "grows.bin", [os.urandom(2**22)])
            else:
                with (run.run_dir / "grows.bin").open("ab") as file:
                    file.write(os.urandom(40_000))
            self.content = (run.run_dir / "grows.bin").read_bytes()

    toy.job(store.url(), callbacks=[appends := Appends()], save_network_freq=1, max_steps=10).fit()
    assert (store.copy_to(tmp_path / "copy") / "grows.bin").read_bytes() == appends.content
    assert store.bytes_written < 1.5 * len(appends.content)
    assert len(store.index()["grows.bin"]) <= 4


def test_a_large_file_goes_in_pieces_and_in_bounded_memory(store, tmp_path):
    script = tmp_path / "large.py"
    script.write_text(f"""
import tracemalloc, torch
from onward import Trainer, TrainingConf, TrainState
from onward.weights import load_weights
model = torch.nn.Linear(1, 1)
model.register_buffer("large", torch.arange(2**24 + 5, dtype=torch.float64))
state = TrainState(model, torch.optim.SGD(model.parameters()))
conf = TrainingConf(max_steps=1, batch_size=1)
tracemalloc.start()
Trainer(state, lambda m, x: m(x).sum(), torch.ones(1, 1), conf, run_dir={store.url()!r}).fit()
model.large.zero_()
load_weights(model, {store.url()!r})
assert model.large.equal(torch.arange(2**24 + 5, dtype=torch.float64))
print(tracemalloc.get_traced_memory()[1])
""")
    assert int(forked.python(script).split()[-1]) < 110 * 2**20
    assert len(store.index()["checkpoints/step-000000001/model.safetensors"]) == 9


def test_a_run_that_the_release_left_in_a_local_folder_is_mentioned(store):
    toy.job(f"./s3:/{store.bucket}/run", max_steps=2).fit()
    with pytest.warns(OnwardWarning, match="local folder ./s3:/"):
        toy.job(store.url(), max_steps=2).fit()


@pytest.mark.parametrize(
    "url",
    [
        "s3://id:hunter2@bucket/run",
        "az://container/run?sig=hunter2",
        "https://host/weights?token=hunter2",
        "simplecache::s3://hunter2",
        "s3://",
        "s3://bucket/../hunter2",
        "gs://bucket/" + "hunter2" * 100,
    ],
)
@pytest.mark.parametrize("key", ["run_dir", "init_from", "fork_from"])
def test_a_bad_url_is_refused_without_repeating_it(url, key):
    with pytest.raises(InputError) as refusal:
        toy.job(**{key: url})
    assert "hunter2" not in str(refusal.value)


def test_a_state_alone_is_not_saved_to_a_url(store):
    state = toy.job().state
    for method in (state.save_checkpoint, state.restore_checkpoint):
        with pytest.raises(InputError, match="takes a path on this machine"):
            method(store.url())
