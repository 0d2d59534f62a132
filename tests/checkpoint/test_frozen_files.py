"""The frozen files on disk: damage, failing writes, pruning and copies."""

import errno
import json
import os
import shutil
from itertools import count

import forked
import pytest
import support
import toy
import tuning
from disk import Disk, Power
from interruptions import job
from tuning import frozen_files
from yaml_job import job as yaml_job  # noqa: F401

from onward.checkpoint.manifest import verify
from onward.checkpoint.store import Store
from onward.errors import DamagedCheckpointError, InputError, OnwardWarning, WriteError
from onward.weights import describe, export, load_weights

ONCE = {"save_frozen_once": True}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    (trainer := job(tmp_path_factory.mktemp("finished") / "run", tuning.plain, **ONCE)).fit()
    return trainer


@pytest.fixture
def run_dir(finished, tmp_path):
    return shutil.copytree(finished.run_dir, tmp_path / "run")


def assert_loads(source, trainer):
    load_weights(model := tuning.network(), source)
    support.assert_same_tensors(model.state_dict(), trainer.state.model.state_dict())


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("damage", "said"), [(flip_a_bit, "checksum"), (os.remove, "missing")])
def test_every_reader_names_a_damaged_file_and_its_remedy_works(run_dir, finished, damage, said):
    (file,) = frozen_files(run_dir)
    damage(file)
    before, new = contents(run_dir), run_dir.parent / "new"
    for read in (
        job(run_dir, tuning.plain, **ONCE).fit,
        job(new, lambda: tuning.plain() | {"init_from": run_dir}).fit,
        lambda: export(run_dir, run_dir.parent / "out", trainable=True),
        lambda: export(support.checkpoint_path(run_dir), run_dir.parent / "out"),
        lambda: Store(new).copy_in(support.checkpoint_path(run_dir)),
    ):
        with pytest.raises(DamagedCheckpointError, match=f"{said}.* another run_dir") as caught:
            read()
        assert str(caught.value).count(str(file)) == 1
    assert contents(run_dir) == before
    assert forked.onward("verify", run_dir, code=1).count("DAMAGED") == 3

    job(new, tuning.plain, max_steps=1, **ONCE).fit()
    shutil.copy(new / "frozen" / file.name, file)
    assert_loads(run_dir, finished)


def test_a_checkpoint_that_was_copied_away_says_what_it_lacks(run_dir, finished, tmp_path):
    away = shutil.copytree(support.checkpoint_path(run_dir), tmp_path / "far" / "away" / "best")
    (file,) = frozen_files(run_dir)
    for read in (describe, verify, lambda path: load_weights(tuning.network(), path)):
        with pytest.raises(DamagedCheckpointError, match=f"{file.name}.*into {away / 'frozen'}"):
            read(away)
    shutil.copytree(run_dir / "frozen", away / "frozen")
    shutil.rmtree(run_dir)
    assert_loads(away, finished)


def test_a_checkpoint_finds_its_file_by_any_path(run_dir, finished, tmp_path, monkeypatch):
    newest = support.checkpoint_path(run_dir)
    (tmp_path / "latest").symlink_to(newest)
    assert_loads(tmp_path / "latest", finished)
    export(newest / "model.safetensors", tmp_path / "whole")
    assert_loads(tmp_path / "whole", finished)
    monkeypatch.chdir(newest)
    assert_loads(".", finished)
    monkeypatch.chdir(tmp_path)
    (run_dir / "checkpoints").symlink_to((run_dir / "checkpoints").rename(tmp_path / "scratch"))
    assert_loads(run_dir, finished)


def test_an_export_may_not_replace_a_frozen_file(run_dir):
    with pytest.raises(InputError, match="must not change"):
        export(run_dir, *frozen_files(run_dir))


def test_copy_in_brings_the_frozen_file_along(run_dir, finished, tmp_path):
    Store(fork := tmp_path / "fork").copy_in(support.checkpoint_path(run_dir, 8))
    shutil.copy(run_dir / "metrics.jsonl", fork)
    shutil.copytree(run_dir / "attempts", fork / "attempts")
    shutil.rmtree(run_dir)
    with pytest.warns(OnwardWarning, match="saved at step 12"):
        job(fork, tuning.plain, **ONCE).fit()
    assert_loads(fork, finished)
    assert len(frozen_files(fork)) == 1


