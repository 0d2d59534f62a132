"""Two jobs can't spoil one stored run."""

import json
import os
import signal
import threading

import pytest
import ranks
import support
import toy
from toy import At

from onward.errors import CheckpointError, InputError
from onward.status import read_status


@pytest.fixture
def start():
    """Runs a function in a process. Its error's message comes through `job.error`."""
    jobs = []

    def start(function):
        ours, theirs = ranks.FORK.Pipe(duplex=False)

        def main():
            try:
                function()
            except CheckpointError as error:
                theirs.send(str(error))
                os._exit(1)

        jobs.append(job := ranks.FORK.Process(target=main))
        job.error = ours
        job.start()
        return job

    yield start
    for job in jobs:
        job.kill()
        job.join()


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setenv("ONWARD_LEASE_SECONDS", "1")


def test_a_second_live_job_is_refused(store, tmp_path, straight, start, monkeypatch):
    monkeypatch.setenv("ONWARD_LEASE_SECONDS", "6")
    go_on = ranks.FORK.Event()
    first = start(lambda: toy.job(store.url(), callbacks=[At(7, lambda _: go_on.wait())]).fit())
    support.wait_until(store.steps)
    assert read_status(store.url()).state == "running"
    with pytest.raises(CheckpointError, match=rf"Another job \(process {first.pid} on .* is runn"):
        toy.job(store.url()).fit()
    go_on.set()
    first.join()
    assert first.exitcode == 0
    support.assert_same_run(store.copy_to(tmp_path / "copy"), straight)


def test_of_jobs_that_start_together_one_runs(store, start, monkeypatch):
    monkeypatch.setenv("ONWARD_LEASE_SECONDS", "6")
    together, go_on = threading.Barrier(3), ranks.FORK.Event()

    def race(request):
        if request.path.endswith("onward.json") and "if-none-match" in request.headers:
            together.wait()

    store.fault, waits = race, At(1, lambda _: go_on.wait())
    jobs = [start(toy.job(store.url(), callbacks=[waits]).fit) for _ in range(3)]
    support.wait_until(lambda: [job.exitcode for job in jobs].count(1) == 2)
    go_on.set()
    support.wait_until(lambda: 0 in [job.exitcode for job in jobs])
    assert len(read_status(store.url()).attempts) == 1 and not store.leftovers()


def test_a_dead_job_on_another_machine_is_replaced(store, tmp_path, straight, start):
    def die(run):
        support.wait_until(lambda: store.steps() == [5])
        os.kill(os.getpid(), signal.SIGKILL)

    start(toy.job(store.url(), callbacks=[At(7, die)]).fit).join()
    assert read_status(store.url()).headline().startswith("interrupted")
    head = store.head()
    head["holder"]["host"] = "another-machine"
    store.put("run/onward.json", json.dumps(head).encode())
    toy.job(store.url()).fit()
    support.assert_same_run(store.copy_to(tmp_path / "copy"), straight)


MOMENTS = {
    "in an upload": lambda request: "step-000000010" in request.path,
    "before its commit": lambda request: request.path.endswith("index.json"),
    "in its commit": lambda request: "if-match" in request.headers,
    "in a deletion": lambda request: request.method == "POST",
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_paused_job_that_wakes_up_commits_nothing(store, tmp_path, straight, start, moment):
    """Its request is held back too, and lands after its successor has finished."""
    armed, paused, woken = ranks.FORK.Event(), threading.Event(), threading.Event()

    def pause(request):
        if armed.is_set() and not paused.is_set() and MOMENTS[moment](request):
            os.kill(first.pid, signal.SIGSTOP)
            paused.set()
            woken.wait()

    def arm(run):
        support.wait_until(lambda: store.steps() == [5])
        armed.set()

    def spoil(run):
        support.wait_until(lambda: store.head()["job"] == 2)
        run.state.model[0].weight.data.zero_()

    store.fault = pause
    first = start(toy.job(store.url(), callbacks=[At(9, arm), At(11, spoil)]).fit)
    assert paused.wait(60)
    toy.job(store.url()).fit()
    head = store.head()
    woken.set()
    os.kill(first.pid, signal.SIGCONT)
    first.join()
    assert first.exitcode == 1 and "has taken over" in first.error.recv()
    assert store.head() == head
    support.assert_same_run(store.copy_to(tmp_path / "copy"), straight)
    toy.job(store.url()).fit()
    assert not store.leftovers()


def test_a_run_that_is_deleted_under_its_job_ends_it(store):
    delete = At(3, lambda _: store.delete("run/onward.json"))
    with pytest.raises(CheckpointError, match="was deleted while this job ran"):
        toy.job(store.url(), callbacks=[delete], max_steps=10**6).fit()


def test_status_follows_a_live_job_between_its_saves(store):
    def look(run):
        support.wait_until(lambda: "train/loss" in read_status(store.url()).last)
        seen.append(read_status(store.url()))

    seen = []
    toy.job(store.url(), callbacks=[At(9, look)], save_network_freq=100).fit()
    assert seen[0].state == "running" and seen[0].checkpoints == []


def test_a_bad_lease_is_refused(store, monkeypatch):
    monkeypatch.setenv("ONWARD_LEASE_SECONDS", "soon")
    with pytest.raises(InputError, match="ONWARD_LEASE_SECONDS must be a number"):
        toy.job(store.url()).fit()
