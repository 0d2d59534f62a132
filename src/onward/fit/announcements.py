"""What the console says when a fit starts and when it ends."""

from pathlib import Path

import torch

from onward.callbacks.run import Run
from onward.checkpoint.reader import Checkpoint
from onward.conf import TrainingConf
from onward.data.kinds import unit_of
from onward.data.spec import Data
from onward.distributed.meta import was_only_reset
from onward.errors import some, warn, warn_of_change
from onward.fit.console import Console
from onward.fit.run_log import RunLog
from onward.location import Url
from onward.state.progress import Progress
from onward.state.sections import parameters
from onward.text.formatting import format_figures
from onward.torchutil.modules import trained_in_eval_mode

_BYTES_WORTH_SAVING = 20 * 10**6


def announce_start(
    console: Console, run: Run, progress: Progress, data: Data, resumed: Path | None
) -> None:
    say = console.say
    if progress.is_idle:
        more = {
            "stop_criterion": "change the stop criterion",
            "callback": "start a new run from it with fork_from",
        }.get(progress.stopped_by or "", f"raise {progress.reason}")
        say(f"This run ended at step {run.step}. To train on, {more}.")
        return
    model = run.state.model
    size = sum(parameter.numel() for parameter in model.parameters())
    where = f"{run.world_size} ranks ({run.device.type})" if run.world_size > 1 else run.device
    length = f"{run.max_steps} steps" if run.max_steps else f"{run.conf.max_epochs} epochs"
    say(
        f"Training {type(model).__name__} ({size:,} parameters) on {where}: "
        f"{length}, {_step_sizes(run.conf, data)}."
    )
    if run.device.type == "cuda" and not torch.are_deterministic_algorithms_enabled():
        say("Some GPU kernels vary from run to run. For equal bits, turn on `deterministic`.")
    if resting := trained_in_eval_mode(model):
        say(f"{some(resting, 1)} will train in eval mode. If that isn't meant, call .train().")
    if run.run_dir is not None and not run.conf.save_frozen_once:
        _suggest_saving_frozen_once(console, run)
    if resumed is not None:
        say(f"Resuming at step {run.step} from {resumed}.")
    elif run.run_dir is not None:
        say(f"Starting a new run in {run.run_dir}.")


def announce_initialisation(console: Console, run: Run) -> None:
    """For a new run that loads no weights."""
    if run.step == 0 and was_only_reset(run.state.model):
        console.say(
            "The model was on the meta device, so its weights come from reset_parameters(). If its "
            "constructor initialises them in another way, move that to a method init_weights()."
        )


def _step_sizes(conf: TrainingConf, data: Data) -> str:
    unit, per_example = unit_of(data.dataset)
    each = conf.batch_size * per_example
    if data.batches is not None:
        each, unit = 1, "of the sampler's batches"
    (_, first), *later = ({0: conf.grad_agg_freq} | conf.grad_agg_schedule).items()
    changes = some((f"{round(each * batches)} after step {step}" for step, batches in later), 3)
    return f"{round(each * first)} {unit} a step" + (f", then {changes}" if later else "")


def _suggest_saving_frozen_once(console: Console, run: Run) -> None:
    """If that would about halve a checkpoint, or do better."""
    frozen, trained = (
        sum(p.numel() * p.element_size() for p in parameters(run.state, training=training).values())
        for training in (False, True)
    )
    if frozen >= max(_BYTES_WORTH_SAVING, 3 * trained):  # Adam keeps two more of each.
        console.say(
            f"Each checkpoint will hold {frozen / 10**6:,.0f} MB of parameters that don't train. "
            "To store them once for the run, turn on `save_frozen_once`."
        )


def announce_upgrade(run: Run, progress: Progress, checkpoint: Checkpoint | None) -> None:
    """What a run of an older format does differently from here on."""
    average = run.state.average
    if checkpoint is None or checkpoint.manifest.format > 1 or progress.is_idle:
        return
    if average is not None and average.validate and average.restarted_buffers:
        warn_of_change(
            f"{checkpoint.path} has format 1, whose weight average left out buffers. From here on "
            f"it covers {some(average.restarted_buffers)}, so validation gives other scores than "
            "it would have, and so may whatever follows them, such as the best step."
        )


def announce_end(
    console: Console, run: Run, progress: Progress, log: RunLog, url: Url | None
) -> None:
    say, best, criterion = console.say, log.best, log.criterion.conf
    why = {
        "stop_criterion": f"{criterion.metric} didn't improve for {criterion.patience} steps",
        "callback": "a callback asked to stop",
    }.get(progress.stopped_by or "", f"it reached {progress.reason}")
    say(f"{outcome_of(progress).capitalize()} at step {run.step}: {why}.")
    if best.metric is not None and best.value is not None:
        (figure,) = format_figures({best.metric: best.value})
        say(f"Best: {figure} at step {best.step}.")
    elif run.conf.best_metric is not None:
        warn(f"No best checkpoint was kept: no finite {run.conf.best_metric!r} was logged.")
    if run.run_dir is not None:
        say(f"The log, checkpoints and results are in {url or run.run_dir}.")


def outcome_of(progress: Progress) -> str:
    return "stopped early" if progress.stopped_by else "finished"
