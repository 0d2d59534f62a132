"""A job that hangs is ended and explained, and one whose data hangs can still be saved."""

import ctypes
import os
import signal
import threading
import time

import pytest
import ranks
import support
import toy
from toy import At, Noisy, StatefulStream

from onward import Callback, Data
from onward.callbacks import PerformanceCallback
from onward.errors import InputError, OnwardWarning
from onward.status import read_status
from onward.weights import load_weights

SECONDS = 1 / 60


def in_a_process(function):
    (job := ranks.FORK.Process(target=function)).start()
    try:
        job.join(120)
        return job.exitcode
    finally:
        job.kill()


def sleep():
    time.sleep(600)


class Hangs:
    """A dataset that calls `hang` at one of its reads."""

    def __init__(self, reads, hang=sleep, length=22):
        self.examples, self.reads, self.hang = Noisy(length), [reads], hang

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        self.reads[0] -= 1
        if self.reads[0] == 0:
            self.hang()
        return self.examples[index]


def stream(reads, hang=sleep):
    examples = StatefulStream(22)
    examples.examples = Hangs(reads, hang)
    return examples


def signal_and_sleep(job=None):
    """Schedulers and launchers signal every rank."""
    for pid in job or [os.getpid()]:
        os.kill(pid, signal.SIGTERM)
    while True:
        try:
            sleep()
        except Exception:
            continue


def stuck_loss(model, batch):
    if stuck_loss.now:
        stuck_loss.now()
    return toy.regression_loss(model, batch)


def stuck_after(step, hang=sleep, rank=0):
    stuck_loss.now = None
    arm = At(step, lambda run: run.rank == rank and setattr(stuck_loss, "now", hang))
    return {"loss_fn": stuck_loss, "callbacks": [arm]}


def deep_down(levels=120):
    return deep_down(levels - 1) if levels else sleep()


def hold_the_interpreter():
    ctypes.PyDLL(None).sleep(600)


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr("onward.fit.data_wait._PATIENCE_SECONDS", 0.3)


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    toy.job(folder := tmp_path_factory.mktemp("straight") / "run").fit()
    return folder


@pytest.mark.parametrize(
    ("options", "code", "where"),
    [
        (lambda: stuck_after(7, deep_down), 124, "rank 0 in sleep (test_hangs.py:"),
        (lambda: stuck_after(7, hold_the_interpreter), 1, "rank 0 in hold_the_interpreter ("),
        (lambda: {"data": Hangs(28), "num_workers": 1}, 124, "a data worker of rank 0 in sleep ("),
    ],
    ids=["loss", "interpreter", "worker"],
)
def test_a_hang_ends_the_job_and_status_says_where(tmp_path, straight, options, code, where):
    run = tmp_path / "run"
    job = toy.job(run, hang_timeout_minutes=2 * SECONDS, **options())
    assert in_a_process(job.fit) == code
    status = read_status(run)
    assert status.state == "stalled" and status.detail.startswith(where)
    assert status.step == 7 or code == 1
    assert "test_hangs.py" in (run / "stacks/000001/rank-00000.txt").read_text()

    toy.job(run, hang_timeout_minutes=5).fit()
    support.assert_same_run(run, straight)
    assert read_status(run).state == "finished"
    assert [path.name for path in (run / "stacks").iterdir()] == ["000001"]


def test_a_hang_before_the_first_step(tmp_path):
    class Stuck(Callback):
        def on_fit_start(self, run):
            sleep()

    job = toy.job(tmp_path / "run", callbacks=[Stuck()], hang_timeout_minutes=SECONDS / 2)
    assert in_a_process(job.fit) == 124
    assert read_status(tmp_path / "run").state == "stalled"
    toy.job(tmp_path / "run").fit()
    assert read_status(tmp_path / "run").state == "finished"


