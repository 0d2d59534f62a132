"""From `data.sources` to packed rows, to train on and to hold out."""

import math
from dataclasses import dataclass, fields
from typing import Any

from omegaconf import OmegaConf
from torch.utils.data import Subset

from onward.data import Documents, Packed
from onward.errors import InputError, suggest
from onward.recipes.language import settings
from onward.recipes.language.naming import naming
from onward.recipes.pretrain.cache import named_files, tokenized
from onward.recipes.pretrain.default_texts import DEFAULT_TEXTS
from onward.recipes.pretrain.vocabulary import Vocabulary

_CHECKED_ROWS = 64


@dataclass(frozen=True)
class Source:
    train: Subset[Any]
    held_out: Subset[Any]
    weight: float


@dataclass(frozen=True)
class _Entry:
    """The keys of one source."""

    path: Any = None
    weight: float = 1
    held_out: float = 0
    field: str = "text"
    split: str = "file"
    dtype: str | None = None


def load_sources(config: Any, vocabulary: Vocabulary) -> dict[str, Source]:
    context, sources = settings.whole(config, "model.context", least=2), {}
    for name, entry in _entries(config).items():
        with naming(f"data.sources.{name}"):
            rows = Packed(_documents(name, entry, vocabulary), context)
            _check_tokens(rows, vocabulary)
            # Rows follow the order of the data, so the last ones are mostly its end.
            cut = len(rows) - math.ceil(entry.held_out * len(rows))
            if cut == 0 and entry.held_out < 1:
                raise InputError("No row is left to train on. Give more text, or lower held_out.")
        train, held_out = Subset(rows, range(cut)), Subset(rows, range(cut, len(rows)))
        sources[name] = Source(train, held_out, entry.weight)
    return sources


def _entries(config: Any) -> dict[str, _Entry]:
    """All are checked before any is tokenized."""
    section = config.data.get("sources")
    given: Any = OmegaConf.to_container(section, resolve=True) if OmegaConf.is_dict(section) else {}
    entries = {}
    for name, keys in given.items():
        if keys is not None:
            with naming(f"data.sources.{name}"):
                entries[str(name)] = _entry(name, keys)
    if not any(entry.weight > 0 and entry.held_out < 1 for entry in entries.values()):
        raise InputError(
            "data.sources needs a source to train on, with a weight above 0, such as "
            "{web: {path: web.jsonl, weight: 1}}."
        )
    return entries


def _entry(name: str, keys: Any) -> _Entry:
    if not isinstance(keys, dict):
        raise InputError(f"A source is written as {{path: web.jsonl, weight: 1}}, not {keys!r}.")
    known = [field.name for field in fields(_Entry)]
    for key in keys:
        if key not in known:
            raise InputError(f"There is no key {key!r}. {suggest(str(key), known)}")
    entry = _Entry(**keys)
    if type(entry.weight) not in (int, float) or not 0 <= entry.weight < math.inf:
        raise InputError(f"weight must be a number of at least 0, not {entry.weight!r}.")
    if type(entry.held_out) not in (int, float) or not 0 <= entry.held_out <= 1:
        raise InputError(f"held_out must be a share from 0 to 1, not {entry.held_out!r}.")
    if entry.path is not None:
        named_files(entry.path)
    elif name not in DEFAULT_TEXTS:
        raise InputError("It needs a path: text, JSON Lines or token files.")
    return entry


def _documents(name: str, entry: _Entry, vocabulary: Vocabulary) -> Documents:
    paths = DEFAULT_TEXTS[name]() if entry.path is None else entry.path
    if any(file.suffix in (".npy", ".bin") for file in named_files(paths)):
        return Documents(paths, end_token=vocabulary.end_token, dtype=entry.dtype)
    return Documents(tokenized(paths, vocabulary, field=entry.field, split=entry.split))


def _check_tokens(rows: Packed, vocabulary: Vocabulary) -> None:
    """Token files don't name their tokenizer. Without this, the embedding would fail on them."""
    for index in range(0, len(rows), math.ceil(len(rows) / _CHECKED_ROWS)):
        if (largest := int(rows[index]["input_ids"].max())) >= vocabulary.size:
            raise InputError(
                f"It has the token {largest:,}, and the tokenizer has only {vocabulary.size:,}. "
                "Name the one that made these files as data.tokenizer."
            )
