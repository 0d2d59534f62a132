"""Forked data workers can't hang a run, whatever they inherit or hold when they end."""

import inspect
import os
import re
import select
import signal
import time

import pytest
import ranks
import support
import toy
from torchdata.stateful_dataloader import StatefulDataLoader


def test_a_worker_that_is_stuck_since_its_fork_is_replaced(tmp_path):
    def main(rank):
        forks = []
        os.register_at_fork(
            before=lambda: forks.append(None),
            after_in_child=lambda: time.sleep(60 * (len(forks) == 2)),
        )
        started = toy.job(tmp_path / "stuck", num_workers=2, rec_validation_freq=99)
        return started.fit().step, len(forks)

    assert ranks.results(1, main) == [(18, 6)]  # two tries at training, and one validation
    toy.job(tmp_path / "alone", rec_validation_freq=99).fit()
    support.assert_same_run(tmp_path / "stuck", tmp_path / "alone")


def test_a_worker_that_is_killed_holding_the_loaders_lock_holds_nothing_up():
    class Holder(toy.Noisy):
        def __getitem__(self, index):
            if len(self.read) == 4:  # the first example that the run has no use for
                loop = next(f for f in inspect.stack() if f.function == "_worker_loop")
                loop.frame.f_locals["done_event"]._cond.acquire()
                holding.release()
                time.sleep(60)
            return super().__getitem__(index)

    def stop(run):
        holding.acquire()
        toy.crash(run)

    holding = ranks.FORK.Semaphore(0)
    trainer = toy.job(data=Holder(), num_workers=1, callbacks=[toy.At(1, stop)])
    (outcome,) = ranks.outcomes(1, lambda rank: trainer.fit(), timeout=30)
    assert isinstance(outcome, toy.Crash)


def test_a_worker_prints_its_stack_on_sigurg(capfd):
    class Signalled(toy.Noisy):
        def __getitem__(self, index):
            signal.raise_signal(signal.SIGURG)
            return super().__getitem__(index)

    toy.job(data=Signalled(), num_workers=1, max_steps=3).fit()
    assert re.search(r'test_workers.py", line \d+ in __getitem__', capfd.readouterr().err)


@pytest.mark.parametrize(
    "options",
    [
        {"data": toy.Noisy(), "num_workers": 1},
        {"data": StatefulDataLoader(toy.StatefulStream(), 2, num_workers=1)},
    ],
    ids=["Onward's", "a stateful loader's"],
)
def test_a_worker_ends_if_its_job_is_killed_while_it_starts(tmp_path, options):
    def job():
        parent = os.getpid()

        def kill_the_job():
            (tmp_path / "worker").write_text(str(os.getpid()))
            os.kill(parent, signal.SIGKILL)
            support.wait_until(lambda: os.getppid() != parent)

        os.register_at_fork(after_in_child=kill_the_job)
        toy.job(**options).fit()

    reader, writer = os.pipe()  # It reads as ended once no process holds the other end.
    process = ranks.FORK.Process(target=job)
    process.start()
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        if not (ended := select.select([pipe], [], [], 20)[0]):
            os.kill(int((tmp_path / "worker").read_text()), signal.SIGKILL)
    process.join()
    assert ended and process.exitcode == -signal.SIGKILL
