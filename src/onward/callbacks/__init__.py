"""Ready-made callbacks."""

from onward.callbacks.metric import MetricCallback
from onward.callbacks.performance import PerformanceCallback
from onward.callbacks.scheduler import CosineSchedule, LRSchedulerCallback

__all__ = ["CosineSchedule", "LRSchedulerCallback", "MetricCallback", "PerformanceCallback"]
