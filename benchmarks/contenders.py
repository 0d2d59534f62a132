"""The same training, written by hand and with each framework, set up as fast as its docs allow."""

import logging
import tempfile
import warnings
from importlib.util import find_spec
from itertools import count, islice

import torch
from torch.utils.data import DataLoader, default_collate

from onward import Trainer, TrainingConf, TrainState


def _plain(job, batches):
    model, optimizer, loss_fn = job.model, job.optimizer, job.loss_fn
    for batch in islice(batches, job.steps):
        if job.device != "cpu":
            batch = [tensor.to(job.device, non_blocking=True) for tensor in batch]
        optimizer.zero_grad()
        loss_fn(model, batch).backward()
        optimizer.step()


def _loader(job, workers=0):
    return DataLoader(
        job.data,
        job.batch_size,
        shuffle=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=job.device != "cpu",
    )


def _epochs(loader):
    return (batch for _ in count() for batch in loader)


def floor(job):
    x, y = job.data.tensors
    orders = (torch.randperm(len(x)).split(job.batch_size) for _ in count())
    _plain(job, ((x.index_select(0, i), y.index_select(0, i)) for order in orders for i in order))


def usual_loop(job, workers=0):
    _plain(job, _epochs(_loader(job, workers)))


def onward(job, run_dir=None, **settings):
    conf = TrainingConf(
        max_steps=job.steps, batch_size=job.batch_size, device=job.device, **settings
    )
    Trainer(
        TrainState(job.model, job.optimizer), job.loss_fn, job.data, conf, run_dir=run_dir
    ).fit()


def ignite(job):
    from ignite.engine import Engine

    def step(engine, batch):
        if job.device != "cpu":
            batch = [tensor.to(job.device, non_blocking=True) for tensor in batch]
        job.optimizer.zero_grad()
        job.loss_fn(job.model, batch).backward()
        job.optimizer.step()

    Engine(step).run(_loader(job), max_epochs=1, epoch_length=job.steps)


def accelerate(job):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=job.device == "cpu")
    model, optimizer, loader = accelerator.prepare(job.model, job.optimizer, _loader(job))
    for batch in islice(_epochs(loader), job.steps):
        optimizer.zero_grad()
        accelerator.backward(job.loss_fn(model, batch))
        optimizer.step()


def lightning(job):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = job.model

        def training_step(self, batch):
            return job.loss_fn(self.model, batch)

        def configure_optimizers(self):
            return job.optimizer

    logging.disable(logging.INFO)
    kind = torch.device(job.device).type
    with warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(
            barebones=True, max_steps=job.steps, accelerator=kind, devices=1
        )
        trainer.fit(Module(), _loader(job))


def transformers(job):
    import transformers

    class TrainerWithLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return job.loss_fn(model, inputs["batch"])

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=job.steps,
            per_device_train_batch_size=job.batch_size,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            logging_nan_inf_filter=False,
            logging_strategy="no",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            remove_unused_columns=False,
            use_cpu=job.device == "cpu",
        )
        TrainerWithLoss(
            job.model,
            arguments,
            data_collator=lambda rows: {"batch": default_collate(rows)},
            train_dataset=job.data,
            optimizers=(job.optimizer, None),
        ).train()


def installed_peers():
    peers = (ignite, accelerate, lightning, transformers)
    return {peer.__name__: peer for peer in peers if find_spec(peer.__name__)}
