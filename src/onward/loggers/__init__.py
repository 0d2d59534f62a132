"""Copies of the log for other tools. A client is imported when its logger is made."""

from onward.loggers.base import Logger
from onward.loggers.csv import CSVLogger
from onward.loggers.mlflow import MLflowLogger
from onward.loggers.tensorboard import TensorBoardLogger
from onward.loggers.wandb import WandbLogger
from onward.runfolder.media import Media

__all__ = [
    "NAMES",
    "CSVLogger",
    "Logger",
    "MLflowLogger",
    "Media",
    "TensorBoardLogger",
    "WandbLogger",
]

NAMES: dict[str, type[Logger]] = {
    "csv": CSVLogger,
    "mlflow": MLflowLogger,
    "tensorboard": TensorBoardLogger,
    "wandb": WandbLogger,
}
"""What `loggers=[csv,tensorboard]` in a config stands for."""
