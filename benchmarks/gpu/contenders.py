"""One training in six ways, with the same optimizer and precision, and the data on the device.

The peers get the hand-written loop's batches, since a DataLoader would only slow them down.
"""

import logging
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from itertools import count, islice

import torch
from torch.utils.data import TensorDataset

from benchmarks.measure import Stopwatch, now

WARMUP = 10
"""The steps that aren't timed."""
EAGER_STEPS = 3
"""Those before a capture, as in torch's recipe."""


class Job:
    """`steps` steps of a work. Calling `watch` calls the loss function, and keeps the time."""

    def __init__(self, work, device, steps, *, shuffle):
        self.work, self.model, self.device = work, work.model, device
        self.steps, self.shuffle = steps, shuffle
        self.watch = Stopwatch(work.loss_fn, steps, device, WARMUP)
        # Each weight is cast once a step anyway, and a capture needs the cache off.
        autocast = partial(torch.autocast, device.type, torch.bfloat16, cache_enabled=False)
        self.autocast = autocast if work.bfloat16 else nullcontext

    def optimizer(self, **options):
        return torch.optim.AdamW(self.model.parameters(), lr=3e-4, fused=True, **options)

    def batches(self):
        tensors, size = self.work.tensors, self.work.batch_size
        order = torch.randperm if self.shuffle else torch.arange
        epochs = (order(len(tensors[0]), device=self.device).split(size) for _ in count())
        indices = islice((index for epoch in epochs for index in epoch), self.steps)
        return ([tensor.index_select(0, index) for tensor in tensors] for index in indices)

    def loss(self, loss_fn, model, batch):
        with self.autocast():
            return scalar(loss_fn(model, batch))


def scalar(result):
    return result["loss"] if isinstance(result, Mapping) else result


def loop(job):
    model, optimizer = job.model, job.optimizer()
    for batch in job.batches():
        optimizer.zero_grad()
        job.loss(job.watch, model, batch).backward()
        optimizer.step()


def onward(job, deterministic=False):
    from onward import Data, Trainer, TrainingConf, TrainState

    conf = TrainingConf(
        max_steps=job.steps,
        batch_size=job.work.batch_size,
        device=str(job.device),
        amp=job.work.bfloat16,
        amp_dtype="bfloat16",
        deterministic=deterministic,
    )
    state = TrainState(job.model, job.optimizer())
    data = Data(TensorDataset(*job.work.tensors), shuffle=job.shuffle)
    with tempfile.TemporaryDirectory() as run_dir:
        Trainer(state, job.watch, data, conf, run_dir=run_dir).fit()


def accelerate(job):
    from accelerate import Accelerator

    # Its own mixed precision can't change within a process, and copies the outputs to float32.
    accelerator = Accelerator(cpu=job.device.type == "cpu", device_placement=False)
    model, optimizer = accelerator.prepare(job.model, job.optimizer())
    for batch in job.batches():
        optimizer.zero_grad()
        accelerator.backward(job.loss(job.watch, model, batch))
        optimizer.step()
    accelerator.free_memory()


def lightning(job):
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = job.model

        def training_step(self, batch):
            return scalar(job.watch(self.model, batch))

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch

        def configure_optimizers(self):
            return job.optimizer()

    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    with warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(
            barebones=True,
            max_steps=job.steps,
            accelerator=job.device.type,
            devices=1 if job.device.type == "cpu" else [job.device.index],
            precision="bf16-mixed" if job.work.bfloat16 else "32-true",
            plugins=[LightningEnvironment()],  # Or it would look for a cluster, and start MPI.
        )
        trainer.fit(Module(), job.batches())


def graph(job):
    """A whole step, captured once and replayed on fixed tensors. A CPU takes that step eagerly."""
    on_gpu = job.device.type == "cuda"
    model, optimizer, batches = job.model, job.optimizer(capturable=on_gpu), job.batches()
    fixed = [tensor[: job.work.batch_size].clone() for tensor in job.work.tensors]

    def fill(batch):
        job.watch.tick()
        for target, tensor in zip(fixed, batch, strict=True):
            target.copy_(tensor)

    def step():
        optimizer.zero_grad(set_to_none=True)
        job.loss(job.work.loss_fn, model, fixed).backward()
        optimizer.step()

    def warm_up():
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*capturable=True")
            for batch in islice(batches, EAGER_STEPS):
                fill(batch)
                step()
        # The captured backward pass then makes the gradients in the graph's own memory.
        optimizer.zero_grad(set_to_none=True)

    replay = (capture if on_gpu else without_capture)(warm_up, step)
    for batch in batches:
        fill(batch)
        replay()
    now(job.device)  # This waits, since the graph's memory must outlive the last replay.


def capture(warm_up, step):
    """torch's recipe for whole-network capture. Capturing records the step, and doesn't take it."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        warm_up()
    torch.cuda.current_stream().wait_stream(side)
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        step()
    return captured.replay


def without_capture(warm_up, step):
    warm_up()
    return step


CONTENDERS = {
    "loop": loop,
    "onward": onward,
    "deterministic": partial(onward, deterministic=True),
    "lightning": lightning,
    "accelerate": accelerate,
    "graph": graph,
}
