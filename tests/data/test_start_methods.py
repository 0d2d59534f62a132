"""Scripts with data workers, under each of multiprocessing's start methods."""

import os
import re
import signal
import subprocess
import sys
from textwrap import dedent

import forked
import pytest
import support

GUARD = 'if __name__ == "__main__":'
PARTS = """
import multiprocessing, os, random, signal, sys, time
import numpy as np, torch
from onward import Trainer, TrainingConf, TrainState, setup

class Noisy:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index + torch.randn(2) + np.random.rand() + random.random()

def train(data, run_dir="run", method=None, workers=1):
    if method:
        multiprocessing.set_start_method(method, force=True)
    conf = TrainingConf(max_steps=6, batch_size=4, num_workers=workers, device="cpu")
    setup(conf)
    model = torch.nn.Linear(2, 1)
    state = TrainState(model, torch.optim.AdamW(model.parameters()))
    loss_fn = lambda model, batch: model(batch).square().mean()
    Trainer(state, loss_fn, data, conf, run_dir=run_dir).fit()
"""


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "train.py").write_text(PARTS + dedent(text))
        return tmp_path / "train.py"

    return write


def test_a_script_without_a_guard_runs_if_it_has_chosen_no_method(script, tmp_path):
    path = script("""
        data = Noisy()
        data.unpicklable = lambda: None
        train(data, "alone", workers=0)
        train(data, "unset")
        print("method:", multiprocessing.get_start_method(allow_none=True))
        multiprocessing.RLock()  # As tqdm does. It sets the method to Python's default.
        train(data, "default")
    """)
    assert "method: None" in forked.python(path, cwd=tmp_path)
    for name in ("unset", "default"):
        support.assert_same_run(tmp_path / name, tmp_path / "alone")


def test_spawned_workers_give_the_same_bits_even_if_signalled_as_they_start(script, tmp_path):
    path = script("""
        class Counted(Noisy):
            def __getitem__(self, index):
                self.loaded.value += 1
                return super().__getitem__(index)

        def main():
            if __name__ != "__main__":
                for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
                    os.kill(os.getpid(), number)
                return
            torch.set_default_dtype(torch.float64)
            train(Noisy(), "alone", workers=0)
            data = Counted()
            data.loaded = multiprocessing.get_context("spawn").Value("i")
            train(data, "spawned", "spawn")
            assert data.loaded.value > 0

        main()
    """)
    forked.python(path, cwd=tmp_path)
    support.assert_same_run(tmp_path / "spawned", tmp_path / "alone")


# Where forkserver is Python's default, it doesn't count as a choice.
CHOICES = ["spawn", "forkserver"] if sys.version_info < (3, 14) else ["spawn"]


@pytest.mark.parametrize("method", CHOICES)
def test_a_script_without_a_guard_is_told_so_and_is_not_run_again(script, tmp_path, method):
    path = script(f"""
        print("started", flush=True)
        train(Noisy(), method={method!r})
    """)
    printed = forked.python(path, code=1, cwd=tmp_path)
    assert GUARD in printed.splitlines()[-1]
    assert printed.splitlines().count("started") == 1


def test_a_condition_that_is_no_guard_gets_the_same_advice(script, tmp_path):
    path = script("""
        if len(sys.argv) == 1:
            multiprocessing.set_start_method("spawn")  # This fails in the worker.
            data = Noisy()
            data.more_than_a_pipe_holds = bytes(2**22)
            train(data)
    """)
    assert GUARD in support.run(sys.executable, path, code=1, cwd=tmp_path).splitlines()[-1]


@pytest.mark.parametrize(
    ("part", "expected"),
    [("lambda: None", "can't be sent.*lambda"), ("Hidden()", "can't unpickle.*Hidden")],
)
def test_data_that_cannot_reach_a_spawned_worker_is_explained(script, tmp_path, part, expected):
    path = script(f"""
        if __name__ == "__main__":
            class Hidden: ...
            data = Noisy()
            data.part = {part}
            train(data, method="spawn")
    """)
    printed = forked.python(path, code=1, cwd=tmp_path)
    assert re.search(f"InputError: .*{expected}.*top level of a file", printed)


def test_nothing_outlives_a_job_that_is_killed_while_a_worker_unpickles(script, tmp_path):
    path = script("""
        class Fatal(Noisy):
            def __setstate__(self, state):
                os.kill(state["job"], signal.SIGKILL)
                time.sleep(600)

        if __name__ == "__main__":
            data = Fatal()
            data.job = os.getpid()
            train(data, method=sys.argv[1])
    """)
    job = support.start(sys.executable, path, CHOICES[-1], cwd=tmp_path)
    try:
        printed, _ = job.communicate(timeout=120)  # Each of its processes holds the output open.
    except subprocess.TimeoutExpired:
        os.killpg(job.pid, signal.SIGKILL)
        raise
    assert job.returncode == -signal.SIGKILL, printed
