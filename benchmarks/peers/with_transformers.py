"""transformers' Trainer.

Its options: `full_determinism`, `seed` and `data_seed`, `resume_from_checkpoint` with
`get_last_checkpoint`, and `enable_jit_checkpoint` for SIGTERM. By default its sampler is seeded,
and it skips the batches that are done and restores the generators. Its log is `trainer_state.json`.

The extra code seeds each example by the epoch and its index.
"""

import json

from torch.utils.data import default_collate
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

from benchmarks.peers import job as common


def train(job):
    class TrainerWithLoss(Trainer):
        def compute_loss(self, model, inputs, **_):
            return job.loss(model, inputs["batch"])

    class SetEpoch(TrainerCallback):
        def on_epoch_begin(self, args, state, control, **_):
            examples.epoch = state.global_step // common.STEPS_AN_EPOCH

    arguments = TrainingArguments(
        job.folder,
        max_steps=common.STEPS,
        per_device_train_batch_size=common.BATCH // (job.ranks or 1),
        max_grad_norm=0,
        full_determinism=True,
        seed=0,
        data_seed=0,
        dataloader_num_workers=job.workers,
        save_steps=common.SAVE_EVERY,
        enable_jit_checkpoint=True,
        logging_steps=1,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    set_seed(0)
    model = common.make_model()
    examples = (common.ExamplesSeededByEpoch if job.extra_code else common.Examples)(job)
    trainer = TrainerWithLoss(
        model,
        arguments,
        data_collator=lambda rows: {"batch": default_collate(rows)},
        train_dataset=examples,
        optimizers=common.make_optimizer_and_scheduler(model),
        callbacks=[SetEpoch()] if job.extra_code else [],
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(job.folder))
    trainer.save_state()
    return model


def read_log(job):
    history = json.loads((job.folder / "trainer_state.json").read_text())["log_history"]
    return [(entry["step"], entry["loss"]) for entry in history if "loss" in entry]