def test_without_a_run_folder_the_stacks_are_printed(capfd):
    assert in_a_process(toy.job(hang_timeout_minutes=2 * SECONDS, **stuck_after(2)).fit) == 124
    printed = capfd.readouterr().err
    assert "in stuck_loss" in printed and "Stalled at step 2" in printed


def test_one_stuck_rank_ends_all_with_their_stacks(tmp_path):
    def fit(rank):
        toy.job(tmp_path / "run", hang_timeout_minutes=3 * SECONDS, **stuck_after(3, rank=1)).fit()

    assert ranks.outcomes(2, fit) == [None, None]
    status = read_status(tmp_path / "run")
    assert status.headline().startswith("stalled at step 3 of 18 (rank 1 in sleep (test_hangs.py")
    assert "in backward" in (tmp_path / "run/stacks/000001/rank-00000.txt").read_text()


def test_a_rank_that_waits_for_anothers_progress_is_no_hang(tmp_path):
    """Rank 0 alone reads a long checkpoint, say."""

    def keep_busy(run):
        deadline = time.monotonic() + 4
        while run.rank == 0 and time.monotonic() < deadline:
            load_weights(toy.net(), support.checkpoint_path(run.run_dir, 5))
            time.sleep(0.05)

    def fit(rank):
        options = {"callbacks": [At(11, keep_busy)], "hang_timeout_minutes": 3 * SECONDS}
        return toy.job(tmp_path / "run", **options).fit().step

    assert ranks.results(2, fit) == [18, 18]
    assert not (tmp_path / "run" / "stacks").exists()


class Starts(Callback):
    starts = 0

    def on_batch_start(self, run):
        self.starts += 1
        run.log(starts=self.starts)

    def on_checkpoint_save(self, run, checkpoint):
        checkpoint["starts"] = self.starts

    def on_checkpoint_load(self, run, checkpoint):
        self.starts = checkpoint["starts"]


CASES = {
    "no line": (lambda hang: {"data": Hangs(28, hang)}, 7),
    "after a line": (lambda hang: {"data": Hangs(32, hang)}, 8),
    "in a save": (lambda hang: {"data": Hangs(22, hang)}, 5),
    "a worker": (lambda hang: {"data": Hangs(28, hang), "num_workers": 1}, None),
    "a hook": (
        lambda hang: {"data": Hangs(28, hang), "num_workers": 1, "callbacks": [Starts()]},
        None,
    ),
    "a stream": (lambda hang: {"data": stream(32, hang), "callbacks": [Starts()]}, 7),
    "validation": (lambda hang: {"validation": Hangs(11, hang, length=7)}, 10),
}


@pytest.mark.parametrize("case", CASES)
def test_a_signal_saves_the_last_finished_step_while_the_data_hangs(tmp_path, case):
    (options, step), job = CASES[case], [os.getpid()]
    toy.job(tmp_path / "straight", **options(lambda: None)).fit()
    with pytest.raises(SystemExit, match="143"):
        if step is None:  # A worker reads ahead, so the signal must wait.
            step, hanging = 7, options(sleep)
            later = At(7, lambda _: _signal_soon())
            hanging["callbacks"] = [*hanging.get("callbacks", []), later]
        else:
            hanging = options(lambda: signal_and_sleep(job))
        toy.job(tmp_path / "run", **hanging).fit()
    assert support.checkpoint_steps(tmp_path / "run")[-1] == step
    toy.job(tmp_path / "run", **options(lambda: None)).fit()
    support.assert_same_run(tmp_path / "run", tmp_path / "straight")


def _signal_soon():
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()


def test_the_time_limit_does_too(tmp_path, straight):
    with pytest.raises(SystemExit, match="143"):
        toy.job(tmp_path / "run", data=Hangs(28), time_limit_minutes=1.5 * SECONDS).fit()
    assert read_status(tmp_path / "run").detail == "the time limit"
    toy.job(tmp_path / "run").fit()
    support.assert_same_run(tmp_path / "run", straight)


