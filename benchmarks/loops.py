"""The cost of a step."""

import tempfile
import time
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks import contenders
from benchmarks.measure import Stopwatch, alternate, megabytes, quietly, report
from onward import Callback, Trainer, TrainingConf, TrainState


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def small_mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def examples(count=1792):
    return TensorDataset(torch.randn(count, 64), torch.randint(10, (count,)))


def race(loops, options, *, model, data, steps, batch_size=32, optimizer=torch.optim.SGD):
    def seconds_per_step(loop):
        torch.manual_seed(0)
        net, watch = model().to(options.device), Stopwatch(classify, steps, options.device)
        job = SimpleNamespace(model=net, optimizer=optimizer(net.parameters(), lr=1e-3), data=data)
        vars(job).update(loss_fn=watch, steps=steps, batch_size=batch_size, device=options.device)
        loop(job)
        return watch.seconds_per_step

    return alternate(
        {name: partial(seconds_per_step, f) for name, f in loops.items()}, options.rounds
    )


def with_run_folder(job, **settings):
    with tempfile.TemporaryDirectory() as run_dir:
        contenders.onward(job, run_dir, **settings)


def race_mlp(options):
    torch.set_num_threads(1)
    loops = {
        "floor": contenders.floor,
        "onward": with_run_folder,
        "usual loop": contenders.usual_loop,
    }
    loops |= contenders.installed_peers()
    return race(loops, options, model=small_mlp, data=examples(), steps=2500)


def mlp(options):
    report(race_mlp(options))


class PythonDataset:
    def __init__(self):
        self.x, self.y = examples().tensors

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


def python_dataset(options):
    torch.set_num_threads(1)
    for workers in (0, 2):
        loops = {
            f"usual loop, {workers} workers": partial(contenders.usual_loop, workers=workers),
            f"onward, {workers} workers": partial(with_run_folder, num_workers=workers),
        }
        report(race(loops, options, model=small_mlp, data=PythonDataset(), steps=600))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
        self.embedding, self.head = nn.Embedding(65, 128), nn.Linear(128, 65)
        self.layers = nn.TransformerEncoder(layer, 4)

    def forward(self, tokens):
        return self.head(self.layers(self.embedding(tokens))).transpose(1, 2)


def transformer(options):
    """Logs and saves once in 100 steps: ten times as often as by default."""
    onward = partial(with_run_folder, summary_freq=100, save_network_freq=100)
    data = TensorDataset(*torch.randint(65, (2, 4096, 64)))
    sizes = {"steps": 110, "batch_size": 12, "optimizer": torch.optim.AdamW}
    loops = {"floor": contenders.floor, "onward": onward}
    report(race(loops, options, model=Transformer, data=data, **sizes), "ms")


def long_run(options):
    model, conf = small_mlp(), TrainingConf(max_steps=options.steps, device=options.device)
    # It reads the clock when the run logs, since a hook on each step would add to the time.
    if conf.max_steps % (multiple := 10 * conf.summary_freq):
        raise SystemExit(f"--steps must be a multiple of {multiple:,}.")
    tenth, marks = conf.max_steps // 10, []

    class Marks(Callback):
        def on_fit_start(self, run):
            marks.append((0, time.perf_counter(), megabytes()))

        def on_log(self, run, values):
            if run.step % tenth == 0:
                marks.append((run.step, time.perf_counter(), megabytes()))

    torch.set_num_threads(1)
    state = TrainState(model, torch.optim.SGD(model.parameters()))
    with tempfile.TemporaryDirectory() as run_dir, quietly():
        Trainer(state, classify, examples(), conf, run_dir=run_dir, callbacks=[Marks()]).fit()
    for (_, began, _), (step, ended, memory) in pairwise(marks):
        microseconds = 1e6 * (ended - began) / tenth
        print(f"up to step {step:9,}  {microseconds:6.1f} µs a step  {memory:6.1f} MB")
