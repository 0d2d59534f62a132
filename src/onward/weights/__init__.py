"""A model's weights and training record, apart from the rest of a run: loading and exporting."""

from onward.weights.exporting import Description, describe, export
from onward.weights.loading import load_weights

__all__ = ["Description", "describe", "export", "load_weights"]
