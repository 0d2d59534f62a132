"""A Trainer's arguments, checked, and the parts that follow from them alone."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from onward.conf import StopCriterionConf, TrainingConf
from onward.data.batching import Batching
from onward.data.spec import Data
from onward.distributed.mesh import data_world
from onward.distributed.spread import fsdp_meshes, is_tensor_parallel
from onward.location import Location, Url
from onward.loggers import Logger
from onward.state.inventory import Inventory, replicated_modules
from onward.state.train_state import TrainState
from onward.step.loss import Loss, LossFn
from onward.step.tensor_parallel import TensorParallelLoss
from onward.torchutil.modules import without_replica_wrapper
from onward.torchutil.optimizers import by_name, settings_of


@dataclass(frozen=True)
class Plan:
    state: TrainState
    loss_fns: Mapping[str, LossFn]
    data: Data
    conf: TrainingConf
    device: torch.device
    run_dir: Path | None
    """For a run in object storage, its working folder while a fit has one."""
    url: Url | None
    validation: Mapping[str, Data] | None
    callbacks: list[Any]
    stop: StopCriterionConf
    loggers: list[Logger]
    init_from: Location | None
    fork_from: Location | None
    config: Mapping[str, Any]

    def batching(self) -> Batching:
        return Batching(
            batch_size=self.conf.batch_size,
            batches=self.conf.grad_agg_freq,
            world=data_world(),
            device=self.device,
            seed=self.conf.seed,
            workers=self.conf.num_workers,
            training=True,
            lockstep=bool(fsdp_meshes([self.state.model])),
            rank_invariant=self.conf.rank_invariant,
            schedule=dict(self.conf.grad_agg_schedule),
            saves_after=self._saves_after,
        )

    def _saves_after(self, step: int) -> bool:
        conf = self.conf
        cadences = () if self.run_dir is None else (conf.save_network_freq, conf.keep_every)
        due = any(isinstance(every, int) and step % every == 0 for every in cadences)
        return due or step == conf.max_steps

    def as_config(self) -> dict[str, Any]:
        """For `config.yaml`."""
        optimizers = by_name(self.state.optimizer)
        settings = {name: settings_of(optimizer) for name, optimizer in optimizers.items()}
        return {
            **self.config,
            "training": asdict(self.conf),
            "stop_criterion": asdict(self.stop),
            "optimizer_settings": settings.get("", settings),
        }

    def inventory(self) -> Inventory:
        inventory = Inventory(self.state, self.loss_fns)
        inventory.owners["config/training"] = self.conf  # A callback may change a cadence.
        inventory.owners["config/stop_criterion"] = self.stop
        return inventory

    def loss(self, name: str, function: LossFn) -> Loss:
        model = without_replica_wrapper(self.state.model)
        if is_tensor_parallel(replicated_modules(self.state).values()):
            function = TensorParallelLoss(function)
        return Loss(name, function, model, self.conf, self.device)

    def losses(self) -> list[Loss]:
        return [self.loss(name, function) for name, function in self.loss_fns.items()]
