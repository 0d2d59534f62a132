"""Refusing a config that doesn't fit the data, before anything is written."""

from dataclasses import fields
from typing import Any

from torch.utils.data import DataLoader

from onward.conf import StopCriterionConf, TrainingConf
from onward.data.indexed.samplers import gives_a_share
from onward.data.spec import Data
from onward.distributed.mesh import data_world
from onward.errors import InputError, warn


def check_against_config(data: Data, conf: TrainingConf, stop: StopCriterionConf) -> None:
    if data.loader is not None:
        _check_loader(data.loader, data.workers, conf)
    elif data.batch_size not in (None, conf.batch_size):
        raise InputError("Set the training batch_size in TrainingConf, not in Data.")
    if data.is_mixture:
        keys = [key.name for key in fields(conf) if getattr(conf, key.name) == "epoch"]
        keys += ["max_epochs"] * (conf.max_epochs is not None)
        keys += ["the stop criterion's freq"] * (stop.freq == "epoch")
        if keys:
            raise InputError(f"A Mixture has no end, so {keys[0]} can't count epochs. Use steps.")


def _check_loader(loader: DataLoader[Any], workers: int, conf: TrainingConf) -> None:
    """`workers` are those that the loader leaves to Onward to start."""
    if loader.batch_size not in (None, conf.batch_size):
        raise InputError(
            f"The DataLoader's batch_size is {loader.batch_size}, and the config's is "
            f"{conf.batch_size}. Set TrainingConf(batch_size={loader.batch_size})."
        )
    if workers and conf.num_workers not in (0, workers):
        raise InputError(
            f"The DataLoader's num_workers is {workers}, and the config's is "
            f"{conf.num_workers}. Set only one, or both alike."
        )
    ranks = data_world().size
    if gives_a_share(loader.sampler) and conf.grad_agg_freq % ranks and not conf.rank_invariant:
        warn(
            f"Each of the DataLoader's batches of {conf.batch_size} is split over the {ranks} "
            "ranks. For every rank to take a whole one, as in a plain loop, set grad_agg_freq to "
            f"{ranks * conf.grad_agg_freq}."
        )
