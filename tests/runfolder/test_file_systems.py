"""Run folders that move, and file systems that lack something."""

import errno
import fcntl
import io
import json
import os
import shutil
import stat
from pathlib import Path

import forked
import pytest
import support

from onward.errors import CheckpointError, InputError, WriteError
from onward.status import read_status


def refuse(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("step", [6, 8, 12], ids=["a line", "a save", "the end"])
@pytest.mark.parametrize("copied_back", [False, True])
def test_a_folder_that_is_moved_under_its_job_stays_one_run(
    tmp_path, run_dir, train, reference, contents, step, copied_back
):
    moved, seen = tmp_path / "moved", {}

    def move(_):
        run_dir.rename(moved)
        if copied_back:
            shutil.copytree(moved, run_dir)
        seen.update(contents(tmp_path))

    with pytest.raises(WriteError, match="was moved, replaced or deleted"):
        train(run_dir, {step: move})
    assert contents(tmp_path) == seen and run_dir.exists() == copied_back
    train(moved)
    support.assert_same_run(moved, reference)


def test_no_result_brings_a_deleted_folder_back(run_dir, train):
    def delete(run):
        shutil.rmtree(run_dir)
        run.write_result("late.txt", "")

    with pytest.raises(WriteError, match="deleted"):
        train(run_dir, {6: delete})
    assert not run_dir.exists()


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP, errno.EIO])
def test_a_folder_may_lack_fsync_but_not_fail_in_it(run_dir, train, reference, monkeypatch, number):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            refuse(number)()

    monkeypatch.setattr(os, "fsync", fsync)
    if number == errno.EIO:
        with pytest.raises(WriteError, match="Input/output error"):
            train(run_dir)
    else:
        train(run_dir)
        support.assert_same_run(run_dir, reference)


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_without_flock_a_kill_on_another_host_is_explained(
    run_dir, train, kill, reference, monkeypatch
):
    monkeypatch.setattr(fcntl, "flock", refuse(errno.ENOSYS))
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "elsewhere")
        kill(run_dir, 6)
    with pytest.raises(CheckpointError, match=f"has no flock.*delete {run_dir}/.lock"):
        train(run_dir)
    assert read_status(run_dir).state == "running"
    attempt = run_dir / "attempts/000001.json"
    attempt.write_text(json.dumps(json.loads(attempt.read_text()) | {"updated": 0}))
    assert read_status(run_dir).state == "interrupted"
    (run_dir / ".lock").unlink()
    train(run_dir)
    support.assert_same_run(run_dir, reference)


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_that_refuses_flock_is_named(run_dir, train, monkeypatch, number):
    monkeypatch.setattr(fcntl, "flock", refuse(number))
    with pytest.raises(CheckpointError, match="refuses flock"):
        train(run_dir)


def test_on_a_full_disk_keeping_fewer_checkpoints_makes_room(
    run_dir, train, kill, contents, monkeypatch, tmp_path
):
    def used():
        return sum(path.stat().st_size for path in run_dir.rglob("*") if path.is_file())

    class File(io.FileIO):
        def write(self, data):
            if used() + len(data) > capacity:
                refuse(errno.ENOSPC)()
            return super().write(data)

    def limited_open(path, mode="r", *args, real=io.open, **kwargs):
        return File(path, mode) if mode in ("wb", "ab") else real(path, mode, *args, **kwargs)

    train(tmp_path / "straight", max_steps=16)
    kill(run_dir, 14, max_steps=16)
    capacity = used()
    monkeypatch.setattr(io, "open", limited_open)
    with pytest.raises(WriteError, match="No space left"):
        train(run_dir, max_steps=16)
    train(run_dir, max_steps=16, keep_checkpoints=1)
    support.assert_same_run(run_dir, tmp_path / "straight")


@pytest.mark.parametrize("url", ["file:///run", "simplecache::s3://b", Path("hdfs://b/run")])
def test_a_url_of_another_kind_is_no_run_dir(tmp_path, train, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="can't use a URL that begins with.*Give a path"):
        train(url)
    assert not [*tmp_path.iterdir()]


def test_it_is_refused_from_yaml_too(tmp_path):
    output = forked.onward("train", "wave", "run_dir=ftp://b/r", cwd=tmp_path, code=1)
    assert "begins with ftp://" in output and "Traceback" not in output
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("name", ["12:30", "lr:0.1/run", "./s3:/bucket"])
def test_a_colon_alone_makes_no_url(tmp_path, train, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    train(name, max_steps=1)
    assert support.checkpoint_steps(tmp_path / name) == [1]
