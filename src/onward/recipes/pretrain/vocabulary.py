"""The tokenizer that a config names."""

from dataclasses import dataclass
from typing import Any

from onward.checks import whole_number
from onward.data import load_tokenizer
from onward.errors import InputError, needs_extra

with needs_extra("recipes"):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any
    size: int
    end_token: int

    @classmethod
    def from_config(cls, config: Any) -> "Vocabulary":
        name, end_token = config.data.tokenizer, config.data.end_token
        tokenizer = _bytes() if name is None else load_tokenizer(str(name), option="data.tokenizer")
        if end_token is None and (end_token := tokenizer.eos_token_id) is None:
            raise InputError(
                f"The tokenizer {name} has no eos_token. Give the id that is to end each document "
                "as data.end_token."
            )
        largest = max(tokenizer.get_vocab().values())  # Ids may have gaps, so len() won't do.
        return cls(tokenizer, largest + 1, whole_number(end_token, "data.end_token", 0, largest))


def _bytes() -> Any:
    """With tens of thousands of tokens, a small model would spend most of its time on logits."""
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: token for token, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")
