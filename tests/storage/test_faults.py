"""A store that is slow, fails, goes away or refuses."""

import itertools
import os
import signal
import sys
import threading
import time

import psutil
import pytest
import ranks
import stores
import support
import toy
from toy import At

from onward.errors import MissingExtraError, StorageError
from onward.report import write_report
from onward.status import read_status


def short(run_dir, **options):
    return toy.job(run_dir, max_steps=4, save_network_freq=2, keep_checkpoints=1, **options)


@pytest.fixture(scope="module")
def short_straight(tmp_path_factory):
    short(folder := tmp_path_factory.mktemp("short") / "run").fit()
    return folder


def after_the_first_upload(store, run):
    """So that each job sends its requests in the same order."""
    return At(3, lambda _: support.wait_until(lambda: store.steps(run) == [2]))


@pytest.mark.parametrize("fault", [503, "drop", "lose"])
def test_every_request_fails_once(store, tmp_path, straight, fault):
    failed = set()

    def once(request):
        same = (request.method, request.path, request.headers.get("if-match"))
        if same in failed:
            failed.remove(same)
            return None
        failed.add(same)
        return fault

    store.fault = once
    toy.job(
        store.url(),
    ).fit()
    support.assert_same_run(store.copy_to(tmp_path / "copy"), straight)
    assert store.steps() == [10, 15, 18] and not store.leftovers()
    assert store.head()["holder"] is None


def test_the_machine_is_lost_at_each_request_of_a_save_in_turn(
    store, tmp_path, short_straight, lose_the_machine
):
    """The last save replaces the one before it, and is followed by the job's end."""
    survivors = set()
    for turn in itertools.count():
        run, armed = f"run-{turn}", ranks.FORK.Event()
        counter = itertools.count()

        def kill(request, turn=turn, counter=counter, armed=armed):
            if armed.is_set() and (number := next(counter)) >= turn:
                if number == turn:
                    job.kill()  # noqa: B023
                return "lose" if number == turn else "drop"

        def fit(run=run, armed=armed):
            last = [after_the_first_upload(store, run), At(4, lambda _: armed.set())]
            short(store.url(run), callbacks=last).fit()

        store.fault, job = kill, ranks.FORK.Process(target=fit)
        job.start()
        job.join()
        if job.exitcode == 0:
            break
        assert job.exitcode == -signal.SIGKILL
        store.fault = lambda request: None
        lose_the_machine()
        survivors.add(tuple(store.steps(run)))
        short(store.url(run)).fit()
        support.assert_same_run(store.copy_to(tmp_path / run, run), short_straight)
        assert store.steps(run) == [4] and not store.leftovers(run)
    assert survivors == {(2,), (4,)} and turn > 10


