"""From a dataset to the batches of each step."""

from onward.data.documents import Documents
from onward.data.mixture import Mixture
from onward.data.packing import Packed
from onward.data.spec import Data
from onward.data.tokenizing import write_tokens
from onward.data.tokens import Tokens

__all__ = ["Data", "Documents", "Mixture", "Packed", "Tokens", "write_tokens"]
