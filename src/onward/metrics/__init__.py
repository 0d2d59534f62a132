"""Metrics that are exact on any number of ranks."""

from onward.metrics.base import Metric
from onward.metrics.inference import InferStats
from onward.metrics.mean import MeanAbsoluteError, MeanMetric

__all__ = ["InferStats", "MeanAbsoluteError", "MeanMetric", "Metric"]
