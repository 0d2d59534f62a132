"""Lightning.

Its options: `seed_everything(workers=True)`, `deterministic`, torchdata's `StatefulDataLoader`,
`ModelCheckpoint(save_last=True)` with `ckpt_path="last"`, and `OnExceptionCheckpoint` for SIGTERM.
Its log is `TensorBoardLogger`'s, in one `version`, since `CSVLogger` can't take a step back.

The extra code saves the random generators, which Lightning doesn't: the main process's in a
callback, and each worker's in the dataset's `state_dict`, as torchdata's README advises. It also
reads the checkpoint's step for `purge_step`, which marks the steps that will be redone as void.
"""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks.peers import events
from benchmarks.peers import job as common


class Module(lightning.LightningModule):
    def __init__(self, job):
        super().__init__()
        self.job, self.model = job, common.make_model()

    def training_step(self, batch):
        loss = self.job.loss(self.model, batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer, scheduler = common.make_optimizer_and_scheduler(self.model)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class ExamplesWithState(common.Examples):
    def state_dict(self):
        return {"generator": torch.get_rng_state()}

    def load_state_dict(self, state):
        torch.set_rng_state(state["generator"])


class SaveGenerator(lightning.Callback):
    saved = None

    def state_dict(self):
        return {"generator": torch.get_rng_state()}

    def load_state_dict(self, state):
        self.saved = state["generator"]

    def on_train_start(self, trainer, module):
        """Not earlier, since starting the loader draws a number."""
        if self.saved is not None:
            torch.set_rng_state(self.saved)


def saved_step(job):
    checkpoints = (torch.load(path, weights_only=True) for path in job.folder.glob("*.ckpt"))
    return max((checkpoint["global_step"] for checkpoint in checkpoints), default=0)


def train(job):
    lightning.seed_everything(0, workers=True)
    ranks, module = job.ranks or 1, Module(job)
    examples = (ExamplesWithState if job.extra_code else common.Examples)(job)
    loader = StatefulDataLoader(
        examples, common.BATCH // ranks, shuffle=True, num_workers=job.workers
    )
    callbacks = [
        ModelCheckpoint(job.folder, every_n_train_steps=common.SAVE_EVERY, save_last=True),
        OnExceptionCheckpoint(job.folder),
    ]
    purge_step = saved_step(job) if job.extra_code else None
    # With a longer queue, a kill could lose events from before the checkpoint.
    logger = TensorBoardLogger(job.folder, "log", version=0, purge_step=purge_step, max_queue=1)
    trainer = lightning.Trainer(
        max_steps=common.STEPS,
        deterministic=True,
        callbacks=[*callbacks, SaveGenerator()] if job.extra_code else callbacks,
        logger=logger,
        log_every_n_steps=1,
        enable_progress_bar=False,
        accelerator="cpu",
        devices=ranks,
        plugins=[LightningEnvironment()],  # Or it would look for a cluster, and start MPI.
    )
    trainer.fit(module, loader, ckpt_path="last")
    return module.model


def read_log(job):
    return [(step + 1, loss) for step, loss in events.losses(job.folder / "log/version_0")]