def test_training_goes_on_through_an_outage(store, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("onward.fit.mirror.PATIENCE_SECONDS", 0.2)
    options = {"save_network_freq": 1, "keep_checkpoints": 2, "keep_every": 7}
    toy.job(tmp_path / "local", **options).fit()

    def go_down(run):
        store.fault = lambda request: "drop"

    def come_back(run):
        support.wait_until(lambda: "can't be reached" in capsys.readouterr().err)
        assert max(store.steps(), default=0) <= 2
        assert len([*(tmp_path / "cache").rglob("snapshot-*")]) <= 3
        threading.Timer(0.5, setattr, (store, "fault", lambda request: None)).start()

    toy.job(store.url(), callbacks=[At(2, go_down), At(18, come_back)], **options).fit()
    support.assert_same_run(store.copy_to(tmp_path / "copy"), tmp_path / "local")
    assert store.steps() == [7, 14, 17, 18] and not store.leftovers()


def test_what_a_slow_store_has_is_a_history_without_doubts(store, tmp_path, lose_the_machine):
    """Training runs far ahead of the upload. Any warning of the resume fails the test."""

    def fit(run_dir, *callbacks):
        writes = At(30, lambda run: run.write_result("late.txt", "x"))
        options = {"save_network_freq": 2, "summary_freq": 1, "max_steps": 40}
        toy.job(run_dir, callbacks=[writes, *callbacks], **options).fit()

    def killed():
        def die(run):
            far_ahead.set()
            support.wait_until(store.steps)
            os.kill(os.getpid(), signal.SIGKILL)

        fit(store.url(), At(3, lambda _: uploading.wait()), At(39, die))

    def hold_back(request):
        if "/checkpoints/step" in request.path:
            uploading.set()
            far_ahead.wait()
            return None if "step-000000002" in request.path else "drop"

    fit(tmp_path / "local")
    uploading, far_ahead, store.fault = ranks.FORK.Event(), ranks.FORK.Event(), hold_back
    (job := ranks.FORK.Process(target=killed)).start()
    job.join()
    assert store.steps() == [2]
    store.fault = lambda request: None
    lose_the_machine()
    fit(store.url())
    support.assert_same_run(store.copy_to(tmp_path / "copy"), tmp_path / "local")


def test_after_a_signal_the_job_waits_for_the_store(store):
    def interrupt(run):
        store.fault = lambda request: 500
        os.kill(os.getpid(), signal.SIGTERM)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()
        threading.Timer(0.6, setattr, (store, "fault", lambda request: None)).start()

    with pytest.raises(SystemExit, match="143"):
        toy.job(store.url(), callbacks=[At(7, interrupt)]).fit()
    assert store.steps() == [5, 7]


def test_a_store_that_never_comes_back_is_an_error_and_nothing_is_called_saved(
    store, monkeypatch, capsys
):
    monkeypatch.setattr("onward.fit.mirror._LAST_PATIENCE_SECONDS", 0.3)
    monkeypatch.setattr("onward.fit.mirror.PATIENCE_SECONDS", 0.3)

    def interrupt(run):
        store.fault = lambda request: 500
        os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(StorageError, match="could not be reached.*HTTP 500 InternalError"):
        toy.job(store.url(), callbacks=[At(7, interrupt)]).fit()
    assert "Saved" not in capsys.readouterr().out


def test_replies_that_are_slower_than_the_timeout_get_more_time(store, monkeypatch):
    monkeypatch.setattr("onward.storage.bucket._TIMEOUTS", (1, 30))
    store.fault = lambda request: time.sleep(1.2 * ("model.safetensors" in request.path))
    toy.job(store.url(), max_steps=2).fit()
    assert store.steps() == [2]
    assert sum("model.safetensors" in request.path for request in store.requests) == 2


def test_pruned_checkpoints_are_deleted_although_the_store_never_catches_up(store, monkeypatch):
    monkeypatch.setenv("ONWARD_LEASE_SECONDS", "0.2")

    class Stops(toy.Callback):
        def on_step_end(self, run):
            if sum(request.method == "POST" for request in store.requests) > 3:
                run.stop()

    store.fault = stores.slow(0.02)
    job = toy.job(store.url(), callbacks=[Stops()], max_steps=10**4, save_network_freq=1)
    assert job.fit().reason == "callback"


def test_a_second_ctrl_c_leaves_the_run_free(store):
    def press_twice(run):
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        toy.job(store.url(), callbacks=[At(7, press_twice)]).fit()
    assert store.head()["holder"] is None
    assert toy.job(store.url()).fit().step == 18


def test_a_stall_at_the_start_adds_only_its_stacks(store):
    class Stuck(toy.Callback):
        def on_fit_start(self, run):
            time.sleep(600)

    short(store.url()).fit()
    before, job = store.index(), short(store.url(), callbacks=[Stuck()], hang_timeout_minutes=0.02)
    (process := ranks.FORK.Process(target=job.fit)).start()
    process.join()
    assert read_status(store.url()).state == "stalled"
    assert store.index().keys() == {*before, "stacks/000002/rank-00000.txt"}


def test_the_client_process_may_be_killed(store, tmp_path, straight):
    def kill_it(run):
        children = psutil.Process().children()
        (client,) = [it for it in children if f"s3://{store.bucket}" in it.cmdline()]
        client.kill()

    toy.job(store.url(), callbacks=[At(6, kill_it)]).fit()
    support.assert_same_run(store.copy_to(tmp_path / "copy"), straight)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda request: 403, "credentials .* are wrong.*InvalidAccessKeyId.*AWS_ACCESS_KEY_ID"),
        (lambda request: 403 if request.method == "PUT" else None, "allow this job to write"),
        (lambda request: 400, "refused a request"),
        (lambda request: "unconditional", "ignores conditional writes"),
        (lambda request: "drop", "could not be reached.*AWS_ENDPOINT_URL"),
    ],
)
def test_a_store_that_cannot_work_fails_at_the_start(store, monkeypatch, fault, message):
    monkeypatch.setattr("onward.fit.mirror.PATIENCE_SECONDS", 0.3)
    store.fault, trainer = fault, toy.job(store.url())
    with pytest.raises(StorageError, match=message) as error:
        trainer.fit()
    assert trainer.state.step == 0 and not store.keys()
    assert "dummy" not in str(error.getrepr(chain=True, style="native"))


def test_a_missing_bucket_is_named(store):
    for work in (
        toy.job("s3://no-such-bucket/run").fit,
        lambda: read_status("s3://no-such-bucket"),
    ):
        with pytest.raises(StorageError, match="The bucket s3://no-such-bucket doesn't exist"):
            work()


def test_credentials_that_stop_working_end_the_job_and_reach_no_file(store, tmp_path, capfd):
    def revoke(run):
        support.wait_until(lambda: store.steps() == [5])
        store.fault = lambda request: 403

    with pytest.raises(StorageError, match="credentials") as error:
        toy.job(store.url(), callbacks=[At(7, revoke)], max_steps=10**6).fit()
    store.fault = lambda request: None
    write_report(store.url(), tmp_path / "report.html")
    texts = [*support.files_in(tmp_path).values(), *map(store.get, store.keys())]
    texts += [text.encode() for text in (*capfd.readouterr(), str(error.value))]
    for secret in (stores.KEY_ID, stores.SECRET, stores.TOKEN):
        assert not any(secret.encode() in text for text in texts)


def test_without_the_extra_the_command_to_install_it_is_given(store, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(MissingExtraError, match=r"onward\[storage\]"):
        toy.job(store.url()).fit()
