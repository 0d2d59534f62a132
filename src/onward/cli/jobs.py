"""From a config to a Job and its Trainer."""

import inspect
import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig, ListConfig, OmegaConf
from torch import nn

from onward.average import WeightAverage
from onward.errors import InputError, suggest
from onward.job import Job
from onward.runtime import setup
from onward.sharding import shard
from onward.state import TrainState
from onward.trainer import Trainer


def build_job(config: DictConfig) -> Job:
    """Seed, then call the config's `build` function, or else make its parts by `_target_`."""
    for folder in (str(Path.cwd()), config.code_dir):
        if folder is not None and folder not in sys.path:
            sys.path.insert(0, folder)
    device = setup(config.training)

    def place(model: nn.Module) -> nn.Module:
        """Call this before making the optimizer: sharding replaces the parameters."""
        return shard(model, device) if config.shard else model.to(device)

    build = _from_targets if config.build is None else _find(config.build, "build")
    job = build(config, place)
    if not isinstance(job, Job):
        raise InputError(f"{config.build} must return an onward.Job, not a {type(job).__name__}.")
    if config.compile:
        job.state.compile_model()
    job.callbacks = [*job.callbacks, *_make_each(config.callbacks, "callbacks")]
    return job


def make_trainer(job: Job, config: DictConfig) -> Trainer:
    sections: Any = OmegaConf.to_container(config, resolve=True)
    return Trainer(
        job.state,
        job.loss_fn,
        job.data,
        config.training,
        run_dir=None if config.run_dir is None else str(config.run_dir),
        validation=job.validation,
        callbacks=job.callbacks,
        stop=config.stop_criterion,
        loggers=_make_each(config.loggers, "loggers"),
        init_from=config.init_from,
        config=sections,
    )


def _from_targets(config: DictConfig, place: Any) -> Job:
    model = _make(config.model, "model")
    if not isinstance(model, nn.Module):
        raise InputError(f"model must make a torch.nn.Module, not a {type(model).__name__}.")
    model = place(model)
    optimizer = _make(config.optimizer, "optimizer", model.parameters())
    scheduler = config.scheduler and _make(config.scheduler, "scheduler", optimizer)
    average = None if config.ema_decay is None else WeightAverage(model, config.ema_decay)
    return Job(
        TrainState(model, optimizer, scheduler=scheduler, average=average),
        _make_loss(config.loss),
        _make(config.data, "data"),
        validation=config.validation and _make(config.validation, "validation"),
    )


def _make_loss(section: Any) -> Any:
    """The target may be the loss function itself, or something that makes it."""
    if isinstance(section, str):
        return _find(section, "loss")
    target = _target(section, "loss")
    if inspect.isfunction(target):
        parameters = inspect.signature(target).parameters.values()
        if sum(p.default is p.empty and p.name not in section for p in parameters) >= 2:
            return _make(section, "loss", _partial_=True)
    return _make(section, "loss")


def _make_each(section: Any, key: str) -> list[Any]:
    entries = section.values() if isinstance(section, Mapping) else section or ()
    if not isinstance(section, DictConfig | ListConfig | None):
        entries = [section]
    return [_make(entry, key) for entry in entries if entry is not None]


def _make(section: Any, key: str, *args: Any, **options: Any) -> Any:
    _check_arguments(_target(section, key), section, key)
    try:
        if args:  # Handed over after Hydra is done, or it would try to convert them.
            return instantiate(section, _convert_="all", _partial_=True)(*args)
        return instantiate(section, _convert_="all", **options)
    except InstantiationException as error:
        cause = error.__cause__
        if cause is None or str(error).startswith("Error locating"):
            raise InputError(f"{key}: {str(error).split(', set env var')[0]}") from None
    raise cause  # The user's own error, with its own traceback.


def _check_arguments(target: Any, section: Any, key: str) -> None:
    try:
        parameters = inspect.signature(target).parameters
    except (TypeError, ValueError):
        return
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in section:
            if not name.startswith("_") and name not in parameters:
                raise InputError(f"{key} has no key {name!r}. {suggest(name, parameters)}")


def _target(section: Any, key: str) -> Any:
    if not isinstance(section, Mapping) or "_target_" not in section:
        raise InputError(f"{key} needs `_target_: module.name`, but it is {section!r}.")
    return _find(section["_target_"], key)


def _find(dotted: str, key: str) -> Any:
    """Unlike Hydra's search, this tells a wrong name from an error inside the user's module."""
    first, *rest = str(dotted).split(".")
    found: Any = None
    path = ""
    for part in (first, *rest):
        path = f"{path}.{part}" if path else part
        if found is not None and hasattr(found, part):
            found = getattr(found, part)
            continue
        try:
            found = import_module(path or "?")
        except ModuleNotFoundError as error:
            if not f"{path or '?'}.".startswith(f"{error.name}."):
                raise
            names = [name for name in dir(found) if not name.startswith("_")]
            hint = suggest(part, names) if found else "Put it beside the YAML file, or install it."
            raise InputError(f"{key}: there is no {path!r}. {hint}") from None
    return found
