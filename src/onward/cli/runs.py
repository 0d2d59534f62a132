"""From a run folder back to its Job, with the saved weights in the model."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from omegaconf import DictConfig

from onward.checkpoint.store import locate
from onward.cli.config import MAX_YAML_BYTES, compose
from onward.cli.jobs import build_job
from onward.errors import CheckpointError, InputError
from onward.job import Job
from onward.runfolder import RunFolder
from onward.text import read_text
from onward.weights import Which, load_weights


def load_run(
    run: Path, weights: str = "newest", overrides: Sequence[str] = ()
) -> tuple[Job, DictConfig]:
    """Build the job of a run folder, or of one of its checkpoints, and load its weights.

    The config that comes back has no `run_dir`, so that nothing made from it writes there.
    """
    run = run.expanduser().absolute()
    folder = RunFolder(run.parent.parent if run.parent.name == "checkpoints" else run)
    if not folder.config.is_file():
        problem = "is no run folder: it has no config.yaml" if run.exists() else "doesn't exist"
        raise CheckpointError(f"{run} {problem}. Give the run_dir of an `onward train`.")
    # `onward train` always records this key, even when it is empty.
    if not re.search(r"^code_dir:", read_text(folder.config, max_bytes=MAX_YAML_BYTES), re.M):
        raise InputError(
            f"A Python script made the run in {folder.path}, so its config doesn't say how to "
            "build the model. In that script, call onward.weights.load_weights(model, run_dir), "
            "and then Trainer.validate() or the model itself."
        )
    if not folder.store.checkpoints():
        locate(run)  # This says so, before the data is loaded for nothing.
    config = compose(str(folder.config), overrides)
    config.run_dir = config.init_from = None
    config.shard = False  # This is one process, and it reads shards as whole tensors.
    job = build_job(config)
    load_weights(job.state.model, run, cast(Which, weights))
    return job, config
