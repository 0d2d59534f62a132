"""Accelerate.

Its options: `set_seed(deterministic=True)`, `use_seedable_sampler` with `set_epoch`, `save_state`
and `load_state`, `skip_first_batches`, and `split_batches` for the same batches on any ranks. The
loader has its own generator, or starting it in mid-epoch would move the restored global one. The
TensorBoard tracker gets `purge_step`, which marks the steps that will be redone as void.
`use_stateful_dataloader`, the alternative to skipping, doesn't save a worker's generator either.

The extra code seeds each example by the epoch and its index, and saves and leaves at a SIGTERM.
"""

import signal
import sys
import threading

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

from benchmarks.peers import events
from benchmarks.peers import job as common


def train(job):
    loading = DataLoaderConfiguration(use_seedable_sampler=True, data_seed=0, split_batches=True)
    accelerator = Accelerator(
        cpu=True, dataloader_config=loading, log_with="tensorboard", project_dir=job.folder
    )
    set_seed(0, deterministic=True)
    examples = (common.ExamplesSeededByEpoch if job.extra_code else common.Examples)(job)
    generator = torch.Generator().manual_seed(0)
    loader = DataLoader(
        examples, common.BATCH, shuffle=True, num_workers=job.workers, generator=generator
    )
    model = common.make_model()
    model, optimizer, scheduler, loader = accelerator.prepare(
        model, *common.make_optimizer_and_scheduler(model), loader
    )

    step = max((int(path.name) for path in job.folder.glob("checkpoints/*")), default=0)
    if step:
        accelerator.load_state(job.folder / f"checkpoints/{step}")
    accelerator.init_trackers("log", init_kwargs={"tensorboard": {"purge_step": step + 1}})
    must_leave = threading.Event()
    if job.extra_code:
        signal.signal(signal.SIGTERM, lambda *_: must_leave.set())

    for epoch in range(step // common.STEPS_AN_EPOCH, common.EPOCHS):
        examples.epoch = epoch
        loader.set_epoch(epoch)
        done = step % common.STEPS_AN_EPOCH
        for batch in accelerator.skip_first_batches(loader, done) if done else loader:
            loss = job.loss(model, batch)
            accelerator.backward(loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            step += 1
            accelerator.log({"loss": loss.item()}, step=step)
            if step % common.SAVE_EVERY == 0 or must_leave.is_set():
                accelerator.save_state(job.folder / f"checkpoints/{step}")
            if must_leave.is_set():
                sys.exit(128 + signal.SIGTERM)
    accelerator.end_training()
    return accelerator.unwrap_model(model)


def read_log(job):
    return events.losses(job.folder / "log")
