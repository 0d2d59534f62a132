"""From a run folder back to its Job with the saved weights, and to that Job's scores."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import cast

from omegaconf import DictConfig

from onward.callbacks import PerformanceCallback
from onward.checkpoint.reader import Checkpoint
from onward.checkpoint.store import Store, locate
from onward.data.indexed.batch_sampler import epochs_of
from onward.data.indexed.order import Order
from onward.data.spec import Data, as_named_data
from onward.distributed import World
from onward.distributed.mesh import data_world
from onward.distributed.srun import keep_apart
from onward.errors import InputError, warn
from onward.job import Job
from onward.location import Given
from onward.state.scoring import with_eval_mode
from onward.storage.copies import Needs, local_copy
from onward.weights import load_weights
from onward.weights.sources import Which
from onward.yaml_jobs.build import build_job, make_trainer
from onward.yaml_jobs.saved_config import saved_config

_TIMED = "performance/inference/"
_TIMING_SECONDS = 20
_FEWEST_BATCHES, _MOST_BATCHES = 10, 100


def load_run(
    run: Given, weights: str = "newest", overrides: Sequence[str] = ()
) -> tuple[Job, DictConfig]:
    """Build the job of a run folder, or of one of its checkpoints, and load its weights.

    The config that comes back has no `run_dir` and no loggers, so nothing made from it writes.
    """
    if weights not in ("newest", "best", "average"):
        raise InputError(f'weights must be "newest", "best" or "average", not {weights!r}.')
    with local_copy(run, Needs(weights_only=True)) as path:
        return _load_run(path.resolve(), weights, overrides)


def _load_run(run: Path, weights: str, overrides: Sequence[str]) -> tuple[Job, DictConfig]:
    instead = (
        "call onward.weights.load_weights(model, run_dir), and then Trainer.validate() or the "
        "model itself"
    )
    config = saved_config(run, overrides, instead=instead)
    config.run_dir = config.init_from = config.fork_from = None
    config.loggers = []
    if not Store(run).checkpoints():
        locate(run)  # It raises the error now, before the data is loaded for nothing.
    keep_apart()  # Under srun, each task may have been given another run.
    job = build_job(config, to_train=False)
    # Only now, since a live run may prune a checkpoint while the data loads.
    state, checkpoint = job.state, locate(run, best=weights == "best")
    if state.extras:  # The loss may use them. Otherwise the optimizer's state can stay on disk.
        state.restore_checkpoint(checkpoint)
        for optimizer in with_eval_mode(state):
            optimizer.eval()  # The weights below are for eval already, and mustn't be converted.
    load_weights(state.model, run if weights == "best" else checkpoint, cast(Which, weights))
    state.step = Checkpoint(checkpoint).manifest.step
    if state.average is not None and state.average.validate and weights == "newest":
        warn("This run's log scores its averaged weights. To use those, add --weights average.")
    state.average = None  # Validation would put it in place of the weights that were asked for.
    return job, config


def score(
    job: Job, config: DictConfig, *, warmup: int, batches: int | None
) -> tuple[dict[str, float], int]:
    """Validation's figures and the timings of a second pass, and how many batches that timed.

    The passes are apart because scores need every example once, and timings enough batches.
    """
    if job.validation is None:
        raise InputError(
            "This run has no validation data to score. To a YAML job you can add some now: "
            "'validation={_target_: module.name}'"
        )
    sets = {name: _repeatable(data) for name, data in as_named_data(job.validation).items()}
    name, data = next(iter(sets.items()))  # The first set is timed.
    watched = replace(job, callbacks=[*job.callbacks, PerformanceCallback("inference", warmup=0)])
    scores = make_trainer(watched, config).validate(sets if name else data)
    if batches is None:
        latency = next(value for key, value in scores.items() if re.match(f"{_TIMED}.*p50", key))
        affordable = int(1000 * _TIMING_SECONDS / latency)
        batches = min(max(affordable, _FEWEST_BATCHES), _MOST_BATCHES)
        batches = World.on_host().gather(batches)[0]  # Each rank has its own clock.

    # Without the job's callbacks, whose work is not inference.
    unit = None if job.generate is None else "tokens"
    timed = replace(job, callbacks=[PerformanceCallback("inference", warmup=warmup, unit=unit)])
    repeated = _repeated(data, config, (warmup + batches) * data_world().size)
    timings = make_trainer(timed, config).validate(repeated)
    figures = {key: value for key, value in scores.items() if not key.startswith(_TIMED)}
    return figures | {k: v for k, v in timings.items() if k.startswith(_TIMED)}, batches


def _repeatable(data: Data) -> Data:
    if isinstance(data.dataset, Iterator):
        return replace(
            data, dataset=list(data.dataset), shuffle=False, per_rank=None, shuffle_buffer=None
        )
    return data


def _repeated(data: Data, config: DictConfig, batches: int) -> Data:
    """Validation's first batches, over again if there are too few. A short last one is left out
    unless it is the only one."""
    size = data.batch_size or config.training.batch_size
    if data.is_stream:
        examples = list(islice(data.dataset, batches * size))
        data = replace(data, dataset=examples, per_rank=None, shuffle_buffer=None)
    if data.batches is not None:
        epoch = epochs_of(data, config.training.seed, training=False).first
        first = [epoch.indices[a:b] for a, b in pairwise(epoch.bounds[: batches + 1])]
        return replace(data, batches=[*islice(cycle(first), batches)])
    order = Order(data, config.training.seed, shuffle=bool(data.shuffle))
    size = min(size, order.length)
    indices = order.indices(0, 0, min(order.length // size, batches) * size).tolist()
    repeated = [*islice(cycle(indices), batches * size)]
    return replace(data, order=repeated, shuffle=None, batch_size=size)
