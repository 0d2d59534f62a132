"""From a config to a Job and its Trainer."""

import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch import nn

from onward.distributed import World
from onward.distributed.fsdp import shard
from onward.distributed.mesh import explaining_absent_ranks
from onward.distributed.meta import materialise
from onward.distributed.setup import setup
from onward.errors import InputError, suggest
from onward.job import Job
from onward.loggers import NAMES
from onward.state.average import WeightAverage
from onward.state.inventory import replicated_modules
from onward.state.train_state import TrainState
from onward.torchutil.optimizers import by_name
from onward.trainer import Trainer
from onward.yaml_jobs.compose import as_text
from onward.yaml_jobs.lost_sections import explaining_lost_sections
from onward.yaml_jobs.optimizers import make_optimizers
from onward.yaml_jobs.targets import find, make, several, target_of

_USE_RANKS = (
    "onward train, evaluate and replay start them with --ranks. For the other commands, let the "
    "job build the whole model when torch.distributed.is_initialized() is false."
)


def build_job(config: DictConfig, *, to_train: bool = True) -> Job:
    """Seed, then call the config's `build` function, or else make its parts by `_target_`."""
    _make_importable(config.code_dir)
    device = setup(config.training)

    # FSDP2 may order a backward pass's sums in its own way, so one rank must use it too.
    even_alone = to_train and config.training.rank_invariant
    is_sharded = config.shard and (World().size > 1 or even_alone)

    def place(model: nn.Module) -> nn.Module:
        """Call this before making the optimizer: sharding replaces the parameters."""
        if is_sharded:
            model = shard(model, device, even_alone=True)
        materialise([model], (), device, config.training.seed)
        return model if is_sharded else model.to(device)

    build = _from_targets if config.build is None else find(config.build, "build")
    with explaining_absent_ranks(_USE_RANKS), explaining_lost_sections(config):
        job = build(config, place)
    if not isinstance(job, Job):
        raise InputError(f"{config.build} must return an onward.Job, not a {type(job).__name__}.")
    # Not left to the Trainer: `onward evaluate` and `generate` load weights before they have one.
    modules, optimizers = replicated_modules(job.state), by_name(job.state.optimizer)
    materialise([*modules.values()], optimizers.values(), device, config.training.seed)
    if config.compile == "loss":
        job.loss_fn = _compiled(job.loss_fn)
    elif config.compile:
        job.state.compile_model()
    job.callbacks = [*job.callbacks, *(make(s, key) for key, s in _entries(config, "callbacks"))]
    return job


def make_trainer(job: Job, config: DictConfig) -> Trainer:
    sections = as_text(OmegaConf.to_container(config, resolve=True))
    return Trainer(
        job.state,
        job.loss_fn,
        job.data,
        config.training,
        run_dir=None if config.run_dir is None else str(config.run_dir),
        validation=job.validation,
        callbacks=job.callbacks,
        stop=config.stop_criterion,
        loggers=[_make_logger(section, key) for key, section in _entries(config, "loggers")],
        init_from=config.init_from,
        fork_from=config.fork_from,
        config=sections,
        data_mesh=job.data_mesh,
    )


def _make_importable(code_dir: str | None) -> None:
    """A job's code is looked for in `code_dir`, and then in the working folder."""
    for folder in (str(Path.cwd()), code_dir):
        if folder is not None and (folder := str(Path(folder).expanduser())) not in sys.path[:2]:
            sys.path.insert(0, folder)


def _compiled(loss_fn: Any) -> Any:
    if isinstance(loss_fn, Mapping):
        return {name: _compiled(function) for name, function in loss_fn.items()}
    # What isn't callable is passed on, for the Trainer to refuse.
    return torch.compile(loss_fn) if callable(loss_fn) else loss_fn


def _from_targets(config: DictConfig, place: Any) -> Job:
    model = make(config.model, "model")
    if not isinstance(model, nn.Module):
        raise InputError(f"model must make a torch.nn.Module, not a {type(model).__name__}.")
    model = place(model)
    optimizer, scheduler = make_optimizers(config, model)
    if not isinstance(config.ema_decay, int | float | None):
        raise InputError(f"ema_decay must be a number such as 0.999, not {config.ema_decay!r}.")
    average = None if config.ema_decay is None else WeightAverage(model, config.ema_decay)
    return Job(
        TrainState(model, optimizer, scheduler=scheduler, average=average),
        _make_loss(config.loss),
        make(config.data, "data"),
        validation=_make_validation(config.validation),
    )


def _make_validation(section: Any) -> Any:
    if isinstance(section, DictConfig) and (sets := several(section)) is not None:
        return {name: make(entry, f"validation.{name}") for name, entry in sets.items()}
    return make(section, "validation") if section else None


def _make_loss(section: Any) -> Any:
    """The target may be the loss function itself, or something that makes it."""
    section = DictConfig({"_target_": section}) if isinstance(section, str) else section
    target = target_of(section, "loss")
    if (getattr(target, "__module__", None) or "").startswith("torch.nn."):
        raise InputError(
            f"loss must be a function of (model, batch), and {section._target_} takes predictions. "
            "Name a function of your own that calls the model and then this."
        )
    if inspect.isfunction(target):
        parameters = inspect.signature(target).parameters.values()
        positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        if sum(p.default is p.empty and p.name not in section for p in positional) >= 2:
            return make(section, "loss", _partial_=True)
    return make(section, "loss")


def _entries(config: DictConfig, key: str) -> list[tuple[str, Any]]:
    """A section may be one entry, a list, or a mapping, whose entries overrides can reach."""
    section = config[key]
    entries: Any = [(key, section)]
    if isinstance(section, str):
        entries = [(key, name.strip()) for name in section.split(",")]
    elif isinstance(section, ListConfig):
        entries = [(f"{key}.{index}", entry) for index, entry in enumerate(section)]
    elif isinstance(section, Mapping) and "_target_" not in section:
        entries = [(f"{key}.{name}", entry) for name, entry in section.items()]
    return [(name, entry) for name, entry in entries if entry is not None]


def _make_logger(section: Any, key: str) -> Any:
    if not isinstance(section, str):
        return make(section, key)
    if section not in NAMES:
        raise InputError(f"There is no logger {section!r}. {suggest(section, NAMES)}")
    return NAMES[section]()
