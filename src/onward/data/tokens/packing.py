"""Packed: documents in rows of one length."""

import operator
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, default_collate

from onward.checks import whole_number
from onward.data.kinds import is_indexed
from onward.data.tokens.best_fit import plan_rows
from onward.data.tokens.sequences import for_reading, lengths_of, read_piece
from onward.errors import InputError, some
from onward.torchutil.tree import to_device

IGNORED = -100

# transformers keeps documents apart only while it keeps no cache, and by default it keeps one.
# Collating would turn False into a tensor that has no truth value, but an empty tuple stays false.
_NO_CACHE = ()


class Packed(Dataset[dict[str, Any]]):
    """A dataset of rows of `length` tokens, each of which holds as many documents as fit.

    Only a document that is longer than a row is split, and each piece then counts as a document.

    A row has `input_ids`, `position_ids` (from 0 in each document), `labels` (not shifted; -100 at
    a document's first token and in the padding), `seq_idx` (which of the row's documents a token
    belongs to) and a false `use_cache`. `model(**batch)` keeps the documents apart on most models
    of transformers, and `check_model` finds out whether it does on yours.

    Args:
        documents: `Documents`, or an indexed sequence of token sequences, or of dicts with
            "input_ids" and optionally "labels". Empty ones are left out.
        length: the tokens in a row.
        pad_token: fills the end of a row. No document attends to it, so any valid id will do.

    Attributes:
        fill: the share of all positions that hold a document's token.
    """

    def __init__(self, documents: Any, length: int, *, pad_token: int = 0) -> None:
        self.length = whole_number(length, "length", 2)
        self.pad_token = whole_number(pad_token, "pad_token", 0)
        _check_indexed(documents)
        self.documents = for_reading(documents)
        if not len(documents) or not (lengths := lengths_of(self.documents)).any():
            raise InputError("There is nothing to pack: the documents have no tokens.")
        self._lengths, self._plan = lengths, plan_rows(lengths, self.length)
        self.fill = int(lengths.sum()) / (len(self) * self.length)
        self[0]  # What is wrong with every document shows now, not in the first step.

    def __len__(self) -> int:
        return len(self._plan.bounds) - 1

    def __getitem__(self, index: int) -> dict[str, Any]:
        index, plan = operator.index(index), self._plan
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no row {index:,} among {len(self):,}.")
        index %= len(self)
        pieces = slice(plan.bounds[index], plan.bounds[index + 1])
        places = zip(plan.documents[pieces].tolist(), plan.starts[pieces].tolist(), strict=True)

        tokens, labels = np.full(self.length, self.pad_token), np.full(self.length, IGNORED)
        positions, numbers = np.arange(self.length), np.zeros(self.length, np.int32)
        end = 0
        for document, start in places:
            piece, its_labels = read_piece(
                self.documents, document, start, start + self.length, self._lengths[document]
            )
            begin, end = end, end + len(piece)
            tokens[begin:end] = piece
            labels[begin + 1 : end] = its_labels[1:]
            positions[end:] -= len(piece)
            numbers[end:] += 1
        return {
            "input_ids": torch.from_numpy(tokens),
            "position_ids": torch.from_numpy(positions),
            "labels": torch.from_numpy(labels),
            "seq_idx": torch.from_numpy(numbers),
            "use_cache": _NO_CACHE,
        }

    @staticmethod
    def check_model(model: nn.Module) -> None:
        """Raise an `InputError` unless `model(**batch)` keeps a row's documents apart.

        Pass a causal language model of transformers, before it is compiled or sharded.
        """
        if _depends_on_other_document(model):
            raise InputError(
                f"This {type(model).__name__} lets a document see those before it in its row: it "
                "doesn't take their boundaries from position_ids. Give it unpacked documents."
            )


def _check_indexed(documents: Any) -> None:
    if isinstance(documents, str | os.PathLike):
        raise InputError("To pack token files, pass Documents(paths) instead of the path.")
    if isinstance(documents, Mapping):
        raise InputError(
            f"Pass the documents themselves, not a {type(documents).__name__} of "
            f"{some(map(repr, documents))}."
        )
    if not is_indexed(documents):
        raise InputError(
            "Packing needs every length in advance, so the documents must have __len__ and "
            f"__getitem__. A {type(documents).__name__} can go into a list, or into token files."
        )


def _depends_on_other_document(model: Any) -> bool:
    """Asks the gradient, which a mask makes exactly zero. Outputs would need a tolerance."""
    embedded = []

    def watch(module: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    embedding = model.get_input_embeddings()
    batch = default_collate([Packed([[1, 2, 3, 4], [5, 6, 7, 8]], 8)[0]])
    modes = {module: module.training for module in model.modules()}
    model.eval()  # Dropout would draw from the generators.
    try:
        with embedding.register_forward_hook(watch), torch.enable_grad():
            logits = model(**to_device(batch, embedding.weight.device)).logits
            (gradient,) = torch.autograd.grad(logits[:, 4:].float().square().sum(), embedded[0])
    finally:
        for module, was_training in modes.items():
            module.training = was_training
    return bool(gradient[:, :4].any())
