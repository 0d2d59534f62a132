"""Kill real processes at random moments, and compare each finished run with an undisturbed one."""

import json
import multiprocessing
import random
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.loops import classify
from benchmarks.measure import quietly
from onward import Trainer, TrainingConf, TrainState, WeightAverage, setup
from onward.callbacks import CosineSchedule
from onward.errors import OnwardWarning
from onward.status import read_status


class Augmented:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        noise = torch.randn(32) + np.random.randn() + random.random()
        return torch.arange(32.0).mul(index).sin() + 0.1 * noise, index % 10


def train(run_dir, workers, steps=60):
    cadences = {"save_network_freq": 3, "summary_freq": 2, "rec_validation_freq": 20}
    sizes = {"max_steps": steps, "batch_size": 4, "grad_agg_freq": 2, "keep_checkpoints": 1}
    conf = TrainingConf(
        **cadences, **sizes, num_workers=workers, best_metric="train/loss", device="cpu"
    )
    setup(conf)
    model = nn.Sequential(nn.Linear(32, 2048), nn.ReLU(), nn.Dropout(0.3), nn.Linear(2048, 10))
    with quietly():
        Trainer(
            TrainState(model, torch.optim.AdamW(model.parameters()), average=WeightAverage(model)),
            classify,
            Augmented(),
            conf,
            run_dir=run_dir,
            validation=Augmented(),
            callbacks=[CosineSchedule()],
        ).fit()


def train_noting_warnings(run_dir, workers, notes):
    def note(message, category, *_):
        if issubclass(category, OnwardWarning):
            with notes.open("a") as file:
                print(run_dir, message, file=file)

    warnings.simplefilter("always", OnwardWarning)
    warnings.showwarning = note
    train(run_dir, workers)


def launch(run_dir, workers, lifetime, notes):
    """Whether the process had to be killed. It is forked, so no moment is spent loading torch."""
    process = multiprocessing.get_context("fork").Process(
        target=train_noting_warnings, args=(run_dir, workers, notes)
    )
    process.start()
    process.join(lifetime)
    process.kill()
    process.join()
    if process.exitcode > 0:
        raise RuntimeError(f"The job in {run_dir} failed.")
    return process.exitcode < 0


def everything_but_times(run_dir):
    found = {"log": (run_dir / "metrics.jsonl").read_text()}
    for path in run_dir.glob("checkpoints/*/*"):
        name, data = f"{path.parent.name}/{path.name}", path.read_bytes()
        if path.suffix == ".safetensors":
            header = 8 + int.from_bytes(data[:8], "little")  # It has the hours of training.
            found[name] = data[header:]
        elif path.name != "manifest.json":
            found[name] = json.loads(data)
            del found[name]["sections"]["record"]["nanoseconds"]
    return found


def campaign(folder, kills, seed=0):
    torch.set_num_threads(1)
    train(folder / "warm-up", 0, steps=1)
    started = time.perf_counter()
    launch(folder / "reference", 0, None, warned := folder / "warnings")
    duration, expected = time.perf_counter() - started, everything_but_times(folder / "reference")
    chance, tally = random.Random(seed), Counter(mismatches=0)
    while tally["kills"] < kills:
        run_dir = folder / f"run-{tally['runs']}"
        while launch(
            run_dir,
            chance.choice([0, 0, 2]),
            chance.uniform(0, duration * 0.7) if tally["kills"] < kills else None,
            warned,
        ):
            tally["kills"] += 1
            tally["kills during a save"] += any(run_dir.glob("checkpoints/.*"))
        tally["runs"] += 1
        tally["mismatches"] += everything_but_times(run_dir) != expected
        tally["steps confirmed"] += sum(a.steps_confirmed for a in read_status(run_dir).attempts)
    tally["warnings"] = print_warnings(warned)
    return tally


def print_warnings(notes):
    """Returns how many there were."""
    lines = notes.read_text().splitlines() if notes.exists() else []
    for line in lines:
        print(line)
    return len(lines)


def conclude(tally):
    print(", ".join(f"{count} {name}" for name, count in sorted(tally.items())))
    if tally["mismatches"] or tally["warnings"] or tally["leftovers"]:
        raise SystemExit(1)


def kills(options):
    with tempfile.TemporaryDirectory() as folder:
        conclude(campaign(Path(folder), options.kills or 1000))
