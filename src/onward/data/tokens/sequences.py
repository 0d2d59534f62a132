"""Reading documents in the forms that users hold them in: token sequences, or dicts of them."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from onward.data.tokens.documents import Documents
from onward.errors import InputError, some

Ids = NDArray[np.int64]


def for_reading(documents: Any) -> Any:
    """The same documents, in the form that is quickest to read."""
    datasets = sys.modules.get("datasets.arrow_dataset")
    is_table = datasets is not None and type(documents) is datasets.Dataset
    if is_table and documents.format["type"] != "custom" and "input_ids" in documents.column_names:
        return _Table(documents)
    return documents


class _Table:
    """A Hugging Face Dataset, read without its other columns and without building Python lists."""

    def __init__(self, dataset: Any) -> None:
        self._names = sorted({"input_ids", "labels", "attention_mask"} & {*dataset.column_names})
        self._dataset = dataset.select_columns(self._names).with_format("arrow")

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self._dataset[index]
        return {name: row.column(name).to_numpy()[0] for name in self._names}

    def lengths(self) -> Ids:
        _tokens_of(self[0], 0)  # Says what is wrong with a column that holds no lists.
        chunks = self._dataset.data.column("input_ids").chunks
        lengths = np.concatenate([c.value_lengths().fill_null(0) for c in chunks], dtype=np.int64)
        # A shuffled or filtered Dataset keeps all its data, and a list of rows. The public ways to
        # follow that list fetch each row by itself, which takes far longer than the packing.
        rows = self._dataset._indices
        return lengths if rows is None else lengths[rows.column(0).to_numpy()]


def lengths_of(documents: Any) -> Ids:
    if type(documents) in (Documents, _Table):
        return np.asarray(documents.lengths())
    count = len(documents)
    return np.fromiter((len(_tokens_of(documents[i], i)) for i in range(count)), np.int64, count)


def read_piece(documents: Any, index: int, start: int, stop: int, length: int) -> tuple[Ids, Ids]:
    """A part of a document's tokens, and of its labels. `length` is what `lengths_of` found."""
    if type(documents) is Documents:
        piece = documents.read(index, start, stop)
        return piece, piece
    document = documents[index]
    tokens = _tokens_of(document, index)
    if len(tokens) != length:
        raise InputError(
            f"Document {index} has {len(tokens):,} tokens, but it had {length:,} when it was "
            "packed. Documents must be the same at every reading."
        )
    piece = _as_ids(tokens[start:stop], index, "tokens")
    if not isinstance(document, Mapping):
        return piece, piece
    mask, labels = document.get("attention_mask"), document.get("labels")
    if mask is not None and not _as_array(mask[start:stop]).all():
        raise InputError(f"Document {index} is padded. Tokenize without padding for packing.")
    if labels is None:
        return piece, piece
    if not _is_sequence(labels) or len(labels) != length:
        raise InputError(f'Document {index} must have one of its "labels" for each of its tokens.')
    return piece, _as_ids(labels[start:stop], index, "labels")


def _tokens_of(document: Any, index: int) -> Any:
    if type(document) is list:
        return document
    if isinstance(document, Mapping):
        if "input_ids" not in document:
            raise InputError(
                f'Document {index} has no "input_ids", only {some(map(repr, document))}. '
                "Tokenize it first."
            )
        document = document["input_ids"]
    if not _is_sequence(document):
        raise InputError(
            f"Document {index} must be a sequence of token ids, but it is {document!r:.60}."
            + (" Tokenize it first." if isinstance(document, str) else "")
        )
    return document


def _is_sequence(value: Any) -> bool:
    is_text = isinstance(value, str | bytes)
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) == 1 and not is_text


def _as_array(values: Any) -> NDArray[Any]:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)


def _as_ids(values: Any, index: int, what: str) -> Ids:
    array = _as_array(values)
    if array.dtype.kind not in "iu" or array.ndim != 1:
        raise InputError(
            f"The {what} of document {index} must be a flat sequence of integers, "
            f"but they are {values!r:.60}."
        )
    return array.astype(np.int64, copy=False)
