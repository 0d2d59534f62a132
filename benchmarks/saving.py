"""The cost of a checkpoint: the pause, the whole loss of time, the resume and the memory."""

import tempfile
import time
import warnings
from pathlib import Path
from statistics import median

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from benchmarks.measure import alternate, in_fresh_process, megabytes, now, quietly, report
from onward import Callback, Trainer, TrainingConf, TrainState


def steps_a_save(device):
    """Enough steps for any of the saves to end."""
    return 14 if torch.device(device).type == "cpu" else 300


def adam_state(device):
    """400 MB: the weights, and AdamW's two moments."""
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(32))).to(device)
    return TrainState(model, torch.optim.AdamW(model.parameters(), fused=True))


def loss_fn(model, batch):
    return model(batch).square().mean()


def as_dict(state):
    return {"model": state.model.state_dict(), "optimizer": state.optimizer.state_dict()}


class Timeline(Callback):
    """Saves in every second stretch of steps, by `save` or else by Onward's own cadence."""

    def __init__(self, save):
        self.save, self.starts, self.ends = save, [], []

    def on_batch_start(self, run):
        self.starts.append(now(run.device))

    def on_step_end(self, run):
        self.ends.append(now(run.device))
        if self.save and run.step % (2 * steps_a_save(run.device)) == 0:
            self.save()


def cost_of_saves(state, device, save=None, **options):
    """The second save's pause, and how much longer its stretch of steps takes than a quiet one."""
    n, timeline = steps_a_save(device), Timeline(save)
    state.step = 2 * n - 1
    conf = TrainingConf(max_steps=5 * n, batch_size=4, save_network_freq=2 * n, device=device)
    Trainer(state, loss_fn, torch.randn(4, 1024), conf, callbacks=[timeline], **options).fit()
    ends, starts = timeline.ends, timeline.starts
    quiet, saving = ends[2 * n] - ends[n], ends[3 * n] - ends[2 * n]
    return starts[2 * n + 1] - ends[2 * n], saving - quiet


def save(options):
    warnings.simplefilter("ignore")
    state, device, pending = adam_state(options.device), options.device, []
    with quietly():
        cost_of_saves(state, device)
    tensors = [*state.model.state_dict().values()]
    tensors += [t for entry in state.optimizer.state.values() for t in entry.values()]
    warm = [torch.zeros(t.shape, pin_memory=device != "cpu") for t in tensors]

    def copy():
        for target, source in zip(warm, tensors, strict=True):
            target.copy_(source, non_blocking=True)

    def in_scratch(way):
        def measure():
            with tempfile.TemporaryDirectory() as scratch:
                cost = way(Path(scratch))
                while pending:
                    pending.pop().result()
                return cost

        return measure

    def async_save(folder):
        while pending:
            pending.pop().result()
        pending.append(dcp.async_save(as_dict(state), checkpoint_id=folder / str(state.step)))

    ways = {
        "one copy into warm memory": lambda folder: cost_of_saves(state, device, copy),
        "onward": lambda folder: cost_of_saves(state, device, run_dir=folder),
        "async_save": lambda folder: cost_of_saves(state, device, lambda: async_save(folder)),
        "torch.save": lambda folder: cost_of_saves(
            state, device, lambda: torch.save(as_dict(state), folder / f"{state.step}.pt")
        ),
    }
    rounds = max(options.rounds // 2, 1)  # Each takes many seconds.
    costs = alternate({name: in_scratch(way) for name, way in ways.items()}, rounds)
    print("The pause:")
    report({name: [pause for pause, _ in values] for name, values in costs.items()}, "ms")
    print("All the time that the run loses:")
    for name, values in costs.items():
        lost = sorted(1e3 * total for _, total in values)
        print(f"{name:34} {median(lost):9.1f} ms  ({lost[0]:.0f} to {lost[-1]:.0f})")


def resume(options):
    warnings.simplefilter("ignore")
    conf = TrainingConf(max_steps=1, device=options.device)

    def onward(state=None):
        state = state or adam_state(options.device)
        trainer = Trainer(state, loss_fn, torch.randn(4, 1024), conf, run_dir=folder / "run")
        return timed(trainer.fit)

    def timed(work):
        started = now(options.device)
        kept = work()  # noqa: F841 (freeing it is no part of loading)
        return now(options.device) - started

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with quietly():
            onward(saved := adam_state(options.device))
        torch.save(as_dict(saved), folder / "state.pt")
        dcp.save(template := as_dict(saved), checkpoint_id=folder / "dcp")
        ways = {
            "torch.load": lambda: timed(lambda: torch.load(folder / "state.pt", weights_only=True)),
            "onward, checksums included": onward,
            "dcp.load, into a warm state": lambda: timed(
                lambda: dcp.load(template, checkpoint_id=folder / "dcp")
            ),
        }
        report(alternate(ways, options.rounds), "ms")


def memory_over_saves(gigabytes, background, device):
    readings = []

    class Reader(Callback):
        def on_batch_start(self, run):
            readings.append(megabytes("VmHWM"))

        def on_fit_end(self, run):
            readings.append(megabytes("VmHWM"))

    model = nn.Linear(1, 1)
    for index in range(40):
        model.register_buffer(f"ballast_{index}", torch.ones(int(gigabytes * 1e9 / 160)))
    settings = {"save_network_freq": 1, "keep_checkpoints": 1, "save_in_background": background}
    conf = TrainingConf(max_steps=30, device=device, **settings)
    state = TrainState(model, torch.optim.SGD(model.parameters()))
    with tempfile.TemporaryDirectory() as run_dir, quietly():
        Trainer(state, loss_fn, torch.ones(1, 1), conf, run_dir=run_dir, callbacks=[Reader()]).fit()
    return [readings[saves] - readings[0] for saves in (2, 10, 30)]


def save_memory(options):
    print(
        f"Peak memory beyond a state of {1000 * options.gigabytes:.0f} MB, after 2, 10, 30 saves:"
    )
    for name, background in (("in the background", True), ("save_in_background=False", False)):
        started = time.perf_counter()
        extra = in_fresh_process(memory_over_saves, options.gigabytes, background, options.device)
        shown = ", ".join(f"{value:.0f}" for value in extra)
        print(f"{name:34} {shown} MB  (in {time.perf_counter() - started:.0f} s)", flush=True)
