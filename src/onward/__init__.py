"""Onward: kill a run at any instant, type the same command, and it ends with the same bits."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from onward.callbacks.base import Callback
    from onward.callbacks.run import Run
    from onward.checkpoint.stats import TrainingStats
    from onward.conf import (
        NTKConf,
        StopCriterionConf,
        TrainingConf,
        VariationalTraining,
        register_training_configs,
    )
    from onward.data import Data
    from onward.distributed.setup import setup
    from onward.job import Job
    from onward.state.average import WeightAverage
    from onward.state.record import WeightTrainingStat
    from onward.state.train_state import TrainState
    from onward.trainer import Result, Trainer

# Names load on first use, so that commands which only read files start without torch.
_HOMES = {
    "Callback": "callbacks.base",
    "Data": "data",
    "Job": "job",
    "NTKConf": "conf",
    "Result": "trainer",
    "Run": "callbacks.run",
    "StopCriterionConf": "conf",
    "TrainState": "state.train_state",
    "Trainer": "trainer",
    "TrainingConf": "conf",
    "TrainingStats": "checkpoint.stats",
    "VariationalTraining": "conf",
    "WeightAverage": "state.average",
    "WeightTrainingStat": "state.record",
    "register_training_configs": "conf",
    "setup": "distributed.setup",
}

__all__ = [
    "Callback",
    "Data",
    "Job",
    "NTKConf",
    "Result",
    "Run",
    "StopCriterionConf",
    "TrainState",
    "Trainer",
    "TrainingConf",
    "TrainingStats",
    "VariationalTraining",
    "WeightAverage",
    "WeightTrainingStat",
    "register_training_configs",
    "setup",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'onward' has no attribute {name!r}")
        return getattr(import_module(f"onward.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
