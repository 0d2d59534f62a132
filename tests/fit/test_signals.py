"""Real signals to real processes. They are forked, which saves loading torch for each."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest
import support
import toy

from onward import Callback

FORK = multiprocessing.get_context("fork")


class Pause(Callback):
    """Tells the test that the run is in a step's hook, and waits there for its word."""

    def __init__(self, hook, step):
        self.where, self.reached, self.go_on = (hook, step), FORK.Semaphore(0), FORK.Semaphore(0)

    def meet(self, hook, run):
        if (hook, run.step) == self.where:
            self.reached.release()
            self.go_on.acquire(timeout=60)

    def on_batch_start(self, run):
        self.meet("step", run)

    def on_validation_step(self, run, batch, outputs):
        self.meet("validation", run)


@pytest.fixture
def paused(tmp_path):
    """Starts the toy job with two workers, in a process group of its own."""
    started = []

    def start(hook, step):
        def main():
            os.setsid()
            toy.job(tmp_path, callbacks=[pause], num_workers=2).fit()

        pause = Pause(hook, step)
        started.append(process := FORK.Process(target=main))
        process.start()
        assert pause.reached.acquire(timeout=60)
        return process, pause

    yield start
    for process in started:
        process.kill()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("reference")
    toy.job(run_dir).fit()
    return run_dir


def exit_code(process):
    process.join(30)
    return process.exitcode


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_to_the_whole_group_finishes_the_step_and_saves(
    paused, tmp_path, reference, number
):
    process, pause = paused("step", 6)
    os.killpg(process.pid, number)
    pause.go_on.release()
    assert exit_code(process) == 128 + number and support.checkpoint_steps(tmp_path) == [5, 7]
    toy.job(tmp_path).fit()
    support.assert_same_run(tmp_path, reference)


def test_a_validation_is_dropped_and_redone(paused, tmp_path, reference):
    process, pause = paused("validation", 10)
    os.killpg(process.pid, signal.SIGTERM)
    pause.go_on.release()  # for one batch only
    assert exit_code(process) == 143 and support.checkpoint_steps(tmp_path) == [5, 10]
    assert support.read_log(tmp_path)[-1]["step"] < 10
    toy.job(tmp_path).fit()
    support.assert_same_run(tmp_path, reference)


@pytest.mark.filterwarnings("ignore")
def test_a_second_ctrl_c_leaves_without_finishing_the_step(paused, tmp_path):
    process, _ = paused("step", 3)
    deadline = time.monotonic() + 30
    while process.is_alive() and time.monotonic() < deadline:
        os.kill(process.pid, signal.SIGINT)
        process.join(0.5)
    assert process.exitcode not in (None, 0) and support.checkpoint_steps(tmp_path) == []


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="reads Linux's /proc")
def test_a_kill_leaves_neither_a_lock_nor_workers(paused, tmp_path, reference):
    def alive(pid):
        status = Path(f"/proc/{pid}/stat")
        try:
            return status.read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    process, _ = paused("step", 8)
    workers = [
        pid
        for pid in (int(path.name) for path in Path("/proc").glob("[0-9]*"))
        if pid != process.pid and alive(pid) and os.getpgid(pid) == process.pid
    ]
    assert len(workers) == 2
    for pid in workers:  # so that they are still there when the next job asks for the lock
        os.kill(pid, signal.SIGSTOP)
    process.kill()
    support.wait_until(lambda: not alive(process.pid))
    try:
        toy.job(tmp_path).fit()
    finally:
        for pid in filter(alive, workers):
            os.kill(pid, signal.SIGCONT)
    support.assert_same_run(tmp_path, reference)
    support.wait_until(lambda: not any(map(alive, workers)), timeout=20)


def test_handlers_are_restored():
    def mine(*_):
        raise AssertionError

    before, ctrl_c = signal.signal(signal.SIGUSR1, mine), signal.getsignal(signal.SIGINT)
    try:
        with pytest.raises(toy.Crash):
            toy.job(callbacks=[toy.At(2, toy.crash)]).fit()
        assert signal.getsignal(signal.SIGUSR1) is mine
        assert signal.getsignal(signal.SIGINT) is ctrl_c
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_process_that_a_callback_forks_can_still_be_terminated():
    def idle(started):
        started.release()
        for _ in range(600):  # A signal that comes just before a sleep is handled only after it.
            time.sleep(0.1)

    def fork_and_terminate(run):
        started = FORK.Semaphore(0)
        child = FORK.Process(target=idle, args=(started,))
        child.start()
        started.acquire()
        child.terminate()
        assert exit_code(child) == -signal.SIGTERM

    assert toy.job(callbacks=[toy.At(2, fork_and_terminate)]).fit().step == 18