@pytest.mark.parametrize("kind", ["dataset", "stream", "validation stream"])
def test_all_ranks_save_when_the_data_of_one_hangs(tmp_path, kind):
    pids = ranks.FORK.Array("i", 2)

    def options(hang):
        if kind == "validation stream":
            return {"validation": stream(30, hang)}
        return {"data": Hangs(13, hang) if kind == "dataset" else stream(32, hang)}

    def interrupted(rank):
        pids[rank] = os.getpid()
        toy.job(tmp_path / "straight", **options(lambda: None)).fit()
        with pytest.raises(SystemExit, match="143"):
            toy.job(tmp_path / "run", **options(lambda: rank and signal_and_sleep(pids))).fit()
        assert support.checkpoint_steps(tmp_path / "run")[-1] == (10 if "valid" in kind else 7)
        toy.job(tmp_path / "run", **options(lambda: None)).fit()

    ranks.results(2, interrupted)
    support.assert_same_run(tmp_path / "run", tmp_path / "straight")


def test_a_generator_that_was_cut_off_is_not_taken_for_finished():
    def examples():
        yield from toy.Stream(22)
        signal_and_sleep()

    job = toy.job(data=examples(), max_epochs=1, cosine=False)
    with pytest.raises(SystemExit), pytest.warns(OnwardWarning, match="is an iterator"):
        job.fit()
    with pytest.raises(InputError, match="Build the stream again"):
        job.fit()


@pytest.mark.parametrize("holder", ["extras", "callback"])
def test_a_load_that_changes_saved_state_is_waited_for(tmp_path, holder):
    class Counting(Hangs):
        total = 0

        def __getitem__(self, index):
            self.total += 1
            x, y, ids = super().__getitem__(index)
            return x + self.total / 100, y, ids

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    class Keeps(Callback):
        def __init__(self, data):
            self.data = data

        def on_checkpoint_save(self, run, checkpoint):
            checkpoint.update(self.data.state_dict())

        def on_checkpoint_load(self, run, checkpoint):
            self.data.load_state_dict(checkpoint)

    def fit(name, data):
        kept = {"extras": {"data": data}} if holder == "extras" else {"callbacks": [Keeps(data)]}
        toy.job(tmp_path / name, data=data, **kept).fit()

    def slow():
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1)

    fit("straight", Counting(0))
    with pytest.raises(SystemExit):
        fit("run", Counting(28, slow))
    fit("run", Counting(0))
    support.assert_same_run(tmp_path / "run", tmp_path / "straight")


def test_a_dataset_sees_the_epoch_of_the_step_that_it_is_read_for(tmp_path):
    class Asks(Noisy, Callback):
        def on_fit_start(self, run):
            self.run, self.epochs = run, []

        def __getitem__(self, index):
            self.epochs.append(self.run.epoch)
            return super().__getitem__(index)

    data = Asks(4)
    toy.job(tmp_path, data=data, callbacks=[data], max_steps=3, save_network_freq=2).fit()
    assert data.epochs[:12] == [0] * 4 + [1] * 4 + [2] * 4


def test_a_slow_filling_of_a_shuffle_buffer_is_progress():
    class Slow(toy.Stream):
        def __iter__(self):
            return (time.sleep(0.03) or example for example in super().__iter__())

    data = Data(Slow(100), shuffle_buffer=80)
    assert (
        in_a_process(toy.job(data=data, max_steps=1, hang_timeout_minutes=1.5 * SECONDS).fit) == 0
    )


def test_a_steps_time_includes_its_loading(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    class Slow(Noisy):
        def __getitem__(self, index):
            clock[0] += 1
            return super().__getitem__(index)

    job = toy.job(data=Slow(), callbacks=[PerformanceCallback(warmup=0)], max_steps=4)
    assert job.fit().metrics["performance/train/total_time_s"] == 16
