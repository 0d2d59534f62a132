"""Runs in object storage, against the tests' S3 server on loopback."""

import os
import random
import shutil
import socket
import statistics
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch import nn

from benchmarks.kills import conclude, everything_but_times, launch, print_warnings, train
from benchmarks.measure import quietly
from onward import Callback, Trainer, TrainingConf, TrainState
from onward.status import read_status
from tests.stores import Store


@contextmanager
def store_and_folder():
    store = Store()
    with tempfile.TemporaryDirectory() as folder:
        others = {name: it for name, it in os.environ.items() if not name.startswith("AWS_")}
        own = store.environment | {"ONWARD_CACHE": f"{folder}/cache"}
        with mock.patch.dict(os.environ, others | own, clear=True):
            yield store, Path(folder)
    store.close()


def stored_kills(options):
    """Each job starts with an empty disk, and must wait for the lease of the one before it."""
    torch.set_num_threads(1)
    kills = options.kills or 200
    chance, tally = random.Random(0), Counter(mismatches=0, leftovers=0)
    with (
        store_and_folder() as (store, folder),
        mock.patch.dict(os.environ, ONWARD_LEASE_SECONDS="0.3"),
        mock.patch.object(socket, "gethostname", lambda: "another machine"),
    ):
        train(folder / "reference", 0)
        expected, notes = everything_but_times(folder / "reference"), folder / "warnings"
        started = time.perf_counter()
        launch(store.url("timed"), 0, None, notes)
        duration = time.perf_counter() - started
        while tally["kills"] < kills:
            run = f"run-{tally['runs']}"
            while launch(
                store.url(run),
                chance.choice([0, 0, 2]),
                chance.uniform(0, duration) if tally["kills"] < kills else None,
                notes,
            ):
                tally["kills"] += 1
                tally["kills with an upload under way"] += any(folder.glob("cache/**/snapshot-*"))
                shutil.rmtree(folder / "cache", ignore_errors=True)
            tally["runs"] += 1
            found = everything_but_times(store.copy_to(folder / run, run))
            tally["mismatches"] += found != expected
            tally["leftovers"] += len(store.leftovers(run))
            attempts = read_status(store.url(run)).attempts
            tally["resumes from a checkpoint"] += sum(it.first_step > 0 for it in attempts)
        tally["warnings"] = print_warnings(notes)
    conclude(tally)


class Pauses(Callback):
    """Times each save from the step's end to the next step's, and then lets it finish."""

    def __init__(self, is_done):
        self.is_done, self.seconds = is_done, []

    def on_step_end(self, run):
        if run.step % 2 and run.step > 1:
            self.seconds.append(time.perf_counter() - self.started)
            while not self.is_done(run.step - 1):
                time.sleep(0.2)
            time.sleep(0.5)
        self.started = time.perf_counter()


def stored_save(options):
    with store_and_folder() as (store, folder):
        places = {
            "a folder": (folder / "run", lambda step: any(folder.glob(f"run/*/step-*{step}"))),
            "a bucket": (store.url(), lambda step: step in store.steps()),
        }
        for name, (run_dir, is_done) in places.items():
            model = nn.Linear(1, 1)
            model.register_buffer("large", torch.randn(25_000_000))
            steps = 2 * options.rounds + 3
            conf = TrainingConf(max_steps=steps, batch_size=1, save_network_freq=2, device="cpu")
            state, pauses = TrainState(model, torch.optim.SGD(model.parameters())), Pauses(is_done)
            with quietly():
                Trainer(
                    state,
                    lambda model, x: model(x).sum(),
                    torch.ones(1, 1),
                    conf,
                    run_dir=run_dir,
                    callbacks=[pauses],
                ).fit()
            # The first save allocates the snapshot.
            print(f"100 MB to {name}: {1000 * statistics.median(pauses.seconds[1:]):.1f} ms")
