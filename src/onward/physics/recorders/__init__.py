"""Recorders: callbacks that look at the model now and then. They work with any Trainer."""

from onward.physics.recorders.batches import ConstraintRecorder
from onward.physics.recorders.monitor import Monitor
from onward.physics.recorders.predictions import Inferencer, Validator

__all__ = ["ConstraintRecorder", "Inferencer", "Monitor", "Validator"]