@pytest.mark.parametrize("damage", [flip_a_bit, os.remove])
def test_a_file_that_is_lost_under_the_job_is_written_again(tmp_path, finished, damage):
    def lose(run):
        (file,) = frozen_files(tmp_path)
        os.utime(file, (0, 0))  # The clock may be too coarse for a run as short as this.
        damage(file)

    job(tmp_path, tuning.plain, toy.At(5, lose), save_in_background=False, **ONCE).fit()
    assert_loads(tmp_path, finished)
    assert verify(support.checkpoint_path(tmp_path, 4))


@pytest.mark.parametrize("damaged", ["manifest.json", "model.safetensors", None])
def test_a_file_stays_for_a_checkpoint_that_is_set_aside_or_renamed(run_dir, finished, damaged):
    newest, settings = support.checkpoint_path(run_dir), {"max_steps": 16, "keep_checkpoints": 1}
    (note := run_dir / "frozen" / "notes.txt").touch()
    if damaged:
        flip_a_bit(newest / damaged)
        with pytest.warns(OnwardWarning, match="set aside"):
            job(run_dir, tuning.plain, **settings).fit()
        flip_a_bit((kept := newest.with_name(f"damaged-{newest.name}")) / damaged)
    else:
        kept = shutil.copytree(newest, newest.with_name("favourite"))
        job(run_dir, tuning.plain, **settings).fit()
    assert_loads(kept, finished)
    shutil.rmtree(kept)
    job(run_dir, tuning.plain, **settings | {"max_steps": 17}).fit()
    assert frozen_files(run_dir) == [note]


@pytest.mark.parametrize("fault", ["full disk", "kill"])
def test_each_operation_on_the_frozen_files_and_after_it_may_fail(tmp_path, monkeypatch, fault):
    """The start writes one file. Step 1 changes all of it, so step 2 writes another."""

    def change(run):
        for parameter in run.state.model[:4].parameters():
            parameter.data *= 0.5

    def small_job(run_dir, **settings):
        settings |= {"max_steps": 2, "save_network_freq": 1, "keep_checkpoints": 1}
        return job(run_dir, tuning.plain, toy.At(1, change), save_in_background=False, **settings)

    (reference := small_job(tmp_path / "reference")).fit()
    with monkeypatch.context() as patch:
        disk = Disk(patch, tmp_path, lambda _: None)
        small_job(tmp_path / "counted", **ONCE).fit()
    touches = [n for n, (_, path) in zip(count(1), disk.operations) if "/frozen" in path]
    assert len(touches) > 10

    for failing in sorted({*touches, *(n + 1 for n in touches), *(n + 4 for n in touches)}):

        def fail(operation, failing=failing):
            if fault == "kill" and operation >= failing:
                raise Power
            if operation == failing:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        run_dir = tmp_path / str(failing)
        with monkeypatch.context() as patch:
            Disk(patch, run_dir, fail)
            try:
                small_job(run_dir, **ONCE).fit()
            except WriteError as error:
                assert str(run_dir) in str(error) and "No space left" in str(error)
                attempt = json.loads((run_dir / "attempts" / "000001.json").read_text())
                assert attempt["outcome"] == "failed"
            except Power:
                pass
        assert all(verify(path) for path in run_dir.glob("checkpoints/step-*"))
        small_job(run_dir, **ONCE).fit()
        assert_loads(run_dir, reference)
        assert frozen_files(run_dir) == [*describe(run_dir).frozen_files]


def test_the_commands_from_a_yaml_job(yaml_job):  # noqa: F811
    with (yaml_job.parent / "mine.py").open("a") as code:
        code.write("def tuned(width):\n    net = Net(width)\n")
        code.write("    net[0].requires_grad_(False)\n    return net\n")
    overrides = "model._target_=mine.tuned", "training.save_frozen_once=true", "run_dir=run"
    forked.onward("train", yaml_job, *overrides)
    (file,) = describe("run").frozen_files
    assert f"frozen/{file.name}  ok" in forked.onward("verify", "run")
    shown = forked.onward("inspect", "run")
    assert file.name in shown and "4 tensors" in shown
    assert "trained part" in forked.onward("export", "run", "head.safetensors", "--trainable")
    shown = json.loads(forked.onward("inspect", "head.safetensors", "--json"))
    assert [*shown["tensors"]] == ["2.bias", "2.weight"]
    assert shown["left_out"] == ["0.bias", "0.weight"]
    refusal = forked.onward("export", "run", "out", "--extra", "teacher", code=1)
    assert "no extra named 'teacher'. It has none." in refusal
