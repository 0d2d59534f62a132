"""Saving on a disk that is slow, or that fails."""

import errno
import os
import shutil
import signal
import threading
from itertools import count

import pytest
import support
import torch
import toy
from disk import Disk, Power
from safetensors.torch import load_file

from onward import Callback
from onward.checkpoint.manifest import verify
from onward.errors import WriteError


def job(run_dir, **options):
    """Saves at 2 and 4. Each save replaces the only checkpoint that is kept."""
    settings = {"max_steps": 4, "save_network_freq": 2, "keep_checkpoints": 1, "summary_freq": 1}
    return toy.job(run_dir, **settings, **options)


@pytest.mark.parametrize("redone", [False, True], ids=["new step", "same step again"])
@pytest.mark.parametrize("fault", ["full disk", "kill"])
def test_each_file_operation_of_a_save_may_fail(tmp_path, monkeypatch, fault, redone):
    job(reference := tmp_path / "reference").fit()
    # A signal at the last step saves it without its validation, so the resume saves it again.
    term = toy.At(4 if redone else 2, lambda run: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        job(begun := tmp_path / "begun", callbacks=[term]).fit()

    for failing in count(1):

        def fail(operation, failing=failing):
            if fault == "kill" and operation >= failing:
                raise Power
            if operation == failing:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        class Arm(Callback):
            def on_validation_end(self, run, metrics):
                self.disk = Disk(patch, run.run_dir, fail)

        run_dir = shutil.copytree(begun, tmp_path / str(failing))
        with monkeypatch.context() as patch:
            try:
                job(run_dir, callbacks=[arm := Arm()]).fit()
            except WriteError as error:
                assert str(run_dir) in str(error) and "No space left" in str(error)
            except Power:
                pass
        if len(arm.disk.operations) < failing:
            break
        kept = [*run_dir.glob("checkpoints/step-*"), *run_dir.glob("checkpoints/.replaced-*")]
        assert verify(kept[0]).step in (2, 4)
        assert all(verify(path) for path in run_dir.glob("checkpoints/step-*"))
        job(run_dir).fit()
        support.assert_same_run(run_dir, reference)
        assert os.listdir(run_dir / "checkpoints") == ["step-000000004"]  # noqa: PTH208
    assert failing > 30


def test_files_are_flushed_before_the_commit_and_pruned_after_it(tmp_path, monkeypatch):
    disk = Disk(monkeypatch, tmp_path, lambda _: None)
    job(tmp_path, save_in_background=False).fit()
    names = [name for name, _ in disk.operations]
    first, commit, prune = (index for index, name in enumerate(names) if name == "rename")
    assert ".draft-step-000000004" in disk.operations[commit][1]
    assert disk.operations[prune][1].endswith("step-000000002")
    # The last commit's folder; the log and its folder; four files and the draft.
    assert names[first:commit].count("fsync") == 1 + 2 + 5
    assert names[commit:prune].count("fsync") == 1


def test_a_slow_save_holds_its_own_step_and_the_next_one_waits(tmp_path, monkeypatch):
    step_9 = threading.Event()

    def slow(_):
        assert threading.current_thread() is threading.main_thread() or step_9.wait(60)

    Disk(monkeypatch, tmp_path, slow)
    options = {"run_dir": tmp_path, "callbacks": [toy.At(9, lambda run: step_9.set())]}
    toy.dial(-torch.ones(1), max_steps=15, save_network_freq=5, options=options).fit()
    for step in (5, 10, 15):
        saved = load_file(support.checkpoint_path(tmp_path, step) / "model.safetensors")
        assert saved["weight"] == step


def test_a_failed_background_save_stops_the_run_at_the_next_step(tmp_path, monkeypatch):
    def full(_):
        if threading.current_thread() is not threading.main_thread():
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    def await_the_writer(run):
        for thread in threading.enumerate():
            if thread.name == "onward-save":
                thread.join()

    def fail_from_now(run):
        await_the_writer(run)
        Disk(monkeypatch, tmp_path, full)

    callbacks = [toy.At(7, fail_from_now), toy.At(11, await_the_writer)]
    trainer = toy.job(tmp_path, callbacks=callbacks)
    with pytest.raises(WriteError, match=f"{tmp_path}.*Read-only"):
        trainer.fit()
    assert trainer.state.step == 11 and verify(support.checkpoint_path(tmp_path)).step == 5
