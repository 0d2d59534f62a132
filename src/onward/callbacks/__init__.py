"""Ready-made callbacks."""

from onward.callbacks.metric import MetricCallback
from onward.callbacks.performance import PerformanceCallback
from onward.callbacks.scheduler import CosineSchedule, LRSchedulerCallback
from onward.callbacks.spikes import SpikeGuard

__all__ = [
    "CosineSchedule",
    "LRSchedulerCallback",
    "MetricCallback",
    "PerformanceCallback",
    "SpikeGuard",
]
