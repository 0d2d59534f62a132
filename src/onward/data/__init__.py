"""From a dataset to the batches of each step."""

from onward.data.spec import Data

__all__ = ["Data"]
