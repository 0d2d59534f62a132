"""A text file as a sequence of characters."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from onward.errors import CheckpointError, InputError, some
from onward.recipes.language import settings
from onward.text import read_text

MAX_TEXT_BYTES = 2**30
_CHUNK = 2**22
TINY_SHAKESPEARE = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
    "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
    "tinyshakespeare.txt",
)


class Alphabet(nn.Module):
    """Token i is the i-th of a text's characters, in Unicode order.

    As part of a model it is saved with the weights, which mean nothing without it.
    """

    code_points: Tensor

    def __init__(self, text: str) -> None:
        super().__init__()
        self.characters = "".join(sorted(set(text)))
        self.register_buffer("code_points", torch.tensor([*map(ord, self.characters)]))
        self.register_load_state_dict_pre_hook(_refuse_another_alphabet)  # type: ignore[no-untyped-call]

    def __len__(self) -> int:
        return len(self.characters)

    def encode(self, text: str, name: object) -> Tensor:
        if unknown := sorted(set(text).difference(self.characters)):
            raise InputError(
                f"{name} has characters that the model's alphabet lacks: "
                f"{some(map(repr, unknown))}. Remove or replace them."
            )
        dtype = np.uint8 if len(self) <= 256 else np.int32
        table, tokens = np.zeros(sys.maxunicode + 1, dtype), np.empty(len(text), dtype)
        table[[*map(ord, self.characters)]] = np.arange(len(self))
        for start in range(0, len(text), _CHUNK):  # Whole, it would take 12 bytes a character.
            part = text[start : start + _CHUNK].encode("utf-32-le")
            tokens[start : start + _CHUNK] = table[np.frombuffer(part, "<u4")]
        return torch.from_numpy(tokens)

    def decode(self, tokens: list[int]) -> str:
        return "".join(self.characters[token] for token in tokens)


def _refuse_another_alphabet(alphabet: Alphabet, state: Any, prefix: str, *_: Any) -> None:
    saved = state.get(prefix + "code_points", alphabet.code_points)
    if differing := sorted({*map(chr, saved.tolist())} ^ {*alphabet.characters}):
        raise CheckpointError(
            "These weights were trained on a text with another alphabet: the two differ in "
            f"{some(map(repr, differing))}. Name that text as data.alphabet_from."
        )


@dataclass(frozen=True)
class Corpus:
    alphabet: Alphabet
    tokens: Tensor
    cut: int
    """The tokens from here on are held out."""


def load_corpus(config: Any, context: int) -> Corpus:
    """The `data` section. The part that trains is longer than `context`."""
    held_out = settings.number(config, "data.held_out", below=1)
    path = settings.path(config, "data.path") or _download()
    text, other = _read(path), settings.path(config, "data.alphabet_from")
    cut = int(len(text) * (1 - held_out))
    if cut <= context:
        raise InputError(
            f"{path} leaves {cut} characters to train on, and the model reads {context} at a time. "
            "Give a longer text, or lower model.context."
        )
    alphabet = Alphabet(text if other is None else _read(other))
    return Corpus(alphabet, alphabet.encode(text, path), cut)


def _download() -> Path:
    from onward.recipes.download import fetch  # Only this needs the "recipes" extra.

    return fetch(*TINY_SHAKESPEARE)


def _read(path: Path) -> str:
    text = read_text(path, max_bytes=MAX_TEXT_BYTES)
    if "\0" in text:
        raise InputError(f"{path} has NUL bytes, so it is not plain text. Save it as UTF-8.")
    return text
