"""From a dataset to the batches of each step."""

from onward.data.mixing.mixture import Mixture
from onward.data.spec import Data
from onward.data.tokens.documents import Documents
from onward.data.tokens.packing import Packed
from onward.data.tokens.tokenizing import load_tokenizer, write_tokens
from onward.data.tokens.windows import Tokens

__all__ = ["Data", "Documents", "Mixture", "Packed", "Tokens", "load_tokenizer", "write_tokens"]
