"""Onward. Resuming has no options, and `rank_invariant` is set where the ranks are compared."""

import json

from benchmarks.peers import job as common
from onward import Trainer, TrainingConf, TrainState, setup


def train(job):
    batches_a_step = 2 if job.ranks else 1  # `rank_invariant` needs a batch for each rank.
    conf = TrainingConf(
        max_steps=common.STEPS,
        batch_size=common.BATCH // batches_a_step,
        grad_agg_freq=batches_a_step,
        rank_invariant=job.ranks is not None,
        num_workers=job.workers,
        save_network_freq=common.SAVE_EVERY,
        summary_freq=1,
        device="cpu",
    )
    setup(conf)
    model = common.make_model()
    optimizer, scheduler = common.make_optimizer_and_scheduler(model)
    state = TrainState(model, optimizer, scheduler=scheduler)
    Trainer(state, job.loss, common.Examples(job), conf, run_dir=job.folder / "run").fit()
    return model


def read_log(job):
    lines = map(json.loads, (job.folder / "run/metrics.jsonl").read_text().splitlines())
    return [(line["step"], line["train/loss"]) for line in lines]
